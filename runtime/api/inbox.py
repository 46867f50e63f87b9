"""One open request: the outputs that its client has not read, and what a replay needs."""

import asyncio
import time

from runtime.api.errors import unavailable
from runtime.observability.metrics import Metrics
from runtime.protocol.messages import Output, Submit
from runtime.protocol.plan import Sample


class Inbox:
    """Holds at most one output per token, and the finish."""

    def __init__(self, submit: Submit, arrived: float, metrics: Metrics) -> None:
        self.submit = submit
        self.reply: list[int] = []
        self.cached_tokens = 0  # as of the first token: a replay's hit saves the client nothing
        self.skipped_tokens = 0  # likewise: a replay is dense, but cannot take a token back
        self.scores: Sample | None = None  # of the prompt; a replay does not score it again
        self.begun = False  # it has its first token, or will never have one
        self.news = asyncio.Event()  # its reader may put one here that other inboxes share
        self.aborted = False
        self.ever_admitted = False
        self._arrived = self._last_token_at = arrived
        self._metrics = metrics
        self._outputs: list[Output] = []
        self._failure: str | None = None

    def put(self, output: Output) -> None:
        metrics, now = self._metrics, time.monotonic()
        if output.sample is not None and (count := len(output.sample.tokens)):
            if self.reply:
                metrics.inter_token_latency.observe((now - self._last_token_at) / count, count)
            else:
                metrics.time_to_first_token.observe(now - self._arrived)
                metrics.inter_token_latency.observe(0.0, count - 1)
                self.cached_tokens, self.scores = output.cached_tokens, output.scores
                self.skipped_tokens = output.skipped_tokens
            self.reply += output.sample.tokens
            self._last_token_at = now
        if output.finish is not None:
            metrics.request_latency.observe(now - self._arrived)
        self.begun = bool(self.reply) or output.finish is not None
        self._outputs.append(output)
        self.news.set()

    def fail(self, reason: str) -> None:
        self._failure = reason
        self.news.set()

    def take(self) -> list[Output]:
        """The outputs since the last call. A failure is raised once all of them have been read."""
        outputs, self._outputs = self._outputs, []
        if self._failure is not None:
            if not outputs:
                raise unavailable(self._failure)
            self.news.set()
        return outputs
