from abc import ABC, abstractmethod
from array import array

_LEARNING_RATE = 1 / 8
_SEARCHED = (2, 3, 5, 8)  # lengths of a match
_LONG = _SEARCHED[-1]  # and longer ones are as good
_MAX_MISALIGNED = 64  # matches across the tokens' edges, which a prompt can be made of
_PROBE_TOKENS = 16  # a head that is not trusted proposes one token in so many


class Drafter(ABC):
    """Base class of the sources of one attempt's draft tokens and their odds of acceptance.

    It sees every token that the model goes on to give, so it learns its odds whether or not its
    drafts were verified.
    """

    proposes = False  # its drafts are made on the ranks, by the draft head

    def __init__(self, tokens: "array[int]") -> None:
        self._tokens = tokens  # the request's, which go on growing

    @property
    def overdue(self) -> bool:
        """Whether it needs a proposal now to learn its odds, even if that does not pay."""
        return False

    def set_proposal(self, proposal: list[int]) -> None:
        """Take the draft head's proposal for what follows the request's current tokens."""
        raise TypeError(f"{type(self).__name__} asks for no proposals")

    @abstractmethod
    def update(self) -> None:
        """Take in the tokens that the request has gained."""

    @abstractmethod
    def odds(self, count: int) -> list[float]:
        """Return each next draft's chance of being right, given that those before it are."""

    @abstractmethod
    def drafts(self, count: int) -> list[int]:
        """Return up to `count` next drafts, as far as they are at hand."""


class NgramDrafter(Drafter):
    """Drafts by prompt lookup: the tokens that followed the last few when they last occurred."""

    def __init__(self, tokens: "array[int]") -> None:
        super().__init__(tokens)
        self._seen = 0
        self._source = 0  # of the next draft
        self._length = 0  # of the match that ends there
        self._odds = [length / (length + 4) for length in range(_LONG)] + [0.85]  # by length

    def update(self) -> None:
        tokens = self._tokens
        if self._seen == len(tokens):
            return
        while self._length and self._seen < len(tokens):
            right, length = tokens[self._source] == tokens[self._seen], self._length
            self._odds[length] += (right - self._odds[length]) * _LEARNING_RATE
            self._length = min(length + 1, _LONG) if right else 0
            self._source, self._seen = self._source + 1, self._seen + 1
        self._seen = len(tokens)
        for length in _SEARCHED:
            if length > self._length:
                if (source := _after_last(tokens, length)) is None:
                    break
                self._source, self._length = source, length

    def odds(self, count: int) -> list[float]:
        lengths = range(self._length, self._length + count) if self._length else ()
        return [self._odds[min(length, _LONG)] for length in lengths]

    def drafts(self, count: int) -> list[int]:
        """Return what followed the match. Past the end of the tokens, the drafts repeat."""
        tail = self._tokens[self._source : self._source + count] if self._length else ()
        return [tail[at % len(tail)] for at in range(count)] if tail else []


class NextnDrafter(Drafter):
    """Drafts the tokens that the checkpoint's MTP draft head proposed."""

    proposes = True

    def __init__(self, tokens: "array[int]") -> None:
        super().__init__(tokens)
        self._seen = self._proposed_at = len(tokens)
        self._proposal: list[int] = []  # to follow the tokens seen
        self._odds = 0.7

    @property
    def overdue(self) -> bool:
        return len(self._tokens) - self._proposed_at >= _PROBE_TOKENS

    def set_proposal(self, proposal: list[int]) -> None:
        self.update()
        self._proposal, self._proposed_at = proposal, self._seen

    def update(self) -> None:
        for token in self._tokens[self._seen : self._seen + len(self._proposal)]:
            right = self._proposal.pop(0) == token
            self._odds += (right - self._odds) * _LEARNING_RATE
            if not right:
                self._proposal.clear()
                break
        self._seen = len(self._tokens)

    def odds(self, count: int) -> list[float]:
        return [self._odds] * count

    def drafts(self, count: int) -> list[int]:
        return self._proposal[:count]


DRAFTERS: dict[str, type[Drafter]] = {"NGRAM": NgramDrafter, "NEXTN": NextnDrafter}
"""By the name of --speculative-algorithm."""


def _after_last(tokens: "array[int]", length: int) -> int | None:
    """Find where the latest earlier occurrence of the last `length` tokens ends."""
    if length >= len(tokens):
        return None
    raw, size = tokens.tobytes(), tokens.itemsize
    wanted, end = raw[-length * size :], len(raw) - size
    for _ in range(_MAX_MISALIGNED):
        if (at := raw.rfind(wanted, 0, end)) < 0:
            break
        if at % size == 0:
            return at // size + length
        end = at + len(wanted) - 1
    return None
