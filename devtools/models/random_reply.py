"""A reply that a model without any sense could write under a grammar."""

from collections.abc import Sequence
from random import Random
from typing import Any


def random_reply(
    matcher: Any, phrases: Sequence[list[int]], end: int, rng: Random, stop: float, stray: float = 0
) -> list[int]:
    """Add phrases, or one allowed token below `end` where the matcher refuses a phrase. `stop` is
    the chance to end wherever the reply may, and `stray` that of a token in any phrase's place."""
    tokens: list[int] = []
    while not (matcher.is_accepting() and (matcher.is_stopped() or rng.random() < stop)):
        step = rng.choice(phrases)
        if (stray and rng.random() < stray) or matcher.validate_tokens(step) < len(step):
            mask = matcher.compute_logit_bias()[:end]
            if not (allowed := [token for token, bias in enumerate(mask) if bias]):
                break
            step = [rng.choice(allowed)]
        assert matcher.consume_tokens(step)
        tokens += step
    assert matcher.is_accepting(), matcher.get_error()
    return tokens
