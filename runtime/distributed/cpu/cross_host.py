"""Compiled collectives of a group that spans hosts.

On each host, the group's first member there is the *head*. Members combine their data in shared
memory, the heads exchange it, and each head hands the result back. So data crosses once per host.
"""

import numpy as np
from numba import types
from numpy.typing import NDArray

from runtime.distributed.cpu import exchange
from runtime.distributed.cpu.compiler import compiled
from runtime.distributed.cpu.exchange import Seat
from runtime.distributed.cpu.primitives import copy, float_pointer, half_pointer, narrow, widen
from runtime.distributed.cpu.streams import IN_AT, IN_LEFT, OUT_AT, OUT_LEFT, Streams, advance, wait

Post = tuple[int, int, int, int]
"""(address of the head's trays, host, number of hosts, bytes of a float on the wire)."""

# Each host has a tray for this many floats in their wire form. Longer sums go in several trays.
BUFFER_FLOATS = 1 << 20
# A tray is filled and summed in steps, so that the link is busy while the cores are.
STEP_FLOATS = exchange.PIECE_BYTES // 4
# From here on, three or more hosts each sum a share: a second trip, but fewer bytes.
SPLIT_FLOATS = 8 << 10


@compiled
def _tray(post: Post, host: int, offset: int) -> int:
    trays, _, _, width = post
    return trays + (host * BUFFER_FLOATS + offset) * width


@compiled
def _pack(post: Post, address: int, offset: int, count: int) -> None:
    """Floats [offset, offset + count) go to the same place in this host's tray."""
    _, host, _, width = post
    source, target = address + 4 * offset, _tray(post, host, offset)
    if width == 4:
        copy(target, source, 4 * count)
        return
    floats, halves = float_pointer(source), half_pointer(target)
    for i in range(count):
        halves[i] = narrow(floats[i])


@compiled
def _unpack(post: Post, host: int, address: int, offset: int, count: int) -> None:
    source, target = _tray(post, host, offset), address + 4 * offset
    if post[3] == 4:
        copy(target, source, 4 * count)
        return
    floats, halves = float_pointer(target), half_pointer(source)
    for i in range(count):
        floats[i] = widen(halves[i])


@compiled
def _add_up(post: Post, address: int, offset: int, count: int) -> None:
    """In host order, and with this host's term as the others got it, so that all agree."""
    _, _, hosts, width = post
    _unpack(post, np.int64(0), address, offset, count)
    total = float_pointer(address + 4 * offset)
    for host in range(1, hosts):
        term = _tray(post, host, offset)
        floats, halves = float_pointer(term), half_pointer(term)
        if width == 4:
            for i in range(count):
                total[i] += floats[i]
        else:
            for i in range(count):
                total[i] += widen(halves[i])


@compiled
def _round(address: int, count: int) -> None:
    floats = float_pointer(address)
    for i in range(count):
        floats[i] = widen(narrow(floats[i]))


@compiled
def _plan(streams: Streams, peer: int, out_at: int, out: int, in_at: int, incoming: int) -> None:
    streams[OUT_AT, peer], streams[OUT_LEFT, peer] = out_at, out
    streams[IN_AT, peer], streams[IN_LEFT, peer] = in_at, incoming


@compiled
def _sum_whole(seat: Seat, post: Post, streams: Streams, address: int, count: int) -> None:
    """Every head gets every term."""
    _, host, hosts, width = post
    head, shared = seat[1] == 0, seat[2] > 1
    for peer in range(hosts):
        if head and peer != host:
            _plan(streams, peer, _tray(post, host, 0), 0, _tray(post, peer, 0), count * width)
    for done in range(0, count, STEP_FLOATS):
        step = min(STEP_FLOATS, count - done)
        if shared:
            exchange.all_reduce(seat, address + 4 * done, 4 * step)
        if head:
            _pack(post, address, done, step)
            for peer in range(hosts):
                streams[OUT_LEFT, peer] += step * width * (peer != host)
            advance(streams)
    for done in range(0, count, STEP_FLOATS):
        step = min(STEP_FLOATS, count - done)
        if head:
            wait(streams, (count - done - step) * width)
            _add_up(post, address, done, step)
            if hosts > 2 and width == 2:
                _round(address + 4 * done, step)  # like a sum in shares, so size changes no bit
        if shared:
            exchange.broadcast(seat, address + 4 * done, 4 * step)


@compiled
def _sum_in_shares(post: Post, streams: Streams, address: int, count: int) -> None:
    """Every head gets the terms of its own share, and sends back their sum."""
    _, host, hosts, width = post
    start = count * host // hosts
    own = count * (host + 1) // hosts - start
    _pack(post, address, np.int64(0), count)
    for returning in range(2):
        for peer in range(hosts):
            first = count * peer // hosts
            theirs, nbytes = _tray(post, host, first), (count * (peer + 1) // hosts - first) * width
            if peer != host and returning:
                _plan(streams, peer, _tray(post, host, start), own * width, theirs, nbytes)
            elif peer != host:
                _plan(streams, peer, theirs, nbytes, _tray(post, peer, start), own * width)
        wait(streams, np.int64(0))
        if not returning:
            _add_up(post, address, start, own)
            _pack(post, address, start, own)
    _unpack(post, host, address, np.int64(0), count)


@compiled
def all_reduce(seat: Seat, post: Post, streams: Streams, address: int, floats: int) -> None:
    for done in range(0, floats, BUFFER_FLOATS):
        at, count = address + 4 * done, min(BUFFER_FLOATS, floats - done)
        if post[2] == 2 or count < SPLIT_FLOATS:
            _sum_whole(seat, post, streams, at, count)
            continue
        if seat[2] > 1:
            exchange.all_reduce(seat, at, 4 * count)
        if seat[1] == 0:
            _sum_in_shares(post, streams, at, count)
        if seat[2] > 1:
            exchange.broadcast(seat, at, 4 * count)


@compiled
def all_gather(
    seat: Seat,
    host: int,
    streams: Streams,
    edges: NDArray[np.int64],
    target: int,
    source: int,
    nbytes: int,
) -> None:
    """Host h has members [edges[h], edges[h + 1])."""
    start, stop = target + edges[host] * nbytes, target + edges[host + 1] * nbytes
    if seat[2] > 1:
        exchange.all_gather(seat, start, source, nbytes)
    else:
        copy(start, source, nbytes)
    if seat[1] == 0:
        for peer in range(len(edges) - 1):
            if peer != host:
                theirs = (edges[peer + 1] - edges[peer]) * nbytes
                _plan(streams, peer, start, stop - start, target + edges[peer] * nbytes, theirs)
        wait(streams, np.int64(0))
    if seat[2] > 1:
        exchange.broadcast(seat, target, start - target)
        exchange.broadcast(seat, stop, target + edges[-1] * nbytes - stop)


def precompile() -> None:
    """Compile the collectives, or load them from numba's cache. Starts no thread."""
    word = types.int64
    four, streams = types.UniTuple(word, 4), word[:, ::1]
    all_reduce.compile((four, four, streams, word, word))
    all_gather.compile((four, word, streams, word[::1], word, word, word))
    advance.compile((streams,))
    wait.compile((streams, word))
