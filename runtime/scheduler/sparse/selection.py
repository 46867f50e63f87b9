"""Sparse prefill's choice: from the relevance of a prompt's tokens to the runs that are kept."""

from itertools import accumulate
from math import ceil

BLOCK = 32  # tokens that are kept or skipped together
TAIL = 64  # the question, and the template's words after it
# A block also counts this many tokens on either side, so a fact on its edge keeps both halves.
_REACH = 6


def choose(relevance: list[float], keep: float, head: int) -> list[range]:
    """Return the runs of tokens to keep, ascending and not touching.

    They are the first `head` tokens, the tail, and the share `keep` of the blocks between them. The
    head is at least a block, as attention leans on the first tokens.
    """
    length = len(relevance)
    first, last = max(head, BLOCK), length - TAIL
    if first >= last:
        return [range(length)]
    sums = [0.0, *accumulate(relevance)]

    def merit(block: range) -> float:
        start, stop = max(block.start - _REACH, first), min(block.stop + _REACH, last)
        return (sums[stop] - sums[start]) / (stop - start)

    blocks = [range(start, min(start + BLOCK, last)) for start in range(first, last, BLOCK)]
    best = sorted(blocks, key=merit, reverse=True)[: ceil(keep * len(blocks))]
    runs = [range(first)]
    for block in [*sorted(best, key=lambda block: block.start), range(last, length)]:
        if block.start == runs[-1].stop:
            block = range(runs.pop().start, block.stop)
        runs.append(block)
    return runs
