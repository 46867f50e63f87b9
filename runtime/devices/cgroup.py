"""The memory and CPU limits that Linux control groups, v1 or v2, put on this process.

Containers, systemd and Slurm all set their limits this way, and often on an ancestor of the
process's own group. So every group that can be seen, up to the mount point, is read.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

# Above memory.high a process is throttled until it all but stands still.
_MEMORY_LIMITS = "memory.max", "memory.high", "memory.limit_in_bytes"
# What v2 and v1 cannot reclaim from a group and those below it. The page cache gives way.
_MEMORY_USED = ("anon", "shmem"), ("total_rss", "total_shmem")


def memory_headroom(root: Path = Path("/")) -> int | None:
    """The bytes left under the tightest limit, or None without a limit."""
    rooms = []
    for folder in _folders("memory", root):
        stat = dict(line.partition(" ")[::2] for line in _read(folder / "memory.stat").splitlines())
        used = max(sum(int(stat.get(name, 0)) for name in names) for names in _MEMORY_USED)
        limits = [_read(folder / name) for name in _MEMORY_LIMITS]
        # In v1 this also covers the ancestors that a container cannot see.
        limits.append(stat.get("hierarchical_memory_limit", ""))
        rooms += [max(0, int(limit) - used) for limit in limits if limit.isdecimal()]
    return min(rooms, default=None)


def cpu_quota(root: Path = Path("/")) -> float | None:
    """The cores' worth of time under the tightest quota, or None without a quota."""
    quotas = []
    for folder in _folders("cpu", root):
        quota, period = _read(folder / "cpu.max").split() or (
            _read(folder / "cpu.cfs_quota_us"),
            _read(folder / "cpu.cfs_period_us"),
        )
        if quota.isdecimal():  # not v2's "max" or v1's -1
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def _folders(controller: str, root: Path) -> list[Path]:
    """This process's group and its ancestors, in the hierarchy that has the controller."""
    groups: dict[str, PurePosixPath] = {}  # by v1 controller, and "" for v2
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, names, path = line.split(":", 2)
        groups |= dict.fromkeys(names.split(","), PurePosixPath(path))
    hierarchy = controller if controller in groups else ""
    if (group := groups.get(hierarchy)) is None:
        return []
    mounts = list(_mounts(hierarchy, root))
    paths = [(point, group.relative_to(top)) for top, point in mounts if group.is_relative_to(top)]
    folders = [point / each for point, path in paths for each in (path, *path.parents)]
    # A mount that was made in another cgroup namespace names its top group in other terms.
    return folders or [point for _, point in mounts[:1]]


def _mounts(hierarchy: str, root: Path) -> Iterator[tuple[str, Path]]:
    """The top group and the mount point of each mount of a hierarchy."""
    for line in _read(root / "proc/self/mountinfo").split("\n"):
        head, _, tail = line.partition(" - ")
        kind, *_, options = (tail or " ").split(" ")
        v1 = kind == "cgroup" and hierarchy in options.split(",")
        if v1 if hierarchy else kind == "cgroup2":
            top, point = map(_unescape, head.split(" ")[3:5])
            yield top, root / point.lstrip("/")


def _unescape(path: str) -> str:
    """mountinfo spells spaces and backslashes in octal."""
    return re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), path)


def _read(file: Path) -> str:
    """Read a file, as empty if this system, version or group does not have it."""
    with suppress(OSError):
        return file.read_text(errors="surrogateescape").strip()
    return ""
