"""What an API must provide: a call that becomes requests, and the words of their reply."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple, Protocol

from runtime.api.errors import ApiError
from runtime.api.frontend import Frontend
from runtime.api.generation import Delta, Reply
from runtime.api.request import GenerationRequest


class StreamEvent(NamedTuple):
    data: Any  # sent as JSON
    name: str | None = None


class ResponseFormatter(ABC):
    """How one API words one reply. Its methods run one at a time, but not all on one thread.

    A stream is `opening`, `events` for each delta, and `closing` or else `failure`. What
    they return may have the lazy parts of `lazy_json`, which are encoded before the next call.
    """

    ends_with_done = True  # whether `data: [DONE]` follows
    cumulative = False  # whether each event repeats the reply so far
    keep_alive: StreamEvent | None = None  # None is a comment, which no client shows

    @abstractmethod
    def whole(self, choices: list[Delta]) -> Any: ...

    @abstractmethod
    def events(self, delta: Delta) -> list[StreamEvent]: ...

    def opening(self) -> list[StreamEvent]:
        return []

    def closing(self) -> list[StreamEvent]:
        return []

    def failure(self, error: ApiError) -> list[StreamEvent]:
        return [StreamEvent(error.body())]


class ApiBody(Protocol):
    """A parsed body that asks for generations."""

    @property
    def stream(self) -> bool: ...

    def requests(self, frontend: Frontend) -> list[GenerationRequest]:
        """At least one. This may run on another thread."""

    def formatter(self, frontend: Frontend, reply: Reply) -> ResponseFormatter: ...
