"""What the leader does when a rank refuses bytes."""

from runtime.observability.markers import MarkerLog
from runtime.protocol.plan import Refusal
from runtime.scheduler.cache_manager import CacheManager
from runtime.scheduler.reporter import Reporter
from runtime.scheduler.request import Attempt
from runtime.scheduler.request_table import RequestTable
from runtime.scheduler.step import InFlightStep

_MAX_REFUSALS = 3


class RefusalHandler:
    def __init__(
        self,
        requests: RequestTable,
        cache_manager: CacheManager,
        reporter: Reporter,
        markers: MarkerLog,
    ) -> None:
        self._requests = requests
        self._cache_manager = cache_manager
        self._reporter = reporter
        self._markers = markers

    def refuse(self, step: InFlightStep) -> None:
        for result in step.results:
            for refusal in result.refusals:
                self._refuse(result.rank, refusal)

    def _refuse(self, rank: int, refusal: Refusal) -> None:
        """Void every attempt that read the bytes, or holds anything computed from them."""
        attempts = self._requests.attempts
        named = None if refusal.sequence is None else attempts.get(refusal.sequence)
        block = self._cache_manager.cache.allocator(refusal.pool).find(
            refusal.index, refusal.generation
        )
        if block is None and named is None:
            return  # an echo of a refusal that has been dealt with, from another rank or step
        condemned = self._cache_manager.condemn(refusal.pool, block) if block else set()

        readers = [named] if named else []
        bystanders: list[Attempt] = []
        for attempt in attempts.values():
            blocks = {attempt.hit.anchor, *(each for _, each in attempt.blocks())}
            if attempt is not named and not condemned.isdisjoint(blocks):
                (readers if attempt.opened and block in blocks else bystanders).append(attempt)
        for attempt in readers + bystanders:
            self._requests.void(attempt)

        refused = [attempt.request for attempt in readers]
        for request in refused:
            request.refusals += 1
            if request.refusals >= _MAX_REFUSALS and request.finish is None:
                error = (
                    f"rank {rank} refused this request's cache {request.refusals} times "
                    f"({refusal.reason}); search the server's log for REFUSING, and retry"
                )
                self._requests.finish(request, "error", error=error, retryable=True)
        worst = max(refused, key=lambda request: request.refusals, default=None)
        self._reporter.refusals[refusal.reason] += 1
        self._markers.refusal(
            rank, worst.submit.rid if worst else "-", refusal, bool(worst and worst.refusals > 1)
        )
