"""Keeps Python's garbage collector from slowing a boot."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_OBJECTS_PER_COLLECTION = 200_000


@contextmanager
def lasting_objects() -> Iterator[None]:
    """Freeze the objects of large imports. Collections would walk them again and again: while they
    are made, at exit, and in forked processes, whose pages that would copy."""
    thresholds = gc.get_threshold()
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.freeze()
        gc.set_threshold(*thresholds)
