"""What steps and moves take. A probe measures these values, and the planner calculates them."""

from bisect import bisect_left

from runtime.protocol.plan import Phase, WireStruct

# With this many micro-batches for each further stage, filling and draining a pipeline costs a
# sixteenth of the prompt's time.
_CUTS_PER_STAGE = 16


def chunk_tokens(backlog: int, stages: int, min_chunk: int, max_chunk: int) -> int:
    """Return the prompt tokens for one step: backlog / (16 * (stages - 1)), within the limits. So
    8,000 tokens on two stages run in chunks of 500."""
    if stages == 1:
        return max_chunk
    return min(max_chunk, max(min_chunk, -(-backlog // (_CUTS_PER_STAGE * (stages - 1)))))


class TimeCurve(WireStruct, frozen=True):
    """A step's seconds as a piecewise linear function of its tokens."""

    tokens: tuple[int, ...]  # ascending from 1; at least two
    seconds: tuple[float, ...]

    def __call__(self, tokens: float) -> float:
        high = min(max(1, bisect_left(self.tokens, tokens)), len(self.tokens) - 1)
        (x0, x1), (y0, y1) = self.tokens[high - 1 : high + 1], self.seconds[high - 1 : high + 1]
        return y0 + max(0.0, y1 - y0) * (tokens - x0) / (x1 - x0)

    def tokens_within(self, seconds: float) -> float:
        """Return the tokens of a step that takes this long."""
        high = min(max(1, bisect_left(self.seconds, seconds)), len(self.tokens) - 1)
        (x0, x1), (y0, y1) = self.tokens[high - 1 : high + 1], self.seconds[high - 1 : high + 1]
        return x0 + (x1 - x0) * (seconds - y0) / max(y1 - y0, 1e-9)


class LayoutCosts(WireStruct, frozen=True):
    """How long steps take in one layout."""

    stages: int
    slowest: TimeCurve  # the stage, or link between stages, that limits a full pipeline
    latency: TimeCurve  # through all the stages and links
    link_seconds: float = 0.0  # of those, for one token over one link: no rank's clock sees it

    def prefill_seconds(self, tokens: int, chunk: int) -> float:
        if not tokens:
            return 0.0
        steps = -(-tokens // chunk)
        return self.latency(tokens / steps) + (steps - 1) * self.slowest(tokens / steps)

    def decode_seconds(self, streams: int) -> float:
        """Return the time for one token of each stream."""
        if not streams:
            return 0.0
        batches = min(streams, self.stages)
        return max(self.latency(streams / batches), batches * self.slowest(streams / batches))


class Costs(WireStruct, frozen=True):
    """How long steps take in each layout, and how long moves and flips take."""

    layouts: dict[Phase, LayoutCosts]
    seconds_per_byte: float  # of a move, counting the bytes that any rank sends to another
    flip_seconds: float  # what a flip takes with nothing to move: refilling weights
