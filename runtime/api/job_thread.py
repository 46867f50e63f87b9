import asyncio
import heapq
import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

# A job queues as if it had come a second later for each of this many bytes. So small jobs go
# first, and a large one is passed over only for a bounded time.
_BYTES_PER_SECOND = 100_000

_this_thread = threading.local()


class AbandonedJob(BaseException):
    """Unwinds a job on a `JobThread` once its caller has left."""


def stop_if_abandoned() -> None:
    """End the running job if its caller has left. Outside a `JobThread` it does nothing."""
    if (abandoned := getattr(_this_thread, "abandoned", None)) and abandoned.is_set():
        raise AbandonedJob


class JobThread:
    """A thread beside the event loop, for slow work such as tokenizing that would stall streams.

    It runs one job at a time, small ones first. Cancelling `run` drops its job. Each job belongs to
    a call, so the calls' budget bounds the queue.
    """

    def __init__(self, name: str) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._waiting: list[tuple[float, int, asyncio.Future[None]]] = []
        self._numbers = itertools.count()
        self._busy = False

    async def run(self, size: int, job: Callable[[], T]) -> T:
        """Run a job, whose input has `size` bytes, when its turn comes."""
        await self._wait_for_turn(size)
        abandoned = threading.Event()
        outcome: list[T] = []
        failure: list[BaseException] = []

        def work() -> None:
            _this_thread.abandoned = abandoned
            try:
                outcome.append(job())
            except AbandonedJob:
                pass
            except BaseException as error:
                if not abandoned.is_set():
                    failure.append(error)

        done = asyncio.get_running_loop().run_in_executor(self._thread, work)
        done.add_done_callback(lambda _: self._pass_turn())
        try:
            await asyncio.shield(done)
        finally:
            abandoned.set()
        if failure:
            # An exception that a future or a variable still held would form a cycle with its
            # frames, and keep the job's data until the next full garbage collection.
            raise failure.pop()
        return outcome.pop()

    async def _wait_for_turn(self, size: int) -> None:
        if not self._busy:
            self._busy = True
            return
        loop = asyncio.get_running_loop()
        turn: asyncio.Future[None] = loop.create_future()
        entry = loop.time() + size / _BYTES_PER_SECOND, next(self._numbers), turn
        heapq.heappush(self._waiting, entry)
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self._pass_turn()
            elif entry in self._waiting:
                self._waiting.remove(entry)
                heapq.heapify(self._waiting)
            raise

    def _pass_turn(self) -> None:
        while self._waiting:
            if not (turn := heapq.heappop(self._waiting)[2]).cancelled():
                return turn.set_result(None)
        self._busy = False
