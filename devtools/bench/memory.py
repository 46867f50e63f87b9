"""The peak memory of the servers that a benchmark has started, as proportional set size (PSS)."""

import threading
from contextlib import suppress
from pathlib import Path
from typing import Self

import psutil

_SAMPLE_SECONDS = 0.5


def family() -> list[psutil.Process]:
    return psutil.Process().children(recursive=True)


class SampledPeak:
    """The most PSS that this process's descendants hold together. Reading it walks their page
    tables, on the cores that they need, so nothing is timed meanwhile."""

    def __enter__(self) -> Self:
        self.most = 0
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._watch)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def stop(self) -> None:
        self._stop.set()
        self._thread.join()

    def _watch(self) -> None:
        while not self._stop.wait(_SAMPLE_SECONDS):
            with suppress(psutil.NoSuchProcess):
                self.most = max(self.most, sum(each.memory_full_info().pss for each in family()))


def recent_peak() -> int:
    """Of PSS since the last call, at no cost in between: the present PSS, plus what each process
    has given back since its own peak. It errs upwards, as those peaks need not coincide."""
    total = 0
    for each in family():
        folder = Path("/proc", str(each.pid))
        status = dict(line.split(":", 1) for line in (folder / "status").read_text().splitlines())
        peak, now = (1024 * int(status[name].split()[0]) for name in ("VmHWM", "VmRSS"))
        total += each.memory_full_info().pss + peak - now
        (folder / "clear_refs").write_text("5")  # resets VmHWM
    return total
