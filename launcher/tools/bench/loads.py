"""Makes requests of given lengths, and the times at which they arrive."""

import random
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

Body = Mapping[str, Any]
"""Of one request, with `prompt` or `messages`. The client adds the model and asks for a stream."""

Turns = Sequence[Body]
"""Requests in turn. Each holds only its new messages, and is sent with all that came before."""

# Every vocabulary is at least this large, and keeps its usual control tokens outside the range.
_TOKEN_IDS = range(20, 256)

# So common that a tokenizer has one token for each, with the space before it.
_WORDS = (  # noqa: SIM905
    "air bird black blue boat book city cold day door early east field fire fish food friend game "
    "green ground hand high home horse house king land late light line long map money moon music "
    "night north old paper rain red river road rock room school sea ship small snow song south "
    "star stone story sun table town tree water west white wind year"
).split()


def completion(rng: random.Random, tokens_in: int, tokens_out: int) -> Body:
    return {"prompt": rng.choices(_TOKEN_IDS, k=tokens_in), "max_tokens": tokens_out}


def chat_turn(rng: random.Random, words_in: int, tokens_out: int) -> Body:
    text = " ".join(rng.choices(_WORDS, k=words_in))
    return {"messages": [{"role": "user", "content": text}], "max_tokens": tokens_out}


def poisson_arrivals(rng: random.Random, rate: float, count: int) -> list[float]:
    """Draw arrival times in seconds, the first of which is 0."""
    return list(accumulate((rng.expovariate(rate) for _ in range(count - 1)), initial=0.0))
