"""An attempt's pages and slots from claim to release, and the operations that tell the ranks."""

from bisect import bisect_right
from dataclasses import replace
from itertools import count

from msgspec import structs

from runtime.mem_cache.allocator import Block
from runtime.mem_cache.digest import TokenChain
from runtime.mem_cache.radix import CacheHit, PrefixCache
from runtime.mem_cache.shapes import anchor_pool
from runtime.protocol.plan import (
    CloseSequence,
    DropBlock,
    LoadPrefetch,
    OpenSequence,
    Phase,
    Pool,
    PublishAnchor,
    SetPages,
    SkipTokens,
    Stamp,
    StateCapture,
    TokenHistory,
)
from runtime.protocol.store import DiscardPrefetch, ToStore
from runtime.scheduler.plan_builder import MoveCause, NextPlan
from runtime.scheduler.request import ALL_TOKENS, Attempt, CapturedState, Request
from runtime.scheduler.settings import SchedulerSettings

# Steps that may be computed beyond what a client keeps: a stop string, and the abort's way back.
_LONGEST_OVERRUN = 6


class CacheManager:
    def __init__(
        self, settings: SchedulerSettings, next_plan: NextPlan, to_store: list[ToStore]
    ) -> None:
        anchor_bytes = settings.block_bytes(anchor_pool(settings.shapes))
        self.cache = PrefixCache(
            settings.capacities["kv"],
            settings.capacities.get("state", 0),
            anchor_cost=anchor_bytes / max(1, settings.block_bytes("kv")),
            on_anchor_dropped=self._drop,
            anchors=settings.capacities.get("anchor", 0),
        )
        self._page_size = settings.page_size
        self._prefix_cache = settings.prefix_cache
        max_drafts = settings.speculation.max_drafts if settings.speculation else 0
        # In tokens, by finish. Drafts are cut at a stop token, but know nothing of stop strings.
        self._overruns: dict[str | None, int] = {
            "stop": _LONGEST_OVERRUN,
            "abort": _LONGEST_OVERRUN * (1 + max_drafts),
        }
        self._next_plan = next_plan
        self._to_store = to_store
        self._sequences = count()

    def caches(self, request: Request) -> bool:
        return self._prefix_cache and request.may_cache

    def pages_lacking(self, request: Request, hit: CacheHit) -> int:
        """How far the pool is from holding this request's known tokens and the next one."""
        shared = sum(page.users > 0 for page in hit.pages)
        return self._pages_for(request.chain) - shared - self.cache.pages.available

    def has_slot(self, hit: CacheHit) -> bool:
        """Whether there is a slot to run in, other than that of the anchor to resume from."""
        idle_anchor = hit.anchor is not None and hit.anchor.users == 0
        taken = idle_anchor or hit.prefetch is not None
        slots, anchors = self.cache.slots, self.cache.anchors
        if anchors is not slots:
            return slots.available > 0 and anchors.available >= taken
        return not self.cache.hybrid or slots.available > taken

    def begin(self, request: Request, hit: CacheHit, anchors: list[int]) -> Attempt:
        """Claim all the pages of the prefill at once, so that a begun prompt can always finish."""
        cache = self.cache
        cache.hold(hit)
        lacking = self._pages_for(request.chain) - len(hit.pages)
        blank = [cache.claim_page() for _ in range(lacking)]
        slot = cache.claim_slot() if cache.hybrid else None
        if cache.hybrid and hit.prefetch is not None:
            hit = replace(hit, anchor=cache.claim_anchor())
        start = hit.length * self._page_size
        return Attempt(
            next(self._sequences),
            request,
            request.chain,
            len(request.submit.prompt),
            hit,
            cacheable=ALL_TOKENS if self.caches(request) else 0,
            pages=[*hit.pages, *blank],
            slot=slot,
            start=start,
            planned=start,
            computed=start,
            wanted_anchors=anchors,
        )

    def grow(self, attempt: Attempt) -> None:
        page = self.cache.claim_page()
        attach = SetPages(attempt.sequence, len(attempt.pages), [page.blank_stamp()])
        self._next_plan.builder.upkeep.append(attach)
        attempt.pages.append(page)

    def shrink(self, attempt: Attempt) -> None:
        """Release the pages that a shorter chain does not need, before the ranks know of them."""
        assert not attempt.opened
        while len(attempt.pages) > self._pages_for(attempt.chain):
            self.cache.release_page(attempt.pages.pop())

    def bring(self, attempt: Attempt, phase: Phase) -> None:
        """Ready an attempt for a row: move what it reads in the other layout, and open it."""
        plan = self._next_plan.builder
        cause: MoveCause = "flip" if attempt.opened else "hit"
        if not attempt.opened and (prefetch := attempt.hit.prefetch) is not None:
            pages, anchor = attempt.pages[len(attempt.hit.pages) : prefetch.end], attempt.hit.anchor
            blanks = [page.blank_stamp() for page in pages]
            plan.openings.append(
                LoadPrefetch(prefetch.ticket, blanks, anchor.blank_stamp() if anchor else None)
            )
            for block in filter(None, [*pages, anchor]):
                block.layout, block.stored = phase, True
        for at, page in enumerate(attempt.pages):
            if page.layout not in (None, phase):
                plan.move("kv", self._page_stamp(attempt, at), cause)
                page.layout = phase
        state = attempt.slot if attempt.opened else attempt.hit.anchor
        if state is not None and state.layout != phase:
            plan.move(state.pool, _stamp(attempt, state, attempt.planned), cause)
            state.layout = phase
        if attempt.opened:
            return
        submit, slot = attempt.request.submit, attempt.slot
        sampling, history = submit.sampling, None
        if sampling.grammar is not None:  # its masks also hold back the stop tokens
            sampling = structs.replace(sampling, grammar=None, min_tokens=0, stop_tokens=())
        if sampling.needs_history:
            prompt = list(set(submit.prompt)) if sampling.repetition_penalty != 1 else []
            history = TokenHistory(
                prompt, attempt.request.chain.tokens[len(submit.prompt) :].tolist()
            )
        plan.openings += [
            OpenSequence(
                attempt.sequence,
                submit.rid,
                sampling,
                salt=attempt.chain.digest(0),
                slot=slot.blank_stamp() if slot else None,
                anchor=_stamp(attempt, state, attempt.start) if state else None,
                history=history,
            ),
            SetPages(
                attempt.sequence,
                0,
                [self._page_stamp(attempt, at) for at in range(len(attempt.pages))],
            ),
        ]
        if attempt.gaps:
            plan.openings.append(SkipTokens(attempt.sequence, attempt.gaps))
        if slot is not None:
            slot.layout = phase

    def write(self, attempt: Attempt, end: int, phase: Phase) -> tuple[StateCapture, ...]:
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
        most = 2 if attempt.request.answering else 1
        for position in sorted({*anchors, last_edge}):
            if len(snapshots) < most and self.cache.slots.available:
                slot = self.cache.claim_slot()
            elif snapshots:
                slot = snapshots.pop(0).slot
            else:
                break
            slot.layout = phase
            captures.append(StateCapture(position, slot.blank_stamp()))
            (attempt.captured if position in anchors else snapshots).append(
                CapturedState(position, slot)
            )
        return tuple(captures)

    def commit(self, attempt: Attempt, end: int) -> None:
        """Cache what every rank has accepted, up to `end`."""
        size, pages, chain = self._page_size, attempt.pages, attempt.chain
        hit, first = attempt.hit, attempt.computed == attempt.start
        cached = len(hit.pages) if first else attempt.computed // size
        attempt.computed = end
        for at in range(cached, min(end, attempt.cacheable) // size):
            kept = self.cache.insert_page(
                pages[at - 1] if at else None, chain.page_key(at), pages[at]
            )
            if kept is not pages[at]:
                pages[at] = kept
                attempt.epoch = -1  # the shared page may lie in the other layout
                attach = SetPages(attempt.sequence, at, [self._page_stamp(attempt, at)])
                self._next_plan.builder.upkeep.append(attach)
        if first and hit.anchor is not None:
            if hit.prefetch is None:
                self.cache.release_slot(hit.anchor)
            elif not self.cache.insert_anchor(pages[hit.length - 1], hit.anchor):
                self._drop(hit.anchor)
        while attempt.captured and attempt.captured[0].position <= end:
            self._publish(attempt, attempt.captured.pop(0))

    def drop_snapshot(self, attempt: Attempt) -> None:
        if attempt.snapshots:
            self.cache.release_slot(attempt.snapshots.pop(0).slot)

    def end(self, attempt: Attempt, trusted: bool) -> None:
        """Release everything. Ranks run plans in order, so the next tenant cannot get there before
        a step still in flight; but only an attempt with none can be trusted with snapshots."""
        assert not (trusted and attempt.in_flight)
        overrun = self._overruns.get(attempt.request.finish, 0)
        while trusted and attempt.snapshots:
            state = attempt.snapshots.pop()
            self._publish(attempt, state)
            if attempt.computed - state.position >= overrun:
                break
        if attempt.opened:
            self._next_plan.builder.upkeep.append(CloseSequence(attempt.sequence))
            if attempt.loading and attempt.hit.anchor is not None:
                self._drop(attempt.hit.anchor)
        elif attempt.hit.prefetch is not None:
            self._to_store.append(DiscardPrefetch(attempt.hit.prefetch.ticket))
        for pool, block in attempt.blocks():
            (self.cache.release_page if pool == "kv" else self.cache.release_slot)(block)
        attempt.over = True

    def condemn(self, pool: Pool, block: Block) -> set[Block]:
        """Drop refused bytes everywhere, and from the cache all that was computed from them.
        Returns the blocks that nobody may go on using."""
        node = block.node
        if node is None:
            self._drop(block)
            return {block}
        if pool == "kv":
            self._drop(block)
            return set(self.cache.prune(node))
        self.cache.drop_anchor(node)
        children = list(node.children.values())
        return {block, *(page for child in children for page in self.cache.prune(child))}

    def _pages_for(self, chain: TokenChain) -> int:
        return len(chain.tokens) // self._page_size + 1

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
            self._next_plan.builder.upkeep.append(
                PublishAnchor(attempt.request.submit.rid, *stamps)
            )

    def _drop(self, block: Block) -> None:
        self._next_plan.builder.upkeep.append(DropBlock(block.pool, block.blank_stamp()))


def _stamp(attempt: Attempt, block: Block, position: int) -> Stamp:
    """From the request's own tokens, so that a wrong hit is refused like wrong bytes."""
    return block.stamp(position, attempt.chain.digest(position))
