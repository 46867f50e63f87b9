from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from devtools.simulator.model import expected_samples
from runtime.protocol import messages
from runtime.protocol import plan as ops
from runtime.protocol.plan import FutureToken, Row, Sample, StepPlan
from runtime.scheduler.settings import SchedulerSettings

# Far more steps than the longest simulated prompt takes in chunks of one token.
_MAX_SILENT_STEPS = 3000


class Violation(Exception):
    """Raised when the simulated leader does something that it must not."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise Violation(message)


@dataclass(eq=False)
class RequestRecord:
    """One simulated request, as its client and the ranks saw it."""

    submit: messages.SubmitRequest
    expected: Iterator[Sample] = field(default_factory=lambda: iter(()))  # of its latest attempt
    reply: list[int] = field(default_factory=list)
    finish: messages.FinishReason | None = None
    error: str | None = None
    cached_tokens: int = 0
    skipped_tokens: int = 0
    gaps: list[tuple[int, int]] = field(default_factory=list)  # of its latest attempt
    may_abort: bool = False
    starts: list[int] = field(default_factory=list)  # where each attempt resumed
    prefilled: int = 0  # tokens, over all attempts


class Auditor:
    """Checks all that goes into and out of a simulated leader, each token included."""

    def __init__(self, settings: SchedulerSettings, stats: messages.SchedulerStats) -> None:
        self.records: dict[str, RequestRecord] = {}  # by rid
        self.open: dict[int, RequestRecord] = {}  # by key, until the last output
        self.commands: dict[int, messages.Command] = {}  # by ticket, until the reply
        self.command_results: dict[int, messages.CommandResult] = {}
        self.stats = stats  # the latest
        self.seen: Counter[str] = Counter()  # what the plans and updates exercised
        self.corrupted = False  # refusals are violations until a fault has been planted
        self._settings = settings
        self._phase = settings.first_phase
        self._sequences: dict[int, RequestRecord] = {}
        self._begun: set[int] = set()
        self._decoding: set[int] = set()
        self._silent_steps = 0

    @property
    def work_to_do(self) -> bool:
        return bool(self.commands or (self.open and not self.stats.paused))

    def sent(self, message: messages.ToLeader) -> None:
        match message:
            case messages.SubmitRequest():
                record = RequestRecord(message, reply=list(message.reply))
                self.records[message.rid] = self.open[message.key] = record
                self.seen["replays"] += bool(message.reply)
            case messages.AbortRequest() if message.key in self.open:
                self.open[message.key].may_abort = True
            case messages.Command():
                self.commands[message.ticket] = message
        if any(command.action == messages.Pause("abort") for command in self.commands.values()):
            for record in self.open.values():
                record.may_abort = True

    def planned(self, plan: StepPlan) -> None:
        self.seen["steps"] += 1
        # A move may have hundreds of pieces, and the ranks refuse one too many.
        self._silent_steps += [type(each) for each in plan.operations] != [ops.SendStaged]
        require(self._silent_steps < _MAX_SILENT_STEPS, "livelock: steps run, but nothing ends")
        for operation in plan.operations:
            self.seen[type(operation).__name__] += 1
            match operation:
                case ops.Flip():
                    require(operation.phase != self._phase, "a flip to the running layout")
                    self._phase = operation.phase
                case ops.OpenSequence():
                    self._sequences[operation.sequence] = self.records[operation.rid]
                    self._expect(self.records[operation.rid], [])
                    self.seen["resumes"] += operation.anchor is not None
                case ops.SkipTokens():
                    self._skip(self._sequences[operation.sequence], operation.gaps)
                case ops.AddDrafts():
                    self.seen["proposals"] += operation.propose > 0
                case ops.Relocate():
                    self.seen[f"{operation.pool} relocations"] += 1
                case ops.Move():
                    self._count_targets(operation, f"{operation.pool} twins", "moves in place")
                case ops.LandMove():
                    self._count_targets(operation, "twins ahead", "moves ahead in place")
                case ops.SendStaged():
                    self.seen["sends behind a prefill"] += operation.behind
                    self.seen["moves ahead that were waited for"] += operation.pieces > 1
                case ops.CloseSequence():
                    del self._sequences[operation.sequence]
                case ops.Forward():
                    self._forward(operation.rows)

    def told(self, update: messages.LeaderUpdate) -> None:
        self.stats = update.stats
        require(self.corrupted or not self.stats.refusals, f"refusals: {self.stats.refusals}")
        for output in update.outputs:
            self._output(output)
        for result in update.command_results:
            require(self.commands.pop(result.ticket, None), f"a second result: {result}")
            self.command_results[result.ticket] = result
            self._silent_steps = 0
        for record in update.parkings:
            self.seen[f"parks for {record.reason}" if record.reason else "unparks"] += 1
        for flip in update.flips:
            require(
                flip.requests or flip.reason in ("requested", "parking"),
                f"a flip for nothing: {flip}",
            )

    def _count_targets(self, move: ops.Move | ops.LandMove, twin: str, in_place: str) -> None:
        for stamp, target in zip(move.stamps, move.targets, strict=True):
            self.seen[in_place if target == stamp.index else twin] += 1

    def _expect(self, record: RequestRecord, gaps: list[tuple[int, int]]) -> None:
        geometry, reply = self._settings.geometry, record.reply.copy()
        record.gaps, record.expected = gaps, expected_samples(geometry, record.submit, reply, gaps)

    def _skip(self, record: RequestRecord, gaps: list[tuple[int, int]]) -> None:
        rid, head = record.submit.rid, record.submit.sparse_after
        require(head is not None and gaps[0][0] >= head, f"{rid} loses what it must keep: {gaps}")
        require(not record.starts, f"a retry of {rid} is sparse")
        self._expect(record, gaps)

    def _forward(self, rows: list[Row]) -> None:
        settings, decodes, prefilled = self._settings, 0, 0
        require(len({row.sequence for row in rows}) == len(rows), "two rows of one sequence")
        for row in rows:
            record = self._sequences[row.sequence]
            if row.sequence not in self._begun:
                self._begun.add(row.sequence)
                record.starts.append(row.start)
            if isinstance(row.tokens, FutureToken) or row.sequence in self._decoding:
                decodes += 1
                self.seen["look-ahead rows"] += isinstance(row.tokens, FutureToken)
            else:
                prefilled += len(row.tokens)
                record.prefilled += len(row.tokens)
            if row.output_index is not None:
                self._decoding.add(row.sequence)
        self.seen["mixed batches"] += bool(decodes and prefilled)
        require(prefilled <= settings.chunk_size, f"a step prefills {prefilled} tokens")
        require(len(rows) <= settings.max_running, f"a step runs {len(rows)} requests")
        if settings.policy == "strict" and len(settings.layouts) > 1:
            stray = decodes if self._phase == "pp" else prefilled
            require(not stray, f"strict ran the wrong kind of work in {self._phase}")

    def _output(self, output: messages.RequestOutput) -> None:
        self._silent_steps = 0
        require(output.key in self.open, f"an output after the last: {output}")
        record = self.open[output.key]
        submit, reply, due = record.submit, record.reply, None
        if (sample := output.sample) is not None:
            if not reply:
                record.skipped_tokens = sum(count for _, count in record.gaps)
            require(output.skipped_tokens == record.skipped_tokens, f"skipped tokens: {output}")
            for token, logprob in zip(sample.tokens, sample.logprobs, strict=True):
                require(due is None, f"{submit.rid} ran past its end")
                expected = next(record.expected)
                require(
                    ([token], [logprob]) == (expected.tokens, expected.logprobs),
                    f"wrong token {len(reply)} of {submit.rid}: {sample}, not {expected}",
                )
                reply.append(token)
                if token in submit.stop_tokens:
                    due = "stop"
                elif len(reply) == submit.max_new_tokens:
                    due = "length"
            self.seen["tokens"] += len(sample.tokens)
            require(output.finish == due, f"{submit.rid} should finish with {due}: {output}")
        if output.finish is not None:
            del self.open[output.key]
            record.finish, record.error = output.finish, output.error
            record.cached_tokens = output.cached_tokens
            self.seen[output.finish] += 1
            self._finished(record, due)

    def _finished(self, record: RequestRecord, due: str | None) -> None:
        submit, stats = record.submit, self.stats
        prompt = len(submit.prompt) + len(submit.reply)
        if record.finish == "abort":
            require(record.may_abort, f"nobody aborted {submit.rid}")
        elif record.finish == "error":
            too_large = prompt + submit.max_new_tokens > self._settings.context_length
            require(too_large or stats.refusals, f"{submit.rid} failed: {record.error}")
        else:
            require(record.finish == due, f"{submit.rid} finished early")
            require(record.cached_tokens < prompt, f"{submit.rid} cached more than its prompt")
            if not (stats.preemptions or stats.refusals):
                require(
                    record.starts == [record.cached_tokens]
                    and record.prefilled == prompt - record.cached_tokens - record.skipped_tokens,
                    f"{submit.rid} prefilled {record.prefilled} of {prompt} from {record.starts}",
                )
