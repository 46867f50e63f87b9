"""A model made of hashes, and its plain one-process form, which gives the expected answers.

An attention head sums one hash per token, and a recurrent head folds each token into its state.
Every layer's input depends on all that earlier layers read, so wrong bytes spread as they do in a
real model. Python's hash of a tuple of integers is the same in every process.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import chain, count
from math import nan

from runtime.layout import Axis, Cell, Geometry
from runtime.mem_cache.digest import TokenChain
from runtime.protocol.messages import SubmitRequest
from runtime.protocol.plan import Sample

VOCABULARY = 16  # small, so that prefixes collide and stop tokens occur


def embed(token: int, position: int, salt: int) -> int:
    """The salt takes part, so that a hit on another tenant's bytes shows too."""
    return hash((token, position, salt))


def key_value(cell: Cell, residual: int) -> int:
    return hash((cell, residual))


def recur(cell: Cell, residual: int, state: int) -> int:
    return hash((cell, residual, state))


def mix(cell: Cell, read: int) -> int:
    """One head's term in its layer's output."""
    return hash((read, cell))


def sample(residual: int, token: int, seed: int, output_index: int) -> Sample:
    """Mostly the successor of the last token, so that drafts are often right. The logprob carries
    48 bits of the hash, since a wrong token could be right by chance."""
    drawn = hash((residual, seed, output_index)) % 2**48
    chosen = _successor(token) if (drawn >> 30) % 5 else (drawn >> 20) % VOCABULARY
    return Sample([chosen], [-drawn / 2**48])


def propose(token: int, count: int) -> list[int]:
    return [token := _successor(token) for _ in range(count)]


def relevance(tokens: list[int]) -> list[float]:
    """Some prompts fail."""
    whole = hash(tuple(tokens))
    return [hash((whole, at)) % 100 if whole % 7 else nan for at in range(len(tokens))]


def _successor(token: int) -> int:
    return token ^ 1 if token % 4 < 2 else (token + 3) % VOCABULARY


def expected_samples(
    geometry: Geometry, submit: SubmitRequest, reply: list[int], gaps: list[tuple[int, int]]
) -> Iterator[Sample]:
    """The rest of a reply, without end: no pages, no ranks, no cache, one token at a time."""
    tokens, positions = [*submit.prompt, *reply], list(range(len(submit.prompt)))
    for row, skipped in gaps:
        del positions[row : row + skipped]
    salt = TokenChain([], submit.cache_salt, 1).digest(0)
    layers = [
        (axis, [(layer, head) for head in range(geometry.size(axis))])
        for layer, axis in enumerate(geometry.mixers)
    ]
    held: Counter[Cell] = Counter()
    for position in chain(positions, count(len(submit.prompt))):
        residual = embed(tokens[position], position, salt)
        for axis, cells in layers:
            output = residual
            for cell in cells:
                if axis is Axis.KV_HEAD:
                    held[cell] += key_value(cell, residual)
                else:
                    held[cell] = recur(cell, residual, held[cell])
                output += mix(cell, held[cell])
            residual = output
        if position + 1 == len(tokens):
            index = len(tokens) - len(submit.prompt)
            drawn = sample(residual, tokens[-1], submit.sampling.seed, index)
            tokens += drawn.tokens
            yield drawn
