"""Compiled collectives over one shared segment.

The segment is four words and two rows of mailboxes, one mailbox per member in each row. Data
moves in rounds: each member writes its mailbox, all meet, and each reads what it needs. Rounds
alternate between the rows, so one meeting a round is enough: whoever writes a row again has been
to the meeting in between, which the others reach only after they have read that row.
"""

from functools import cache
from typing import Any

import numpy as np
from numba import types
from numpy.typing import NDArray

from runtime.distributed.cpu.compiler import compile_call, compiled
from runtime.distributed.cpu.primitives import (
    NO_FUTEX,
    atomic_add,
    atomic_load,
    copy,
    float_pointer,
    futex,
    nanoseconds,
    prefetch,
    relax,
    sleep,
    word_pointer,
    yield_core,
)

GroupHandle = tuple[int, int, int, int]
"""(address of the segment, member, size of the group, futex call)."""

# The size of a mailbox. Larger messages go in pieces, which stay in the cache on their way.
PIECE_BYTES = 256 << 10
# From here on, sharing out the additions of a piece saves more than its second meeting costs.
SPLIT_BYTES = 64 << 10

_LINE = 128  # the widest cache line
_ARRIVED, _ROUND, _SLEEPERS, _CROWDED = (line * _LINE for line in range(4))
_HEADER_BYTES = 4096

_AHEAD_BYTES, _AHEAD_STEP = 4 << 20, 4096  # what a last-level cache is likely to keep for a rank
_SPIN_NS = 2_000
YIELD_NS = 2_000_000
# Yielding to a busy process gives it a whole time slice, whereas a sleeper gets its core back when
# woken. So a yield that takes this long makes the group sleep instead for some rounds.
SLOW_YIELD_NS = 1_000_000
CROWDED_ROUNDS = 128
_LONGEST_NAP_US = 5_000
_FUTEX_WAIT, _FUTEX_WAKE, _EVERYONE = 0, 1, 2**31 - 1


def segment_bytes(size: int) -> int:
    """Return the size of a group's segment, which must start out as zeros."""
    return _HEADER_BYTES + 2 * size * PIECE_BYTES


def lane_bytes(size: int) -> int:
    """The part of a mailbox that an all-to-all gives to each of the other members."""
    return PIECE_BYTES // (size - 1) // _LINE * _LINE


@compiled
def _row(handle: GroupHandle) -> int:
    """Find the mailboxes of the coming round, which cannot end before this member has joined it."""
    base, _, size, _ = handle
    return base + _HEADER_BYTES + (atomic_load(base + _ROUND) & 1) * size * PIECE_BYTES


@compiled
def _read_ahead(reads: int, round_at: int, current: int) -> None:
    """Prefetch an early member's next weights while it waits, as decoding is bound by memory."""
    left = _AHEAD_BYTES
    while reads and left > 0:
        entry = word_pointer(reads)
        start, nbytes, reads = entry[0], entry[1], entry[2]
        for run in range(start, start + min(nbytes, left), _AHEAD_STEP):
            if atomic_load(round_at) != current:
                return
            for line in range(run, run + _AHEAD_STEP, 64):
                prefetch(line)
        left -= nbytes


