"""What became of each request, read from the plans and outputs alone, as an outsider would."""

from collections import Counter
from dataclasses import dataclass, field

from runtime.protocol.messages import Finish, Output, Submit
from runtime.protocol.plan import (
    Attach,
    Forward,
    Move,
    Open,
    OutputOf,
    Pool,
    Publish,
    Row,
    Skip,
    Speculate,
    Stamp,
    StepPlan,
)
from runtime.protocol.token_table import TokenTable


@dataclass(eq=False)
class Sequence:
    """One attempt, as the ranks were told of it."""

    opening: Open
    step: int  # that opened it
    pages: list[Stamp] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)
    gaps: list[tuple[int, int]] = field(default_factory=list)
    drafts: dict[int, list[int]] = field(default_factory=dict)  # by the start of their row

    @property
    def start(self) -> int:
        """Where its hit ended."""
        return self.rows[0].start

    @property
    def slot(self) -> Stamp:
        assert self.opening.slot is not None, "a dense model has no slots"
        return self.opening.slot


@dataclass(eq=False)
class Request:
    submit: Submit
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    cached_tokens: int = 0
    skipped_tokens: int = 0
    scores: TokenTable | None = None
    finish: Finish | None = None
    error: str | None = None
    retryable: bool = False
    attempts: list[Sequence] = field(default_factory=list)
    anchors: dict[int, Stamp] = field(default_factory=dict)  # that it published, by position

    @property
    def text(self) -> list[int]:
        """The prompt and the reply so far."""
        return self.submit.prompt + self.tokens

    @property
    def prefilled(self) -> int:
        """Tokens of its prompt that were sent to the ranks, each as often as it was."""
        length = len(self.submit.prompt)
        return sum(
            len(row.tokens[: max(0, length - row.start)])
            for attempt in self.attempts
            for row in attempt.rows
            if not isinstance(row.tokens, OutputOf)
        )

    @property
    def ran_ahead(self) -> bool:
        """Whether a step was planned on a token that the leader had not seen yet."""
        return any(isinstance(row.tokens, OutputOf) for each in self.attempts for row in each.rows)


class Trace:
    def __init__(self) -> None:
        self.requests: list[Request] = []  # by key
        self.moves: Counter[tuple[Pool, int, int]] = Counter()  # by (pool, index, generation)
        self._by_rid: dict[str, Request] = {}
        self._sequences: dict[int, Sequence] = {}

    def times_moved(self, pool: Pool, stamp: Stamp) -> int:
        return self.moves[pool, stamp.index, stamp.generation]

    def note_submit(self, submit: Submit) -> Request:
        request = self._by_rid[submit.rid] = Request(submit)
        self.requests.append(request)
        return request

    def note_plan(self, plan: StepPlan) -> None:
        drafts: dict[int, list[int]] = {}
        for operation in plan.operations:
            match operation:
                case Open():
                    sequence = self._sequences[operation.sequence] = Sequence(operation, plan.step)
                    self._by_rid[operation.rid].attempts.append(sequence)
                case Attach():
                    run = slice(operation.at, operation.at + len(operation.pages))
                    self._sequences[operation.sequence].pages[run] = operation.pages
                case Move():
                    pool = operation.pool
                    self.moves.update((pool, at.index, at.generation) for at in operation.stamps)
                case Publish():
                    anchor = operation.anchor
                    self._by_rid[operation.rid].anchors[anchor.position] = anchor
                case Skip():
                    self._sequences[operation.sequence].gaps = operation.gaps
                case Speculate():
                    drafts[operation.sequence] = operation.drafts
                case Forward():
                    for row in operation.rows:
                        self._sequences[row.sequence].rows.append(row)
                        if tokens := drafts.get(row.sequence):
                            self._sequences[row.sequence].drafts[row.start] = tokens

    def note_output(self, output: Output) -> None:
        request = self.requests[output.key]
        assert request.finish is None, f"request {request.submit.rid} has output after its last"
        if output.sample is not None:
            request.tokens += output.sample.tokens
            request.logprobs += output.sample.logprobs
        request.scores = request.scores or output.scores
        request.cached_tokens = output.cached_tokens
        request.skipped_tokens = output.skipped_tokens
        request.finish, request.error = output.finish, output.error
        request.retryable = output.retryable
