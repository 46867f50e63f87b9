"""A time limit for calls that nothing can interrupt, as when a peer never connects."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import TypeVar

from runtime.errors import BootError

T = TypeVar("T")


def call_with_timeout(seconds: float, call: Callable[[], T], overdue: str) -> T:
    """Run `call`, or raise BootError(overdue) when the time is up. The call then stays behind on
    its thread, so the process must end."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    if not wait([outcome], seconds).done:
        raise BootError(overdue)
    return outcome.result()
