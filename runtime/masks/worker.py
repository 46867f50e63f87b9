"""The process that does one call's grammar work.

llguidance's own limits leave much uncovered: a short regex can keep one mask busy for minutes, and
a long chain of references overflows the stack. Only a process can be stopped whatever it is doing.
"""

import os
import signal
import socket
import traceback
from contextlib import suppress
from functools import partial
from typing import NoReturn

import psutil
from llguidance import LLTokenizer

from runtime.masks.channel import SocketChannel
from runtime.masks.matchers import GrammarMatchers
from runtime.protocol.masks import MaskFailure, MaskRelease, MaskReply, ToMaskServer

_NICENESS = 10  # so that the ranks keep their cores, however many workers are busy
_COSTLY_SECONDS = 0.25  # of processor time for one request, after which it yields to other workers
_COSTLY_NICENESS = 19


class MaskWorker:
    """A fork of the mask server that computes one call's masks, and shares its vocabulary."""

    def __init__(self, vocabulary: LLTokenizer, size: int) -> None:
        ours, theirs = socket.socketpair()
        with theirs:
            if (pid := os.fork()) == 0:
                _serve(theirs, vocabulary, size)
        ours.setblocking(False)
        self.channel: SocketChannel[MaskReply] = SocketChannel(ours, MaskReply)
        self.keys: set[int] = set()  # of the replies that it follows
        self.answers = 0
        self.bytes = 0  # that it had gained when it was last measured
        self._began = 0, 0.0  # its answers and processor time when that count was first measured
        self._process = psutil.Process(pid)
        self._inherited = _own_bytes(psutil.Process())

    def measure(self) -> None:
        """Update `bytes`, and lower its priority if one request keeps it busy."""
        with suppress(psutil.NoSuchProcess):
            self.bytes = max(_own_bytes(self._process) - self._inherited, 0)
            seconds = sum(self._process.cpu_times()[:2])
            if self._began[0] != self.answers:
                self._began = self.answers, seconds
            elif seconds - self._began[1] > _COSTLY_SECONDS:
                self._process.nice(_COSTLY_NICENESS)

    def kill(self) -> None:
        """Kill the process. At its priority it may take long to go, so ask `gone` later."""
        os.kill(self._process.pid, signal.SIGKILL)
        self.channel.socket.close()

    def gone(self) -> bool:
        return os.waitpid(self._process.pid, os.WNOHANG)[0] != 0

    def wait(self) -> int:
        """Wait for its exit status, or minus the signal that ended it."""
        return os.waitstatus_to_exitcode(os.waitpid(self._process.pid, 0)[1])


def explain(status: int, seconds: float) -> MaskFailure:
    """Say why a worker ended by itself."""
    if status == -signal.SIGPROF:
        return MaskFailure("time", f"compiling it, or one token's mask, takes over {seconds:g} s")
    if status in (-signal.SIGSEGV, -signal.SIGBUS, -signal.SIGABRT):
        return MaskFailure(
            "grammar", "it is nested too deeply, or has too long a chain of references"
        )
    return MaskFailure("grammar", f"its process ended with status {status}")


def _own_bytes(process: psutil.Process) -> int:
    """Count resident bytes, without the pages of libraries where the system tells them apart."""
    memory = process.memory_info()
    return memory.rss - getattr(memory, "shared", 0)


def _serve(end: socket.socket, vocabulary: LLTokenizer, size: int) -> NoReturn:
    try:
        # Or the server's sockets would stay open after it has closed them.
        os.closerange(3, end.fileno())
        os.closerange(end.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
        os.nice(_NICENESS)
        start_timer = partial(signal.setitimer, signal.ITIMER_PROF)  # its signal ends the process
        channel: SocketChannel[ToMaskServer] = SocketChannel(end, ToMaskServer)
        matchers = GrammarMatchers(vocabulary, size, start_timer)
        while True:
            for message in channel.receive():
                if isinstance(message, MaskRelease):
                    matchers.release(message.key)
                else:
                    reply = matchers.answer(message)
                    start_timer(0)
                    channel.send(reply)
    except EOFError:
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)
