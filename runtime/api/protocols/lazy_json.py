"""JSON that is made piece by piece, so that a large reply never exists whole."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import msgspec

_HOLE = b"\0"  # which JSON always escapes
_BATCH_ITEMS = 1024


class Lazy:
    """A part of a value that is computed when the encoder reaches it. It can be encoded once."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self.pieces = pieces


def lazy_value(compute: Callable[[], Any]) -> Lazy:
    def pieces() -> Iterator[bytes]:
        yield from encode(compute())

    return Lazy(pieces())


def lazy_list(batches: Iterable[list[Any]]) -> Lazy:
    """One list of the items of all batches."""

    def pieces() -> Iterator[bytes]:
        separator = b"["
        for batch in filter(None, batches):
            data, holes = _with_holes(batch)
            yield from _filled(separator + data[1:-1], holes)
            separator = b","
        yield b"]" if separator == b"," else b"[]"

    return Lazy(pieces())


def in_batches(items: Iterable[Any]) -> Iterator[list[Any]]:
    """Batches for `lazy_list`, of items that are small."""
    rest = iter(items)
    return iter(lambda: list(islice(rest, _BATCH_ITEMS)), [])


def encode(value: Any) -> Iterator[bytes]:
    """The pieces of a value's JSON. Its lazy parts are computed in the order they stand in."""
    return _filled(*_with_holes(value))


def _with_holes(value: Any) -> tuple[bytes, list[Lazy]]:
    holes: list[Lazy] = []

    def leave_hole(part: Lazy) -> msgspec.Raw:
        holes.append(part)
        return msgspec.Raw(_HOLE)

    return msgspec.json.encode(value, enc_hook=leave_hole), holes


def _filled(data: bytes, holes: list[Lazy]) -> Iterator[bytes]:
    *before, last = data.split(_HOLE) if holes else [data]
    for text, hole in zip(before, holes, strict=True):
        yield text
        yield from hole.pieces
    yield last
