"""Pools and threads keep to the process's own limits, on file trees as real systems have them."""

import shutil
import subprocess
import sys

import pytest

from runtime.devices.cgroup import cpu_quota, memory_headroom

MIB = 1 << 20
V1_UNLIMITED = 9223372036854771712
OTHER_MOUNTS = "22 1 8:1 / / rw,relatime shared:1 - ext4 /dev/sda1 rw\n"
V2_MOUNT = "30 22 0:26 / /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
SLURM_JOB = "/slurm/uid_1000/job_77"
POD = "/kubepods.slice/kubepods-pod12.slice"


def v1_mounts(top="/"):
    return "".join(
        f"40 30 0:40 {top} /sys/fs/cgroup/{names} rw master:9 - cgroup cgroup rw,{names}\n"
        for names in ("cpuset", "cpu,cpuacct", "memory")
    ) + V2_MOUNT.replace("/sys/fs/cgroup", "/sys/fs/cgroup/unified")


def v1_membership(memory, cpu):
    return f"7:cpuset:/\n5:memory:{memory}\n3:cpu,cpuacct:{cpu}\n1:name=systemd:/\n0::/init.scope\n"


def v2(path, limit=None, high=None, used=0, cores=None):
    """Sizes are in MiB. A tenth of what is used is shared memory, and there is a page cache."""
    stat = f"anon {used * MIB * 9 // 10}\nfile {900 * MIB}\nshmem {used * MIB // 10}"
    return {
        f"{path}/memory.max": limit * MIB if limit else "max",
        f"{path}/memory.high": high * MIB if high else "max",
        f"{path}/memory.stat": stat,
        f"{path}/cpu.max": f"{int(cores * 50_000) if cores else 'max'} 50000",
    }


def v1(path, limit=None, inherited=None, used=0, cores=None):
    own = limit * MIB if limit else V1_UNLIMITED
    stat = (
        f"cache {900 * MIB}\nrss 0\nshmem 0\n"
        f"hierarchical_memory_limit {inherited * MIB if inherited else own}\n"
        f"total_rss {used * MIB * 9 // 10}\ntotal_shmem {used * MIB // 10}"
    )
    return {
        f"/memory{path}/memory.limit_in_bytes": own,
        f"/memory{path}/memory.stat": stat,
        f"/cpu,cpuacct{path}/cpu.cfs_quota_us": int(cores * 100_000) if cores else -1,
        f"/cpu,cpuacct{path}/cpu.cfs_period_us": 100_000,
    }


