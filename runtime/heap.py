"""Makes glibc's `malloc` give back the memory that a process has freed."""

import ctypes

_M_ARENA_MAX = -8


def share_one_heap() -> None:
    """Have threads that start from now on use the main heap. Otherwise there are up to eight heaps
    for each core, and each keeps up to 64 MiB at its end, which `trim_heap` does not reach."""
    ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)


def trim_heap() -> None:
    """Give the kernel the freed memory that `malloc` keeps between blocks that are in use."""
    ctypes.CDLL(None).malloc_trim(0)
