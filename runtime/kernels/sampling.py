"""What a back end provides to sample from logits that are split by vocabulary among ranks.

Logits and scores are contiguous float32 [draws, tokens], which begin at the token `first`. A rank
may have no tokens. Nothing is read back from a GPU.

A draw takes the token with the best noisy score among those that pass its filters, and every filter
keeps the scores from some floor up. So no rank needs another's row, only a shortlist of it:

- A *ranked* draw has top-k, or only min-p. Its floor follows from each rank's k best scores.
- A *nucleus* has top-p and no top-k, so any number of tokens may pass. But whatever the floor, the
  winner is a *contender*: a token that none beats in noisy score with as high a plain score. Ranks
  list theirs, and then each adds up its own mass above every contender, which says who passes.
"""

from enum import IntEnum
from typing import NamedTuple, Protocol

from torch import Tensor

NO_TOP_K = 2**31 - 1
MAX_PENALIZED = 1e30  # of a logit after a repetition penalty, so that no temperature overflows it
# The n-th best score is a contender with a chance of at most 1 / n. So a flat row of a million has
# 14 on average, and more than this many less than once in 10^20 draws.
CONTENDERS = 64


class DrawField(IntEnum):
    """The rows of a step's table of sampling parameters, which is int32 [fields, draws]. Its rows
    are contiguous, and the first four hold the bits of a float32."""

    SCALE = 0  # 1 / temperature
    NOISE = 1  # 1, or 0 for a greedy draw
    TOP_P = 2  # over 1 if there is none
    LOG_MIN_P = 3
    TOP_K = 4
    PLACE = 5  # the draw's in the next list, or -1
    FILTERED = 6  # a list of the draws that have a filter: the ranked ones, then the nuclei
    WANT_TOP = 7  # a list of those that report their best tokens
    KEY = 8  # of the noise
    SECOND_KEY = 9


class Addends(NamedTuple):
    """Amounts to add to single logits. A logit has at most one that is finite."""

    starts: Tensor  # int32 [draws + 1]: where each draw's begin
    places: Tensor  # int64, in the flattened logits
    amounts: Tensor  # float32


class TokenSets(NamedTuple):
    """A set of tokens for each of some draws."""

    draws: Tensor  # int64
    bits: Tensor  # uint8 [draws, bytes], low bit first, from the byte of the token `first` on


class LogitEdits(NamedTuple):
    """A step's changes to one rank's logits, in the order that they apply. Any may be empty."""

    bias: Addends
    repeated: TokenSets
    factors: Tensor  # float32: each of those sets' repetition penalty
    penalties: Addends
    allowed: TokenSets


class Filters(NamedTuple):
    """The counts of a step's draws that have a filter, which size the ranks' shortlists."""

    ranked: int
    best: int  # scores in the shortlist of each of those
    nuclei: int

    @property
    def first_contender(self) -> int:
        return self.ranked * self.best

    @property
    def length(self) -> int:
        return self.first_contender + self.nuclei * CONTENDERS * 4


class Shortlists(NamedTuple):
    """The candidate tokens that each rank of a stage has put forward, with the draws' table."""

    table: Tensor
    filters: Filters
    parts: Tensor  # [members, filters.length]

    @property
    def best(self) -> Tensor:
        """[members, ranked draws, scores]"""
        ranked, best, _ = self.filters
        return self.parts[:, : self.filters.first_contender].unflatten(1, (ranked, best))

    @property
    def contenders(self) -> Tensor:
        """[members, nuclei, CONTENDERS, 4]"""
        shape = self.filters.nuclei, CONTENDERS, 4
        return self.parts[:, self.filters.first_contender :].unflatten(1, shape)

    @property
    def masses(self) -> int:
        """How many a member reports for a nucleus: one for each contender, and the whole row's."""
        return len(self.parts) * CONTENDERS + 1

    @property
    def mass_pieces(self) -> int:
        """The further pieces in which the masses travel, behind a member's candidates."""
        return -(-self.filters.nuclei * self.masses // (4 * self.table.shape[1]))

    def split(self, gathered: Tensor) -> tuple[Tensor, Tensor]:
        """Part all members' `candidates` into those proper, and [members, nuclei, masses]."""
        parts, nuclei = gathered.unflatten(0, (len(self.parts), -1)), self.filters.nuclei
        pieces = parts.shape[1] - self.mass_pieces
        masses = parts[:, pieces:].flatten(1)[:, : nuclei * self.masses]
        return parts[:, :pieces].flatten(0, 1), masses.unflatten(1, (nuclei, self.masses))


class SamplingKernels(Protocol):
    """A back end's kernels from logits to tokens."""

    def edit(self, logits: Tensor, first: int, edits: LogitEdits) -> Tensor:
        """Return a copy of the logits, of at least one token, with the edits made."""

    def shortlist(
        self, logits: Tensor, scores: Tensor, first: int, table: Tensor, filters: Filters
    ) -> Tensor:
        """Return what the other ranks need of this one's scores, scaled: [filters.length].

        For each ranked draw, that is its top-k best or more, in any order. For each nucleus, it is
        its contenders, each as its noisy score, token, logit and plain score. If they are too many,
        the last is the best plain score, which always passes. Scores of -inf pad both.
        """

    def candidates(
        self,
        logits: Tensor,
        scores: Tensor,
        first: int,
        max_width: int,
        table: Tensor | None = None,
        shortlists: Shortlists | None = None,
    ) -> Tensor:
        """Find each draw's best token in each piece of a rank's tokens: [pieces, draws, 4].

        With a table, scores are first scaled, and given Gumbel noise, a pure function of the token
        and the keys. A candidate is the best score, its first token, that token's logit, and the
        piece's log-sum-exp of logits, which is NaN if any logit is. The number of pieces depends
        only on `max_width`, the most tokens that any rank has.

        With shortlists, a ranked draw's scores are cut off below the lowest that passes top-k, then
        top-p, and min-p. All finite scores of a nucleus are, and `mass_pieces` follow: this rank's
        mass above each contender, over that of the best score, or +inf for one that cannot win.
        """

    def merge(
        self,
        candidates: Tensor,
        tokens: Tensor | None = None,
        shortlists: Shortlists | None = None,
    ) -> Tensor:
        """Merge all ranks' candidates, and the contenders that pass top-p, into [draws, 2]: the
        lowest of the best tokens, and its logprob. That is +inf if the best score is infinite
        though the logits are finite. The tokens are also written to the start of the int32
        `tokens`. They depend on no `exp` of this rank's, so unlike devices agree on them."""
