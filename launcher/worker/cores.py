"""The cores that this process may use, also under a container, systemd or Slurm."""

import os
import platform
from dataclasses import dataclass
from math import ceil
from pathlib import Path

from runtime.devices.cgroup import cpu_quota


@dataclass(frozen=True)
class CoreShare:
    """The threads and CPUs that one rank gets of its host's cores."""

    threads: int
    cpus: frozenset[int]  # to pin the rank to; none if it has no cores of its own


def processor_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    facts = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    vectors = [name for name in ("avx512f", "avx2") if name in facts.get("flags", "").split()]
    return f"{facts.get('model name', platform.machine())} ({', '.join(vectors) or 'no AVX2'})"


def usable_cores() -> list[frozenset[int]]:
    """List each physical core's logical CPUs. Under a quota, list that many cores with none."""
    cores: dict[str, set[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), set()).add(cpu)
    if (quota := cpu_quota()) is not None and ceil(quota) < len(cores):
        return [frozenset()] * ceil(quota)
    return [frozenset(cpus) for cpus in cores.values()]


def share_cores(cores: list[frozenset[int]], ranks: int, rank: int) -> CoreShare:
    """Give a rank an equal share, because a tensor group is as fast as its slowest rank."""
    count = len(cores) // ranks
    return CoreShare(max(1, count), frozenset().union(*cores[rank * count : (rank + 1) * count]))
