"""JSON that is made piece by piece, so that a large reply never exists whole."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

_HOLE = b"\0"  # which JSON always escapes
_BATCH_ITEMS = 1024


class LazyJson:
    """A part of a JSON value that is computed when the encoder reaches it, and only once."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self.pieces = pieces


def lazy_value(compute: Callable[[], Any]) -> LazyJson:
    def pieces() -> Iterator[bytes]:
        yield from encode(compute())

    return LazyJson(pieces())


def lazy_list(batches: Iterable[list[Any]]) -> LazyJson:
    """Make one list of the items of all batches."""

    def pieces() -> Iterator[bytes]:
        separator = b"["
        for batch in filter(None, batches):
            data, holes = _with_holes(batch)
            yield from _filled(separator + data[1:-1], holes)
            separator = b","
        yield b"]" if separator == b"," else b"[]"

    return LazyJson(pieces())


def in_batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    """Group small items into batches for `lazy_list`."""
    rest = iter(items)
    return iter(lambda: list(islice(rest, _BATCH_ITEMS)), [])


def encode(value: Any) -> Iterator[bytes]:
    """Yield a value's JSON in pieces. Its lazy parts are computed in the order they stand in."""
    return _filled(*_with_holes(value))


def _with_holes(value: Any) -> tuple[bytes, list[LazyJson]]:
    holes: list[LazyJson] = []

    def leave_hole(part: LazyJson) -> msgspec.Raw:
        holes.append(part)
        return msgspec.Raw(_HOLE)

    return msgspec.json.encode(value, enc_hook=leave_hole), holes


def _filled(data: bytes, holes: list[LazyJson]) -> Iterator[bytes]:
    *before, last = data.split(_HOLE) if holes else [data]
    for text, hole in zip(before, holes, strict=True):
        yield text
        yield from hole.pieces
    yield last