@compiled
def _barrier(handle: GroupHandle, reads: int) -> None:
    """Wait for all members. What any of them wrote before is visible to all of them after.

    `reads` is a tape's `later_reads`, or 0."""
    base, _, size, futex_call = handle
    current = atomic_load(base + _ROUND)
    if atomic_add(base + _ARRIVED, 1) == size - 1:
        atomic_add(base + _ARRIVED, -size)
        if atomic_load(base + _CROWDED) > 0:
            atomic_add(base + _CROWDED, -1)
        atomic_add(base + _ROUND, 1)
        # A sleeper signs in and then reads the round; this side does the reverse. All four
        # accesses are sequentially consistent, so one side sees the other and no wake-up is lost.
        if futex_call != NO_FUTEX and atomic_load(base + _SLEEPERS):
            futex(futex_call, base + _ROUND, _FUTEX_WAKE, _EVERYONE)
        return
    _read_ahead(reads, base + _ROUND, current)
    start = nanoseconds()
    while atomic_load(base + _ROUND) == current:
        waited = nanoseconds() - start
        if waited < _SPIN_NS:
            relax()
        elif waited < YIELD_NS and not atomic_load(base + _CROWDED):
            yield_core()
            if nanoseconds() - start - waited > SLOW_YIELD_NS and not atomic_load(base + _CROWDED):
                atomic_add(base + _CROWDED, CROWDED_ROUNDS)
        elif futex_call == NO_FUTEX:
            sleep(min(waited // 16_000, _LONGEST_NAP_US))  # late by a sixteenth at most
        else:
            atomic_add(base + _SLEEPERS, 1)
            futex(futex_call, base + _ROUND, _FUTEX_WAIT, current)
            atomic_add(base + _SLEEPERS, -1)


@compiled
def _add_up(target: int, first: int, size: int, nbytes: int) -> None:
    """Sum the floats at `first` and at the same place in the following mailboxes, in order."""
    total, a, b = float_pointer(target), float_pointer(first), float_pointer(first + PIECE_BYTES)
    for i in range(nbytes // 4):
        total[i] = a[i] + b[i]
    for member in range(2, size):
        term = float_pointer(first + member * PIECE_BYTES)
        for i in range(nbytes // 4):
            total[i] += term[i]


@compiled
def _share(nbytes: int, size: int, member: int) -> tuple[int, int]:
    """(offset, length) of the part of a piece that one member adds up."""
    stride = -(-nbytes // (size * _LINE)) * _LINE
    offset = min(member * stride, nbytes)
    return offset, min(stride, nbytes - offset)


@compiled
def all_reduce(handle: GroupHandle, address: int, nbytes: int) -> None:
    _all_reduce(handle, address, nbytes, 0)


@compiled
def _all_reduce(handle: GroupHandle, address: int, nbytes: int, reads: int) -> None:
    _, member, size, _ = handle
    for done in range(0, nbytes, PIECE_BYTES):
        piece, length = address + done, min(PIECE_BYTES, nbytes - done)
        terms = _row(handle)
        copy(terms + member * PIECE_BYTES, piece, length)
        _barrier(handle, reads)
        if size == 2 or length < SPLIT_BYTES:
            _add_up(piece, terms, size, length)
            continue
        sums = _row(handle)
        offset, part = _share(length, size, member)
        _add_up(sums + member * PIECE_BYTES, terms + offset, size, part)
        _barrier(handle, 0)
        for peer in range(size):
            offset, part = _share(length, size, peer)
            copy(piece + offset, sums + peer * PIECE_BYTES, part)


@cache
def taped_all_reduce() -> Any:
    return compile_call(_taped_all_reduce)


def _taped_all_reduce(
    base: int, member: int, size: int, futex_call: int, address: int, nbytes: int, reads: int
) -> int:
    _all_reduce((base, member, size, futex_call), address, nbytes, reads)
    return 0


@compiled
def all_gather(handle: GroupHandle, target: int, source: int, nbytes: int) -> None:
    _, member, size, _ = handle
    for done in range(0, nbytes, PIECE_BYTES):
        length = min(PIECE_BYTES, nbytes - done)
        row = _row(handle)
        copy(row + member * PIECE_BYTES, source + done, length)
        _barrier(handle, 0)
        for peer in range(size):
            copy(target + peer * nbytes + done, row + peer * PIECE_BYTES, length)


@compiled
def broadcast(handle: GroupHandle, address: int, nbytes: int) -> None:
    """Copy from the first member to the others."""
    member = handle[1]
    for done in range(0, nbytes, PIECE_BYTES):
        length = min(PIECE_BYTES, nbytes - done)
        row = _row(handle)
        if member == 0:
            copy(row, address + done, length)
        _barrier(handle, 0)
        if member != 0:
            copy(address + done, row, length)


@compiled
def all_to_all(
    handle: GroupHandle, target: int, source: int, counts: NDArray[np.int64], lane: int
) -> None:
    """counts[i, j] bytes go from member i to member j. All members pass the same table."""
    _, member, size, _ = handle
    longest = 0
    for sender in range(size):
        for receiver in range(size):
            if sender != receiver:
                longest = max(longest, counts[sender, receiver])
    for done in range(0, max(longest, 1), lane):
        row = _row(handle)
        start = source
        for peer in range(size):
            length = min(lane, counts[member, peer] - done)
            if peer != member and length > 0:
                place = member * PIECE_BYTES + (peer - (peer > member)) * lane
                copy(row + place, start + done, length)
            start += counts[member, peer]
        _barrier(handle, 0)
        start = target
        for peer in range(size):
            length = min(lane, counts[peer, member] - done)
            if peer != member and length > 0:
                place = peer * PIECE_BYTES + (member - (member > peer)) * lane
                copy(start + done, row + place, length)
            start += counts[peer, member]
    for peer in range(member):
        source += counts[member, peer]
        target += counts[peer, member]
    copy(target, source, counts[member, member])


def precompile() -> None:
    """Compile the collectives, or load them from numba's cache. Starts no thread."""
    word = types.int64
    handle = types.UniTuple(word, 4)
    all_reduce.compile((handle, word, word))
    taped_all_reduce()
    all_gather.compile((handle, word, word, word))
    all_to_all.compile((handle, word, word, word[:, ::1], word))
