"""The requests that have no memory yet, in the order in which they get it."""

from bisect import bisect_left, insort
from operator import attrgetter

from runtime.scheduler.request import Request

# After being passed over this many times, the oldest request goes next, whatever its priority.
MAX_OVERTAKES = 8

_PRECEDENCE = attrgetter("precedence")
_ARRIVAL = attrgetter("arrival")


class WaitingQueue:
    def __init__(self) -> None:
        self._by_precedence: list[Request] = []
        self._by_arrival: list[Request] = []
        self._overtakes = 0

    @property
    def head(self) -> Request | None:
        return self._by_precedence[0] if self._by_precedence else None

    def first(self, count: int) -> list[Request]:
        return self._by_precedence[:count]

    def add(self, request: Request) -> None:
        insort(self._by_precedence, request, key=_PRECEDENCE)
        insort(self._by_arrival, request, key=_ARRIVAL)

    def discard(self, request: Request) -> None:
        at = bisect_left(self._by_arrival, request.arrival, key=_ARRIVAL)
        if self._by_arrival[at : at + 1] == [request]:
            del self._by_arrival[at]
            del self._by_precedence[
                bisect_left(self._by_precedence, request.precedence, key=_PRECEDENCE)
            ]

    def admit(self, request: Request) -> None:
        oldest = self._by_arrival[0]
        self.discard(request)
        self._overtakes = 0 if request is oldest else self._overtakes + 1
        if self._overtakes >= MAX_OVERTAKES:
            self.discard(oldest)
            oldest.protected = True
            self.add(oldest)
