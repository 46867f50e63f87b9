"""What SIGTERM and Ctrl-C mean to the launcher, from before its event loop until after it."""

import asyncio
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

_NUMBERS = signal.SIGINT, signal.SIGTERM
# If tidying up after a second Ctrl-C takes longer, the ranks' lifeline has to do the rest.
_LAST_SECONDS = 2.0


class _Stopped(BaseException):
    """Unwinds the boot on a signal. It is no Exception, so that no retry loop swallows it."""


@contextmanager
def stop_on_signal() -> Iterator[None]:
    """Leave the block quietly on either signal, until `StopRequests.listen` takes them over."""

    def stop(*_: object) -> None:
        ignore_signals()
        raise _Stopped

    with ExitStack() as restore, suppress(_Stopped):
        for number in _NUMBERS:
            restore.callback(signal.signal, number, signal.signal(number, stop))
        yield


def ignore_signals() -> None:
    """Ignore both for the rest of the `stop_on_signal` block, which is only tidying up."""
    for number in _NUMBERS:
        signal.signal(number, signal.SIG_IGN)


class StopRequests:
    """Turns SIGTERM and Ctrl-C into events: `asked` to drain, and `hurried` to exit at once."""

    def __init__(self) -> None:
        self.asked = asyncio.Event()
        self.hurried = asyncio.Event()  # by Ctrl-C, once a stop has been asked for

    def listen(self) -> None:
        for number in _NUMBERS:
            asyncio.get_running_loop().add_signal_handler(number, self._hear, number)

    def _hear(self, number: int) -> None:
        if self.asked.is_set() and number == signal.SIGINT:
            self.hurried.set()
            timer = threading.Timer(_LAST_SECONDS, os._exit, [128 + number])
            timer.daemon = True
            timer.start()
        self.asked.set()
