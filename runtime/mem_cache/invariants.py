"""Checks that every page and slot is free, cached or active, exactly once."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from runtime.mem_cache.allocator import Block
from runtime.mem_cache.radix import PrefixCache, RadixNode
from runtime.protocol.plan import Pool

_MAX_FINDINGS = 10


class InvariantError(Exception):
    """The leader's accounts are wrong, so no later answer could be trusted."""


class BlockRef(NamedTuple):
    owner: str
    pool: Pool
    block: Block


def check_invariants(cache: PrefixCache, holdings: Iterable[BlockRef]) -> None:
    """`holdings` is what the attempts say they hold, which is compared with the counts."""
    holdings, nodes = list(holdings), list(cache.nodes())
    findings = [
        *(each for pool in cache.pools for each in _check_pool(pool, cache, nodes, holdings)),
        *_check_evictable(cache, nodes),
    ]
    if findings:
        raise InvariantError(f"{len(findings)} finding(s): " + "; ".join(findings[:_MAX_FINDINGS]))


def _check_pool(
    pool: Pool, cache: PrefixCache, nodes: list[RadixNode], holdings: list[BlockRef]
) -> Iterator[str]:
    allocator = cache.allocator(pool)
    free = Counter(allocator.free)
    users: dict[int, list[BlockRef]] = defaultdict(list)
    for holding in holdings:
        if holding.pool == pool:
            users[holding.block.index].append(holding)
    cached: dict[int, list[tuple[RadixNode, Block]]] = defaultdict(list)
    for node in nodes:
        block = node.page if pool == "kv" else node.anchor if allocator is cache.anchors else None
        if block is not None:
            cached[block.index].append((node, block))

    for index in range(allocator.capacity):
        block = allocator.blocks.get(index)
        held, kept = users.get(index, []), cached.get(index, [])
        if block is None:
            sound = free[index] == 1 and not held and not kept
        else:
            sound = (
                not free[index]
                and block.users == len(held)
                and all(holding.block is block for holding in held)
                # Only the cache's blocks are immutable, so only they may be shared.
                and (kept == [(block.node, block)] if block.node else not kept and len(held) == 1)
            )
        if not sound:
            owners = [
                *["the free list"] * free[index],
                *(f"the cache at page {node.depth}" for node, _ in kept),
                *(holding.owner for holding in held),
            ]
            yield (
                f"{pool} {index} counts {block.users if block else 0} user(s) and is held by "
                + (", ".join(owners) or "nobody")
            )
    if (idle := sum(index not in users for index in cached)) != allocator.cached:
        yield f"{pool} counts {allocator.cached} cached, but the cache alone holds {idle}"


def _check_evictable(cache: PrefixCache, nodes: list[RadixNode]) -> Iterator[str]:
    for node in nodes:
        if node.page.users and node.parent is not None and not node.parent.page.users:
            yield f"kv {node.page.index} is active, but the page before it is not"
    leaves = [node for node in nodes if not node.children and not node.page.users]
    anchors = [node for node in nodes if node.anchor is not None and not node.anchor.users]
    for pool, idle, queue in (
        ("kv", leaves, cache.idle_leaves),
        (cache.anchors.pool, anchors, cache.idle_anchors),
    ):
        if len(queue) != len(idle) or any(node not in queue for node in idle):
            yield f"{pool} has {len(idle)} evictable, which differ from the {len(queue)} queued"
