"""How busy processes are that have nothing to do."""

import time

import psutil

from devtools.rigs.server import Server, wait_until


def idle_load(server: Server, seconds: float) -> float:
    """The share of one core that all of a server's processes use together."""
    return _family_load(psutil.Process(server.process.pid), seconds)


def wait_for_quiet() -> None:
    """Threads spin for a while after their work, which the next peer must not pay for."""
    wait_until(
        lambda: _family_load(psutil.Process(), 0.2) < 0.08, "the idle peers to stop spinning"
    )


def _family_load(parent: psutil.Process, seconds: float) -> float:
    processes = [parent, *parent.children(recursive=True)]

    def used() -> float:
        return sum(sum(process.cpu_times()[:2]) for process in processes)

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds
