"""Compiled collectives of a group that spans hosts.

On each host, the group's first member there is the *root*. Members combine their data in shared
memory, the roots exchange it, and each root hands the result back. So data crosses once per host.
"""

import numpy as np
from numba import types
from numpy.typing import NDArray

from runtime.distributed.cpu import exchange
from runtime.distributed.cpu.compiler import compiled
from runtime.distributed.cpu.exchange import GroupHandle
from runtime.distributed.cpu.primitives import (
    cast_to_bfloat16,
    cast_to_float32,
    copy,
    float_pointer,
    half_pointer,
)
from runtime.distributed.cpu.streams import IN_AT, IN_LEFT, OUT_AT, OUT_LEFT, Streams, advance, wait

WireBuffers = tuple[int, int, int, int]
"""(address of the root's buffers, host, number of hosts, bytes of a float on the wire)."""

# Each host has a buffer for this many floats in their wire form. Longer sums go in several parts.
BUFFER_FLOATS = 1 << 20
# A buffer is filled and summed in steps, so that the link is busy while the cores are.
STEP_FLOATS = exchange.PIECE_BYTES // 4
# From here on, three or more hosts each sum a share: a second trip, but fewer bytes.
SPLIT_FLOATS = 8 << 10


@compiled
def _buffer(wire: WireBuffers, host: int, offset: int) -> int:
    buffers, _, _, width = wire
    return buffers + (host * BUFFER_FLOATS + offset) * width


@compiled
def _pack(wire: WireBuffers, address: int, offset: int, count: int) -> None:
    """Cast floats [offset, offset + count) to the same place in this host's buffer."""
    _, host, _, width = wire
    source, target = address + 4 * offset, _buffer(wire, host, offset)
    if width == 4:
        copy(target, source, 4 * count)
        return
    floats, halves = float_pointer(source), half_pointer(target)
    for i in range(count):
        halves[i] = cast_to_bfloat16(floats[i])


@compiled
def _unpack(wire: WireBuffers, host: int, address: int, offset: int, count: int) -> None:
    source, target = _buffer(wire, host, offset), address + 4 * offset
    if wire[3] == 4:
        copy(target, source, 4 * count)
        return
    floats, halves = float_pointer(target), half_pointer(source)
    for i in range(count):
        floats[i] = cast_to_float32(halves[i])


@compiled
def _add_up(wire: WireBuffers, address: int, offset: int, count: int) -> None:
    """Sum the hosts' terms in order, this host's as the others got it, so that all agree."""
    _, _, hosts, width = wire
    _unpack(wire, np.int64(0), address, offset, count)
    total = float_pointer(address + 4 * offset)
    for host in range(1, hosts):
        term = _buffer(wire, host, offset)
        floats, halves = float_pointer(term), half_pointer(term)
        if width == 4:
            for i in range(count):
                total[i] += floats[i]
        else:
            for i in range(count):
                total[i] += cast_to_float32(halves[i])


@compiled
def _round(address: int, count: int) -> None:
    floats = float_pointer(address)
    for i in range(count):
        floats[i] = cast_to_float32(cast_to_bfloat16(floats[i]))


@compiled
def _queue_transfer(
    streams: Streams, peer: int, out_at: int, out: int, in_at: int, incoming: int
) -> None:
    streams[OUT_AT, peer], streams[OUT_LEFT, peer] = out_at, out
    streams[IN_AT, peer], streams[IN_LEFT, peer] = in_at, incoming


