"""What steps and moves take. A probe measures these values, and the planner calculates them."""

from bisect import bisect_left
from collections.abc import Iterable, Sequence
from math import ceil, inf
from typing import Literal, NamedTuple

from msgspec import structs

from runtime.protocol.plan import Phase, Row, WireStruct

WorkKind = Literal["prefill", "decode"]

# With this many micro-batches for each further stage, filling and draining a pipeline costs a
# sixteenth of the prompt's time.
_CUTS_PER_STAGE = 16
_FINER = 1.3  # the ratio between the numbers of chunks that are compared
_TRUSTED = 4  # times the largest step measured: how far a curve may raise a chunk's size
STALL_SHARE = 0.85  # of --max-decode-stall that predictions may use; the rest is for their error
CHUNK_UNIT = 8  # tokens. Fewer hardly shorten a step, and multiples fill the matmuls' tiles


class Evidence(NamedTuple):
    """How well the time of one kind of work in one layout is known."""

    age: float  # the seconds that such work has since run in the other layout
    doubt: float  # the deviation of the logarithm of the ratio between the layouts
    tried: bool  # whether it has run as many steps as a trial has


def chunk_tokens(backlog: int, stages: int, min_chunk: int, max_chunk: int) -> int:
    """Return the prompt tokens for one step where no costs are known: backlog / (16 * (stages -
    1)), within the limits. So 8,000 tokens on two stages run in chunks of 500."""
    if stages == 1:
        return max_chunk
    return min(max_chunk, max(min_chunk, -(-backlog // (_CUTS_PER_STAGE * (stages - 1)))))


def mean_context(spans: Iterable[tuple[int, int]]) -> float:
    """Return how many tokens precede the average one in these spans (start, end) of sequences."""
    tokens = pairs = 0
    for start, end in spans:
        tokens, pairs = tokens + end - start, pairs + end * end - start * start
    return pairs / (2 * tokens) if tokens else 0.0


class StepSize(NamedTuple):
    """All that a step's time depends on."""

    tokens: float  # drafts included
    rows: float = 1
    reads: float = 0  # the rows' contexts, summed
    pairs: float = 0  # the tokens' contexts, summed

    @classmethod
    def of(cls, rows: Sequence[Row], drafts: int = 0) -> "StepSize":
        tokens = reads = pairs = 0
        for row in rows:
            own = len(row.tokens) if isinstance(row.tokens, list) else 1
            tokens, reads, pairs = tokens + own, reads + row.start, pairs + own * row.start
        return cls(tokens + drafts, len(rows), reads, pairs + drafts * reads / len(rows))


class TimeCurve(WireStruct, frozen=True):
    """A step's seconds: a piecewise linear function of its tokens, plus what each further row
    takes, plus attention to what is cached. A `context` is the mean number of tokens before a
    step's rows."""

    tokens: tuple[int, ...]  # ascending from 1; at least two
    seconds: tuple[float, ...]
    read_seconds: float = 0.0  # for each token of each row's context
    pair_seconds: float = 0.0  # for each token of each token's context
    row_seconds: float = 0.0  # for each row after the first: its state, and its share of the head

    def __call__(self, tokens: float, context: float = 0.0, rows: float = 1.0) -> float:
        return self.of(StepSize(tokens, rows, rows * context, tokens * context))

    def of(self, step: StepSize) -> float:
        tokens, rows, reads, pairs = step
        low, part = self.segment(tokens)
        below, above = self.seconds[low], self.seconds[low + 1]
        if part > 1:
            pairs += self.inner_pairs(step)
        attention = reads * self.read_seconds + pairs * self.pair_seconds
        return below + max(0.0, above - below) * part + (rows - 1) * self.row_seconds + attention

    def inner_pairs(self, step: StepSize) -> float:
        """Count the pairs of tokens within a step's rows that the points do not cover. They grow
        with the square of a row's length, and beyond its last point the curve is a line."""
        length, (before, last) = step.tokens / step.rows, self.tokens[-2:]
        return step.rows * (length - before) * (length - last) / 2 if length > last else 0.0

    def segment(self, tokens: float) -> tuple[int, float]:
        """Return the point below these tokens, and how far they lie towards the next."""
        points = self.tokens
        low = bisect_left(points, tokens, 1, len(points) - 1) - 1
        return low, (tokens - points[low]) / (points[low + 1] - points[low])

    def with_attention(self, decode: float, prefill: float, chunk: int) -> "TimeCurve":
        """Fit attention's two costs to what a token of context adds to a decode row, which is
        read + pair, and to a chunk, which is read + chunk * pair."""
        pair = max(0.0, prefill - decode) / (chunk - 1)
        return structs.replace(self, read_seconds=max(0.0, decode - pair), pair_seconds=pair)

    def tokens_within(self, seconds: float) -> float:
        """Return the tokens of a step that takes this long, with no context."""
        high = min(max(1, bisect_left(self.seconds, seconds)), len(self.tokens) - 1)
        (x0, x1), (y0, y1) = self.tokens[high - 1 : high + 1], self.seconds[high - 1 : high + 1]
        return x0 + (x1 - x0) * (seconds - y0) / max(y1 - y0, 1e-9)

    def weight(self, context: float) -> float:
        """Return how many prompt tokens with no context take as long as one with this context."""
        return 1 + context * self.pair_seconds * self.tokens[-1] / max(self.seconds[-1], 1e-9)


class LayoutCosts(WireStruct, frozen=True):
    """How long steps take in one layout."""

    stages: int
    slowest: TimeCurve  # the stage, or link between stages, that limits a full pipeline
    latency: TimeCurve  # through all the stages and links
    link_seconds: float = 0.0  # of those, for one token over one link: no rank's clock sees it
    drafts: float = 0.0  # that a decode row carries, on average
    accepted: float = 0.0  # of those
    # A lone token's time in a stage while all stages work, over its time alone: cores share their
    # memory's bandwidth. A probe's `slowest` lacks this, and the cost model adds it.
    contention: float = 1.0

    def prefill_seconds(self, tokens: int, chunk: int, context: float = 0.0) -> float:
        """Return the time for prompt tokens, whose `mean_context` is given."""
        if not tokens:
            return 0.0
        steps = -(-tokens // chunk)
        step = tokens / steps, max(0.0, context - tokens / steps / 2)
        return self.latency(*step) + (steps - 1) * self.slowest(*step)

    def best_chunk(self, tokens: int, max_chunk: int, context: float = 0.0) -> int:
        """Return the chunk size that prefills these tokens soonest. Smaller chunks fill and drain
        the pipeline sooner, but each of them reads the weights and the context again."""
        if self.stages == 1 or not tokens:
            return max_chunk
        # A slow machine is probed only with steps so small that reading the weights is all their
        # time. Their curve is flat, and would put any prompt into one chunk.
        max_chunk = chunk_tokens(tokens, self.stages, _TRUSTED * self.slowest.tokens[-1], max_chunk)
        best, seconds, steps = max_chunk, inf, -(-tokens // max_chunk)
        while best > CHUNK_UNIT:
            chunk = min(max_chunk, CHUNK_UNIT * ceil(tokens / steps / CHUNK_UNIT))
            if (finer := self.prefill_seconds(tokens, chunk, context)) > seconds:
                break
            best, seconds, steps = chunk, finer, ceil(steps * _FINER)
        return best

    def bubble_seconds(self, chunk: float, context: float = 0.0) -> float:
        """Return the time for which stages stand idle while a chunk fills or drains them."""
        return self.latency(chunk, context) - self.slowest(chunk, context)

    def round_seconds(self, streams: float, context: float = 0.0) -> float:
        """Return the time for one row of each stream, whose mean length is `context`."""
        if not streams:
            return 0.0
        batches = min(streams, self.stages)
        step = (1 + self.drafts) * streams / batches, context, streams / batches
        return max(self.latency(*step), batches * self.slowest(*step))

    def decode_seconds(self, streams: float, context: float = 0.0) -> float:
        """Return the time for one token of each stream."""
        return self.round_seconds(streams, context) / (1 + self.accepted)

    def riding_gain(self, chunk: int, streams: float, context: float = 0.0) -> float:
        """Return what a decode row saves by sharing a step with a prompt's chunk, which reads the
        weights anyway, against its part of a round of `streams`."""
        added = self.slowest(chunk + 1 + self.drafts, 0, 2) - self.slowest(chunk)
        added += context * (self.slowest.read_seconds + self.slowest.pair_seconds)
        return max(0.0, self.round_seconds(streams, context) / streams - added)


class Costs(WireStruct, frozen=True):
    """How long steps take in each layout, and how long moves and flips take."""

    layouts: dict[Phase, LayoutCosts]
    seconds_per_byte: float  # of a move, counting the bytes that any rank sends to another
    flip_seconds: float  # what a flip takes with nothing to move: refilling weights
    moves_overlap: bool = False  # whether the ranks can exchange bytes while they compute

    def move_seconds(self, size: float) -> float:
        """Return the time of a flip that moves this many bytes."""
        return self.flip_seconds + size * self.seconds_per_byte

    def hidden_seconds(self, phase: Phase, tokens: int, chunk: int, token_bytes: float) -> float:
        """Return how much of a prompt's move runs behind its prefill. That is the pages of all but
        the last chunks, as far as half of the link's time carries them."""
        each = self.layouts[phase]
        early = tokens - 2 * each.stages * chunk
        if not self.moves_overlap or each.stages == 1 or early <= 0:
            return 0.0
        sending = early * token_bytes * self.seconds_per_byte
        return min(sending, each.prefill_seconds(tokens, chunk) / 2)
