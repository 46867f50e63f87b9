"""What the leader does when a rank refuses bytes."""

from runtime.observability.markers import MarkerLog
from runtime.protocol.plan import Refusal
from runtime.scheduler.cache_manager import Memory
from runtime.scheduler.report import Report
from runtime.scheduler.request import Attempt
from runtime.scheduler.request_table import Roster
from runtime.scheduler.step import Step

_MOST_REFUSALS = 3


class Recovery:
    def __init__(self, roster: Roster, memory: Memory, report: Report, markers: MarkerLog) -> None:
        self._roster = roster
        self._memory = memory
        self._report = report
        self._markers = markers

    def refuse(self, step: Step) -> None:
        for verdict in step.verdicts:
            for refusal in verdict.refusals:
                self._refuse(verdict.rank, refusal)

    def _refuse(self, rank: int, refusal: Refusal) -> None:
        """Void every attempt that read the bytes, or holds anything computed from them."""
        attempts = self._roster.attempts
        named = None if refusal.sequence is None else attempts.get(refusal.sequence)
        block = self._memory.cache.allocator(refusal.pool).find(refusal.index, refusal.generation)
        if block is None and named is None:
            return  # an echo of a refusal that has been dealt with, from another rank or step
        condemned = self._memory.condemn(refusal.pool, block) if block else set()

        readers = [named] if named else []
        bystanders: list[Attempt] = []
        for attempt in attempts.values():
            blocks = {attempt.hit.anchor, *(each for _, each in attempt.blocks())}
            if attempt is not named and not condemned.isdisjoint(blocks):
                (readers if attempt.opened and block in blocks else bystanders).append(attempt)
        for attempt in readers + bystanders:
            self._roster.void(attempt)

        requests = [attempt.request for attempt in readers]
        for request in requests:
            request.refusals += 1
            if request.refusals >= _MOST_REFUSALS and request.finish is None:
                error = (
                    f"rank {rank} refused this request's cache {request.refusals} times "
                    f"({refusal.reason}); search the server's log for REFUSING, and retry"
                )
                self._roster.finish(request, "error", error=error, retryable=True)
        worst = max(requests, key=lambda request: request.refusals, default=None)
        self._report.refusals[refusal.reason] += 1
        self._markers.refusal(
            rank, worst.submit.rid if worst else "-", refusal, bool(worst and worst.refusals > 1)
        )
