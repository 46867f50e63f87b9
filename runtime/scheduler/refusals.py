from dataclasses import dataclass

from runtime.observability.markers import MarkerLog
from runtime.protocol.plan import Refusal
from runtime.scheduler.component import LeaderComponent
from runtime.scheduler.request import Attempt
from runtime.scheduler.step import InFlightStep

_MAX_REFUSALS = 3


@dataclass
class RefusalHandler(LeaderComponent):
    """Recovers when a rank refuses cached bytes: drops them, and retries the requests affected."""

    markers: MarkerLog

    def handle(self, step: InFlightStep) -> None:
        for result in step.results:
            for refusal in result.refusals:
                self._recover(result.rank, refusal)

    def _recover(self, rank: int, refusal: Refusal) -> None:
        """Retry every attempt that read the bytes, or holds anything computed from them."""
        attempts = self.requests.attempts
        named = None if refusal.sequence is None else attempts.get(refusal.sequence)
        block = self.cache_manager.cache.pools[refusal.pool].find(refusal.index, refusal.generation)
        if block is None and named is None:
            return  # an echo of a refusal that has been dealt with, from another rank or step
        invalid = self.cache_manager.invalidate(block) if block else set()

        readers = [named] if named else []
        bystanders: list[Attempt] = []
        for attempt in attempts.values():
            blocks = {attempt.hit.anchor, *attempt.blocks()}
            if attempt is not named and not invalid.isdisjoint(blocks):
                (readers if attempt.opened and block in blocks else bystanders).append(attempt)
        for attempt in readers + bystanders:
            self.requests.retry(attempt)

        refused = [attempt.request for attempt in readers]
        for request in refused:
            request.refusals += 1
            if request.refusals >= _MAX_REFUSALS and request.finish is None:
                error = (
                    f"rank {rank} refused this request's cache {request.refusals} times "
                    f"({refusal.reason}); search the server's log for REFUSING, and retry"
                )
                self.requests.finish(request, "error", error=error, retryable=True)
        worst = max(refused, key=lambda request: request.refusals, default=None)
        self.reporter.refusals[refusal.reason] += 1
        self.markers.refusal(
            rank, worst.submit.rid if worst else "-", refusal, bool(worst and worst.refusals > 1)
        )
