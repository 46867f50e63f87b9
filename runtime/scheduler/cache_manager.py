from bisect import bisect_right
from collections import Counter
from dataclasses import replace
from itertools import count

from msgspec import structs

from runtime.mem_cache.allocator import Block
from runtime.mem_cache.digest import TokenChain
from runtime.mem_cache.lease import Lease
from runtime.mem_cache.radix import CacheHit, PrefixCache
from runtime.mem_cache.shapes import anchor_pool
from runtime.mem_cache.slabs import Demand, SlabAllocator
from runtime.protocol import plan as ops
from runtime.protocol.plan import Phase, Pool, Stamp, StateCapture, TokenHistory, other_phase
from runtime.protocol.store import DiscardPrefetch
from runtime.scheduler.moves import MovedBlock, MovePlanner
from runtime.scheduler.plan_builder import Outbox
from runtime.scheduler.request import ALL_TOKENS, Attempt, CapturedState, Request
from runtime.scheduler.settings import SchedulerSettings

# Steps that may run past a stop string before the front end's abort arrives.
_MAX_OVERRUN = 6


class CacheManager:
    """Allocates and frees each attempt's KV pages and state slots, and tells the ranks in plans."""

    def __init__(self, settings: SchedulerSettings, outbox: Outbox) -> None:
        anchor_bytes = settings.block_bytes(anchor_pool(settings.shapes))
        self.slabs = SlabAllocator(
            settings.budget,
            settings.capacities,
            lambda *each: outbox.plan.relocate(*each),
            lambda *each: outbox.plan.upkeep.append(ops.DropBlock(*each)),
        )
        anchor_cost = anchor_bytes / max(1, settings.block_bytes("kv"))
        self.cache = PrefixCache(self.slabs, anchor_cost, on_anchor_dropped=self._drop)
        self.moves = MovePlanner(settings, self.cache, outbox)
        self.awaited = Lease(self.cache)  # the hit of the request that is next, and does not fit
        self._page_size = settings.page_size
        self._prefix_cache = settings.prefix_cache
        max_drafts = settings.speculation.max_drafts if settings.speculation else 0
        # In tokens, by finish. Drafts are cut at a stop token, but know nothing of stop strings.
        self._overruns: dict[str | None, int] = {
            "stop": _MAX_OVERRUN,
            "abort": _MAX_OVERRUN * (1 + max_drafts),
        }
        self._outbox = outbox
        self._sequences = count()

    def is_cacheable(self, request: Request) -> bool:
        return self._prefix_cache and request.may_cache

    def demand(self, request: Request, hit: CacheHit) -> dict[Pool, int]:
        """Count the blocks that a request would make active: pages for its known tokens and the
        next one, a slot to run in, and the anchor to resume from."""
        shared = sum(page.users > 0 for page in hit.pages)
        demand: dict[Pool, int] = {"kv": self._pages_for(request.chain) - shared, "state": 0}
        if self.cache.hybrid:
            idle_anchor = hit.anchor is not None and hit.anchor.users == 0
            demand[self.cache.anchors.pool] = idle_anchor or hit.prefetch is not None
            demand["state"] += 1
        return demand

    def allocate(self, request: Request, hit: CacheHit, anchors: list[int]) -> Attempt:
        """Claim all the pages of the prefill at once, so that a begun prompt can always finish."""
        cache = self.cache
        cache.hold(hit)
        missing = self._pages_for(request.chain) - len(hit.pages)
        slot = cache.claim(cache.slots) if cache.hybrid else None
        blank = [cache.claim(cache.pages) for _ in range(missing)]
        if cache.hybrid and hit.prefetch is not None:
            hit = replace(hit, anchor=cache.claim(cache.anchors))
        start = hit.length * self._page_size
        return Attempt(
            next(self._sequences),
            request,
            request.chain,
            len(request.submit.prompt),
            hit,
            cacheable=ALL_TOKENS if self.is_cacheable(request) else 0,
            pages=[*hit.pages, *blank],
            slot=slot,
            start=start,
            planned=start,
            computed=start,
            wanted_anchors=anchors,
        )

    def append_page(self, attempt: Attempt) -> None:
        attempt.pages.append(self.cache.claim(self.cache.pages))
        self._set_page(attempt, len(attempt.pages) - 1)

    def trim_pages(self, attempt: Attempt) -> None:
        """Release the pages that a shorter chain does not need, before the ranks know of them."""
        assert not attempt.opened
        while len(attempt.pages) > self._pages_for(attempt.chain):
            self.cache.release_page(attempt.pages.pop())

    def prepare_to_run(self, attempt: Attempt, phase: Phase, epoch: int) -> None:
        """Move an attempt's bytes into the running layout, and open a new attempt on the ranks."""
        plan, attempt.epoch = self._outbox.plan, epoch
        if not attempt.opened and (prefetch := attempt.hit.prefetch) is not None:
            pages, anchor = attempt.pages[len(attempt.hit.pages) : prefetch.end], attempt.hit.anchor
            blanks = [page.blank_stamp() for page in pages]
            plan.openings.append(
                ops.LoadPrefetch(prefetch.ticket, blanks, anchor.blank_stamp() if anchor else None)
            )
            for block in filter(None, [*pages, anchor]):
                block.layout, block.stored = phase, True
        planned, size, away = attempt.planned, self._page_size, other_phase(phase)
        ends = [
            (page, min(depth * size, planned))
            for depth, page in enumerate(attempt.pages, 1)
            if page.layout == away
        ]
        state = attempt.slot if attempt.opened else attempt.hit.anchor
        if state is not None and state.layout == away:
            ends.append((state, planned))
        if ends:
            wanted = [MovedBlock(block, end, attempt.chain.digest(end)) for block, end in ends]
            self.moves.bring(wanted, phase, "flip" if attempt.opened else "hit")
        if not attempt.opened:
            self._open(attempt, phase)

    def _open(self, attempt: Attempt, phase: Phase) -> None:
        submit, slot, anchor = attempt.request.submit, attempt.slot, attempt.hit.anchor
        sampling, history = submit.sampling, None
        if sampling.grammar is not None:  # its masks also hold back the stop tokens
            sampling = structs.replace(sampling, grammar=None, min_tokens=0, stop_tokens=())
        if sampling.needs_history:
            prompt = list(set(submit.prompt)) if sampling.repetition_penalty != 1 else []
            history = TokenHistory(prompt, attempt.request.reply())
        salt, openings = attempt.chain.digest(0), self._outbox.plan.openings
        blank = slot.blank_stamp() if slot else None
        source = _stamp(attempt, anchor, attempt.start) if anchor else None
        pages = [self._page_stamp(attempt, at) for at in range(len(attempt.pages))]
        openings += [
            ops.OpenSequence(attempt.sequence, submit.rid, sampling, salt, blank, source, history),
            ops.SetPages(attempt.sequence, 0, pages),
        ]
        if attempt.gaps:
            openings.append(ops.SkipTokens(attempt.sequence, attempt.gaps))
        if slot is not None:
            slot.layout = phase

    def record_write(self, attempt: Attempt, end: int, phase: Phase) -> tuple[StateCapture, ...]:
        """Tag the pages that a row up to `end` fills, and find slots for the states it captures."""
        size, start = self._page_size, attempt.planned
        for page in attempt.pages[start // size : (end - 1) // size + 1]:
            page.layout = phase
        last_edge = min(end, attempt.cacheable) // size * size
        if attempt.slot is None or last_edge <= start:
            return ()
        wanted = attempt.wanted_anchors
        anchors = wanted[bisect_right(wanted, start) : bisect_right(wanted, last_edge)]
        captures, snapshots = [], attempt.snapshots
        # Decoding may run past the edge and then be cut back to a stop, so it keeps two.
        limit = 2 if attempt.request.has_output else 1
        for position in sorted({*anchors, last_edge}) if anchors else (last_edge,):
            if len(snapshots) < limit and self._can_spare_slot():
                slot = self.cache.claim(self.cache.slots)
            elif snapshots:
                slot = snapshots.pop(0).slot
            else:
                break
            slot.layout = phase
            captures.append(StateCapture(position, slot.blank_stamp()))
            states = attempt.captured if position in anchors else snapshots
            states.append(CapturedState(position, slot))
        return tuple(captures)

    def cache_computed(self, attempt: Attempt, end: int) -> None:
        """Add the pages and anchors that every rank has accepted, up to `end`, to the cache."""
        size, pages, chain = self._page_size, attempt.pages, attempt.chain
        hit, first = attempt.hit, attempt.computed == attempt.start
        cached = len(hit.pages) if first else attempt.computed // size
        attempt.computed = end
        for at in range(cached, min(end, attempt.cacheable) // size):
            previous = pages[at - 1] if at else None
            kept = self.cache.insert_page(previous, chain.page_key(at), pages[at])
            if kept is not pages[at]:
                pages[at] = kept
                attempt.epoch = -1  # the shared page may lie in the other layout
                self._set_page(attempt, at)
        if first and hit.anchor is not None:
            if hit.prefetch is None:
                self.cache.release_slot(hit.anchor)
            elif not self.cache.insert_anchor(pages[hit.length - 1], hit.anchor):
                self._drop(hit.anchor)
        while attempt.captured and attempt.captured[0].position <= end:
            self._publish(attempt, attempt.captured.pop(0))

    def beside_awaited(self, pool: Pool) -> Demand:
        """Return the demand for one block that leaves the next request's hit in the cache."""
        demand = Counter(it.pool for it in self.awaited.blocks if it.node and not it.users)
        demand[pool] += 1
        return demand

    def drop_snapshot(self, attempt: Attempt) -> None:
        if attempt.snapshots:
            self.cache.release_slot(attempt.snapshots.pop(0).slot)

    def deallocate(self, attempt: Attempt, trusted: bool) -> None:
        """Release all that an attempt holds, and publish its snapshots if it is `trusted`.

        Ranks run plans in order, so a block's next user cannot get there before a step still in
        flight. But only an attempt with no step in flight can be trusted.
        """
        assert not (trusted and attempt.in_flight)
        overrun = self._overruns.get(attempt.request.finish, 0)
        while trusted and attempt.snapshots:
            state = attempt.snapshots.pop()
            self._publish(attempt, state)
            if attempt.computed - state.position >= overrun:
                break
        if attempt.opened:
            self._outbox.plan.upkeep.append(ops.CloseSequence(attempt.sequence))
            if attempt.loading and attempt.hit.anchor is not None:
                self._drop(attempt.hit.anchor)
        elif attempt.hit.prefetch is not None:
            self._outbox.to_store.append(DiscardPrefetch(attempt.hit.prefetch.ticket))
        for block in attempt.blocks():
            (self.cache.release_page if block.pool == "kv" else self.cache.release_slot)(block)
        attempt.released = True

    def invalidate(self, block: Block) -> set[Block]:
        """Drop a refused block on all ranks, and from the cache all that was computed from it.
        Returns the blocks that nobody may go on using."""
        node = block.node
        if node is None:
            self._drop(block)
            return {block}
        if block.pool == "kv":
            self._drop(block)
            return set(self.cache.prune(node))
        self.cache.drop_anchor(node)
        children = list(node.children.values())
        return {block, *(page for child in children for page in self.cache.prune(child))}

    def _can_spare_slot(self) -> bool:
        """Whether a capture, which may serve a later request, fits beside the next one's hit."""
        if not self.awaited.blocks:
            return self.slabs.has_room(self.cache.slots)
        return self.slabs.fits(self.beside_awaited("state"))

    def _pages_for(self, chain: TokenChain) -> int:
        return len(chain.tokens) // self._page_size + 1

    def _set_page(self, attempt: Attempt, at: int) -> None:
        stamps = [self._page_stamp(attempt, at)]
        self._outbox.plan.upkeep.append(ops.SetPages(attempt.sequence, at, stamps))

    def _page_stamp(self, attempt: Attempt, at: int) -> Stamp:
        page = attempt.pages[at]
        if page.layout is None:
            return page.blank_stamp()
        return _stamp(attempt, page, min((at + 1) * self._page_size, attempt.planned))

    def _publish(self, attempt: Attempt, state: CapturedState) -> None:
        page = attempt.pages[state.position // self._page_size - 1]
        if state.position > attempt.cacheable:  # it, or something before it, is not finite
            self.cache.release_slot(state.slot)
        elif anchor := self.cache.publish(page, state.slot):
            stamps = (_stamp(attempt, each, state.position) for each in (state.slot, anchor))
            self._outbox.plan.upkeep.append(ops.PublishAnchor(attempt.request.submit.rid, *stamps))

    def _drop(self, block: Block) -> None:
        self._outbox.plan.upkeep.append(ops.DropBlock(block.pool, block.blank_stamp()))
        self.cache.pools[block.pool].drop_twin(block)


def _stamp(attempt: Attempt, block: Block, position: int) -> Stamp:
    """Stamp a block from the request's own tokens, so that a wrong hit is refused too."""
    return block.stamp(position, attempt.chain.digest(position))
