from array import array
from copy import copy
from dataclasses import dataclass, field

import numpy as np

from runtime.protocol.plan import Sampling, TokenHistory

Terms = tuple[np.ndarray, np.ndarray]
"""Distinct tokens, and what to add to the logit of each."""


@dataclass(slots=True)
class LogitsAdjustments:
    """The bias and penalties for one draw's logits, to be applied in the order of the fields."""

    bias: list[Terms] = field(default_factory=list)
    repeated: np.ndarray | None = None  # bits: the tokens that take the repetition penalty
    penalties: list[Terms] = field(default_factory=list)


def needs_logits_state(sampling: Sampling) -> bool:
    return sampling.needs_history or bool(sampling.logit_bias) or sampling.min_tokens > 0


class LogitsState:
    """Tracks what one sequence's logit bias, penalties and `min_tokens` do to its next logits.

    Every rank notes the reply, because a flip can make any of them sample. The rest is derived from
    the reply when a rank does sample, a token at a time, so no step walks the context. It holds a
    few bits per token of the vocabulary, and an entry per token of the reply.
    """

    def __init__(self, sampling: Sampling, history: TokenHistory | None) -> None:
        if sampling.needs_history and history is None:
            raise RuntimeError("a sequence with penalties came without its history")
        self.needs_history = sampling.needs_history
        self._sampling = sampling
        self._prompt = np.array(history.prompt if history else [], np.int32)
        self._reply = list(history.reply) if history else []
        self._digested = 0  # tokens of the reply that the fields below reflect
        self._bias = [_terms(dict(sampling.logit_bias))] if sampling.logit_bias else []
        self._no_stop = _terms(dict.fromkeys(sampling.stop_tokens, -np.inf))
        self._repeated: np.ndarray | None = None
        self._places: dict[int, int] = {}  # by token, in the next two
        self._tokens, self._counts = array("q"), array("q")

    def note(self, index: int, inputs: list[int]) -> None:
        """Extend the reply from `inputs`, the last tokens before output `index`."""
        if self.needs_history and (missing := index - len(self._reply)) > 0:
            self._reply += inputs[-missing:]

    def after(self, draft: int) -> "LogitsState":
        """Return the state with one more token in the reply, leaving this one as it is."""
        if not self.needs_history:
            return self
        fork = copy(self)
        fork._reply = [*self._reply, draft]
        fork._repeated = copy(self._repeated)
        fork._places = copy(self._places)
        fork._tokens, fork._counts = copy(self._tokens), copy(self._counts)
        return fork

    def adjustments(self, index: int, size: int) -> LogitsAdjustments:
        """Return the adjustments for output `index` of a model with `size` logits."""
        sampling, adjustments = self._sampling, LogitsAdjustments(self._bias)
        if self.needs_history:
            if index != len(self._reply):
                raise RuntimeError(f"output {index} follows a reply of {len(self._reply)} tokens")
            self._catch_up(size)
        adjustments.repeated = self._repeated
        if self._tokens:
            counts = np.array(self._counts)
            amounts = -sampling.presence_penalty - sampling.frequency_penalty * counts
            adjustments.penalties.append((np.array(self._tokens), amounts))
        if index < sampling.min_tokens:
            adjustments.penalties.append(self._no_stop)
        return adjustments

    def _catch_up(self, size: int) -> None:
        sampling = self._sampling
        if sampling.repetition_penalty != 1 and self._repeated is None:
            seen = np.zeros(size, bool)
            seen[self._prompt] = True
            self._repeated = np.packbits(seen, bitorder="little")
        for token in self._reply[self._digested :]:
            if self._repeated is not None:
                self._repeated[token >> 3] |= 1 << (token & 7)
            if sampling.presence_penalty or sampling.frequency_penalty:
                self._count(token)
        self._digested = len(self._reply)

    def _count(self, token: int) -> None:
        place = self._places.setdefault(token, len(self._tokens))
        if place == len(self._tokens):
            self._tokens.append(token)
            self._counts.append(0)
        self._counts[place] += 1


def _terms(amounts: dict[int, float]) -> Terms:
    return np.array(list(amounts), np.int64), np.array(list(amounts.values()))