# /proc/self/cgroup, the mounts, the files under /sys/fs/cgroup; then the MiB left, and the cores.
SYSTEMS = {
    "a systemd service": (
        "0::/system.slice/flipserve.service\n",
        V2_MOUNT,
        v2("/system.slice", used=500)
        | v2("/system.slice/flipserve.service", 300, used=100, cores=1)
        | v2("/system.slice/other.service", 10, cores=0.1),
        (200, 1),
    ),
    "a slice that other services have nearly filled": (
        "0::/ml.slice/flipserve.service\n",
        V2_MOUNT,
        v2("/ml.slice", 1000, used=950, cores=2.5)
        | v2("/ml.slice/flipserve.service", 300, used=100, cores=8),
        (50, 2.5),
    ),
    "MemoryHigh below MemoryMax": (
        "0::/a.service\n",
        V2_MOUNT,
        v2("/a.service", 300, high=250, used=100),
        (150, None),
    ),
    "a group that is over its limit": (
        "0::/a.service\n",
        V2_MOUNT,
        v2("/a.service", high=50, used=100),
        (0, None),
    ),
    "Slurm on v2, whose task has no controllers": (
        "0::/system.slice/slurmstepd.scope/job_77/step_0/user/task_0\n",
        V2_MOUNT,
        v2("/system.slice/slurmstepd.scope/job_77", 400, used=100)
        | v2("/system.slice/slurmstepd.scope/job_77/step_0"),
        (300, None),
    ),
    "Slurm on v1, with other paths for memory and CPU": (
        v1_membership(f"{SLURM_JOB}/step_0/task_0", "/system.slice/slurmd.service"),
        v1_mounts(),
        v1("")
        | v1(SLURM_JOB, 400, used=250)
        | v1(f"{SLURM_JOB}/step_0/task_0", inherited=400, used=100)
        | v1("/system.slice", cores=3),
        (150, 3),
    ),
    "a container with its own cgroup namespace": (
        "0::/\n",
        V2_MOUNT,
        v2("", 300, used=100, cores=0.5),
        (200, 0.5),
    ),
    "a privileged container that sees the host's tree": (
        f"0::{POD}/cri-containerd:34.scope\n",
        V2_MOUNT,
        v2(POD, 300, used=100, cores=4) | v2(f"{POD}/cri-containerd:34.scope"),
        (200, 4),
    ),
    "Docker on v1, which mounts only the container's group": (
        v1_membership("/docker/ab12", "/docker/ab12"),
        v1_mounts("/docker/ab12"),
        v1("", 300, used=100, cores=1.5) | v1("/docker/ab12", 10, cores=0.1),
        (200, 1.5),
    ),
    "a pod's limit on v1, above what the container sees": (
        v1_membership(f"{POD}/34", f"{POD}/34"),
        v1_mounts(f"{POD}/34"),
        v1("", inherited=300, used=100),
        (200, None),
    ),
    "a service in a container whose group has an escaped name": (
        v1_membership(r"/machine\x2da b/app", r"/machine\x2da b/app"),
        v1_mounts(r"/machine\134x2da\040b"),
        v1("", 900) | v1("/app", 300, used=100, cores=2),
        (200, 2),
    ),
    "a mount from outside the cgroup namespace": (
        "0::/\n",
        V2_MOUNT.replace(" / ", " /.. "),
        v2("", 300, used=100, cores=2),
        (200, 2),
    ),
    "a desktop without limits": (
        "0::/user.slice/session-2.scope\n",
        V2_MOUNT,
        v2("/user.slice", used=100) | v2("/user.slice/session-2.scope", used=100),
        (None, None),
    ),
    "no mount": ("0::/a.service\n", "", {}, (None, None)),
}


def describe(root, membership, mounts, files):
    tree = {f"sys/fs/cgroup{path}": f"{text}\n" for path, text in files.items()}
    tree |= {"proc/self/cgroup": membership, "proc/self/mountinfo": OTHER_MOUNTS + mounts}
    for path, text in tree.items():
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_text(text)


@pytest.mark.parametrize("system", SYSTEMS)
def test_the_tightest_limit_above_the_process_counts(system, tmp_path):
    *description, (mebibytes, cores) = SYSTEMS[system]
    describe(tmp_path, *description)
    assert memory_headroom(tmp_path) == (mebibytes and mebibytes * MIB)
    assert cpu_quota(tmp_path) == cores


def test_a_system_without_cgroups_has_no_limits(tmp_path):
    assert (memory_headroom(tmp_path), cpu_quota(tmp_path)) == (None, None)


def test_a_rank_sizes_its_pools_and_threads_by_its_service(tmp_path):
    """The tree is mounted over the real one, in a namespace that only this process sees."""
    unshare = ["unshare", "--mount"]
    if not shutil.which("unshare") or subprocess.run([*unshare, "mount", "-V"]).returncode:
        pytest.skip("a mount namespace needs root, unshare and mount")
    describe(tmp_path, *SYSTEMS["a systemd service"][:3])
    script = """
        mount --bind sys/fs/cgroup /sys/fs/cgroup
        for file in cgroup mountinfo; do mount --bind proc/self/$file /proc/$$/$file; done
        cd "$OLDPWD"; exec "$@"
    """
    code = (
        "from launcher.worker.cores import usable_cores; from runtime.devices.cpu import CpuDevice;"
        "print(*CpuDevice().memory(), len(usable_cores()))"
    )
    command = [*unshare, "sh", "-ec", f'cd "$0"; {script}', tmp_path, sys.executable, "-c", code]
    found = subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout.split()
    assert [*map(int, found)] == [200 * MIB, 200 * MIB, 1]