@compiled
def _sum_whole(
    handle: GroupHandle, wire: WireBuffers, streams: Streams, address: int, count: int
) -> None:
    """All-reduce by sending every term to every root."""
    _, host, hosts, width = wire
    root, shared = handle[1] == 0, handle[2] > 1
    for peer in range(hosts):
        if root and peer != host:
            _queue_transfer(
                streams, peer, _buffer(wire, host, 0), 0, _buffer(wire, peer, 0), count * width
            )
    for done in range(0, count, STEP_FLOATS):
        step = min(STEP_FLOATS, count - done)
        if shared:
            exchange.all_reduce(handle, address + 4 * done, 4 * step)
        if root:
            _pack(wire, address, done, step)
            for peer in range(hosts):
                streams[OUT_LEFT, peer] += step * width * (peer != host)
            advance(streams)
    for done in range(0, count, STEP_FLOATS):
        step = min(STEP_FLOATS, count - done)
        if root:
            wait(streams, (count - done - step) * width)
            _add_up(wire, address, done, step)
            if hosts > 2 and width == 2:
                _round(address + 4 * done, step)  # like a sum in shares, so size changes no bit
        if shared:
            exchange.broadcast(handle, address + 4 * done, 4 * step)


@compiled
def _sum_in_shares(wire: WireBuffers, streams: Streams, address: int, count: int) -> None:
    """All-reduce by sending each root the terms of its share, whose sum it sends back."""
    _, host, hosts, width = wire
    start = count * host // hosts
    own = count * (host + 1) // hosts - start
    _pack(wire, address, np.int64(0), count)
    for returning in range(2):
        for peer in range(hosts):
            first = count * peer // hosts
            theirs, nbytes = (
                _buffer(wire, host, first),
                (count * (peer + 1) // hosts - first) * width,
            )
            if peer != host and returning:
                _queue_transfer(
                    streams, peer, _buffer(wire, host, start), own * width, theirs, nbytes
                )
            elif peer != host:
                _queue_transfer(
                    streams, peer, theirs, nbytes, _buffer(wire, peer, start), own * width
                )
        wait(streams, np.int64(0))
        if not returning:
            _add_up(wire, address, start, own)
            _pack(wire, address, start, own)
    _unpack(wire, host, address, np.int64(0), count)


@compiled
def all_reduce(
    handle: GroupHandle, wire: WireBuffers, streams: Streams, address: int, floats: int
) -> None:
    for done in range(0, floats, BUFFER_FLOATS):
        at, count = address + 4 * done, min(BUFFER_FLOATS, floats - done)
        if wire[2] == 2 or count < SPLIT_FLOATS:
            _sum_whole(handle, wire, streams, at, count)
            continue
        if handle[2] > 1:
            exchange.all_reduce(handle, at, 4 * count)
        if handle[1] == 0:
            _sum_in_shares(wire, streams, at, count)
        if handle[2] > 1:
            exchange.broadcast(handle, at, 4 * count)


@compiled
def all_gather(
    handle: GroupHandle,
    host: int,
    streams: Streams,
    edges: NDArray[np.int64],
    target: int,
    source: int,
    nbytes: int,
) -> None:
    """All-gather across hosts, of which host h has the members [edges[h], edges[h + 1])."""
    start, stop = target + edges[host] * nbytes, target + edges[host + 1] * nbytes
    if handle[2] > 1:
        exchange.all_gather(handle, start, source, nbytes)
    else:
        copy(start, source, nbytes)
    if handle[1] == 0:
        for peer in range(len(edges) - 1):
            if peer != host:
                theirs = (edges[peer + 1] - edges[peer]) * nbytes
                _queue_transfer(
                    streams, peer, start, stop - start, target + edges[peer] * nbytes, theirs
                )
        wait(streams, np.int64(0))
    if handle[2] > 1:
        exchange.broadcast(handle, target, start - target)
        exchange.broadcast(handle, stop, target + edges[-1] * nbytes - stop)


def precompile() -> None:
    """Compile the collectives, or load them from numba's cache. Starts no thread."""
    word = types.int64
    four, streams = types.UniTuple(word, 4), word[:, ::1]
    all_reduce.compile((four, four, streams, word, word))
    all_gather.compile((four, word, streams, word[::1], word, word, word))
    advance.compile((streams,))
    wait.compile((streams, word))
