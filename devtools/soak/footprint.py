"""What the server's processes hold, early and late in the soak."""

import statistics
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

import psutil

from devtools.rigs.cluster import Cluster
from devtools.soak.timetable import LAUNCHER_WINDOWS, RANK_WINDOWS


class Growth(NamedTuple):
    """One measure of one process, early and late in the soak."""

    process: str
    measure: str
    early: float
    late: float


class Footprint:
    """Samples of each process's memory, descriptors and threads."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        # {(process, measure): [(share of the run, value)]}
        self._samples: dict[tuple[str, str], list[tuple[float, float]]] = defaultdict(list)

    def measure(self, share: float) -> None:
        """The launchers' other children, which fork ranks and try grammars, count as one."""
        server = self._cluster.server
        launchers = [psutil.Process(it.pid) for it in (server.process, self._cluster.follower)]
        names = {pid: f"rank {rank}" for rank, pid in enumerate(server.pids())}
        names |= {it.pid: f"launcher {node}" for node, it in enumerate(launchers)}
        totals: dict[tuple[str, str], float] = defaultdict(float)
        for launcher in launchers:
            for process in launcher, *launcher.children(recursive=True):
                with suppress(psutil.NoSuchProcess, FileNotFoundError):
                    for measure, value in _measures(process).items():
                        totals[names.get(process.pid, "helpers"), measure] += value
        for key, value in totals.items():
            self._samples[key].append((share, value))

    def growths(self) -> list[Growth]:
        found = []
        for (process, measure), samples in self._samples.items():
            windows = RANK_WINDOWS if "rank" in process else LAUNCHER_WINDOWS
            early, late = ([v for at, v in samples if start <= at < end] for start, end in windows)
            if early and late:
                found.append(Growth(process, measure, *map(statistics.median, (early, late))))
        return found


def _measures(process: psutil.Process) -> dict[str, float]:
    return {
        "MiB": process.memory_info().rss / 2**20,
        "descriptors": process.num_fds(),
        "threads": process.num_threads(),
    }
