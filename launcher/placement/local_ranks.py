"""The launcher's handle on the ranks of this host."""

import logging
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import msgspec
import psutil

from launcher.job.job import Job
from runtime.children import child_environment

logger = logging.getLogger(__name__)

NODE_MODULE = "launcher.worker.node"  # the program that forks a host's ranks
TOKEN_VARIABLE = "FLIPSERVE_CLUSTER_TOKEN"

PID_REPORT = "started rank "  # then the rank and its pid; any other report says why one ended
STALL_LOOK_SECONDS = 1.0

_STOPPED = psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP
_EXIT_SECONDS = 10.0  # for the kernel to take back a killed rank's memory and device
_TICK_SECONDS = 0.005


class LocalRanks:
    """Starts, watches and kills this host's rank processes. `module` must call `run_node`."""

    def __init__(self, job: Job, module: str) -> None:
        env = child_environment() | {"OPENBLAS_NUM_THREADS": "1"}
        env.pop(TOKEN_VARIABLE, None)
        self._folder = job.run_folder
        self._pids: dict[int, int] = {}  # by rank
        self._cause: str | None = None  # the first that was reported
        self._stopped: dict[int, int] = {}  # at the last look: by rank, its context switches
        self._node = subprocess.Popen(
            [sys.executable, "-P", "-m", module],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=env,
            start_new_session=True,  # Ctrl-C is for the launcher, which stops the ranks in order
        )
        assert self._node.stdin is not None and self._node.stdout is not None
        self._lifeline, self._reports = self._node.stdin, self._node.stdout
        os.set_blocking(self._reports.fileno(), False)
        self._lifeline.write(msgspec.json.encode(job) + b"\n")
        self._lifeline.flush()

    def poll(self) -> str | None:
        """Say why a rank or their parent has died, or return None while all are alive."""
        ended = os.waitid(os.P_PID, self._node.pid, os.WEXITED | os.WNOWAIT | os.WNOHANG)
        return None if ended is None else self.wait()

    def wait(self) -> str:
        """Block until a rank or their parent has died, and say why."""
        with suppress(ChildProcessError):  # `stop` was first
            os.waitid(os.P_PID, self._node.pid, os.WEXITED | os.WNOWAIT)
        self._read_reports()
        return self._cause or "the ranks' parent process died; see the log above, and restart"

    def stall(self) -> str | None:
        """Name a rank that is stopped, and has not run since the last call.

        The kernel is asked and not the rank, whose answer a long step could delay. A profiler
        stops a rank too, but only for moments.
        """
        self._read_reports()
        before, self._stopped = self._stopped, {}
        for rank, pid in self._pids.items():
            with suppress(psutil.Error):  # it has died, which `poll` reports
                process = psutil.Process(pid)
                if process.status() in _STOPPED:
                    self._stopped[rank] = sum(process.num_ctx_switches())
        for rank, switches in self._stopped.items():
            if before.get(rank) == switches:
                return (
                    f"rank {rank} (pid {self._pids[rank]}) is stopped; send it SIGCONT, or SIGKILL "
                    "to restart the ranks"
                )
        return None

    def stop(self, patience: float = _EXIT_SECONDS) -> None:
        """Kill the ranks, which hold nothing that a gentler way would save. It blocks for up to
        `patience` seconds: a process in a hung driver outlives SIGKILL."""
        left: list[psutil.Process] = []
        with suppress(psutil.Error):
            left.append(parent := psutil.Process(self._node.pid))
            left += parent.children()
        # The parent is not reaped before this, so its id cannot have gone to another group.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._node.pid, signal.SIGKILL)
        deadline = time.monotonic() + patience
        while (left := [each for each in left if _lives(each)]) and time.monotonic() < deadline:
            time.sleep(_TICK_SECONDS)
        with suppress(subprocess.TimeoutExpired):
            self._node.wait(max(0, deadline - time.monotonic()))
        if left:
            logger.error(
                "pid %s of the ranks still runs %g s after SIGKILL, and may hold its memory; "
                "check dmesg for a hung driver, and reset the device or the host",
                ", ".join(str(each.pid) for each in left),
                patience,
            )
        self._lifeline.close()
        shutil.rmtree(self._folder, ignore_errors=True)

    def _read_reports(self) -> None:
        while report := (self._reports.readline() or b"").decode().strip():
            if report.startswith(PID_REPORT):
                rank, pid = map(int, report.removeprefix(PID_REPORT).split())
                self._pids[rank] = pid
            elif self._cause is None:
                self._cause = report


def _lives(process: psutil.Process) -> bool:
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
