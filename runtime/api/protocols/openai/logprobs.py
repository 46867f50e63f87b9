"""Logprobs in the two forms that OpenAI has for them."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

from runtime.api.chat.tokenizer import Tokenizer
from runtime.api.generation import Generation
from runtime.api.protocols.lazy_json import LazyJson, in_batches, lazy_list
from runtime.protocol.token_table import TokenTable

_MIN_LOGPROB = -9999.0  # JSON has no infinity


class TokenRun(NamedTuple):
    """Consecutive tokens of a completion, with their text offsets and any logprobs."""

    ids: Sequence[int]
    offsets: Iterable[int]  # in characters, from the start of the text
    table: TokenTable | None = None  # None if they have no logprobs
    rows: range = range(0)


def completion_logprobs(tokenizer: Tokenizer, runs: list[TokenRun]) -> dict[str, LazyJson]:
    """Format a completion's logprobs. Each token is among its alternatives, whatever its rank."""

    def column(read: Callable[[TokenTable, range], list[Any]]) -> Iterator[list[Any]]:
        for run in runs:
            if run.table is None:
                yield [None] * len(run.ids)
            else:
                yield from (read(run.table, rows) for rows in run.table.batches(run.rows))

    def logprobs(table: TokenTable, rows: range) -> list[float]:
        return [max(logprob, _MIN_LOGPROB) for logprob in table.logprobs(rows)]

    def alternatives(table: TokenTable, rows: range) -> list[dict[str, float]]:
        return [_by_name(tokenizer, (*top, own)) for own, *top in table.entries(rows)]

    names = (tokenizer.token_name(token) for run in runs for token in run.ids)
    return {
        "tokens": lazy_list(in_batches(names)),
        "token_logprobs": lazy_list(column(logprobs)),
        "top_logprobs": lazy_list(column(alternatives)),
        "text_offset": lazy_list(in_batches(chain.from_iterable(run.offsets for run in runs))),
    }


def chat_logprobs(tokenizer: Tokenizer, choice: Generation, rows: range) -> LazyJson:
    def entry(token: int, logprob: float, data: bytes) -> dict[str, Any]:
        name = tokenizer.token_name(token)
        return {"token": name, "logprob": max(logprob, _MIN_LOGPROB), "bytes": list(data)}

    def row(own: tuple[int, float], *top: tuple[int, float]) -> dict[str, Any]:
        others = [entry(id, logprob, tokenizer.token_bytes(id)) for id, logprob in top]
        return entry(*own, choice.text_bytes(own[0])) | {"top_logprobs": others}

    table = choice.table
    return lazy_list([row(*each) for each in table.entries(run)] for run in table.batches(rows))


def _by_name(tokenizer: Tokenizer, logprobs: Iterable[tuple[int, float]]) -> dict[str, float]:
    name = tokenizer.token_name
    return {
        name(token): value if value > _MIN_LOGPROB else _MIN_LOGPROB for token, value in logprobs
    }
