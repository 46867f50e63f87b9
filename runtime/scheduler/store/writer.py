"""Writes to the page store: what an attempt has cached, when its prefill is done and at its end.

Nothing is held for a write. An export joins the plan at once if the window has room, and so comes
before any eviction; otherwise it waits, and takes what is then still cached.
"""

from collections import deque
from dataclasses import dataclass
from itertools import count

from runtime.mem_cache.digest import TokenChain
from runtime.mem_cache.radix import RadixNode
from runtime.mem_cache.shapes import anchor_pool
from runtime.protocol.plan import ExportBlocks, Pool, Stamp
from runtime.protocol.store import SaveReply, SaveRequest, TokenPrefix
from runtime.scheduler.plan_builder import NextPlan
from runtime.scheduler.request import Attempt
from runtime.scheduler.settings import SchedulerSettings, StoreSettings

_MAX_WAITING = 256  # prefixes; one more drops the oldest


@dataclass(slots=True)
class _Offer:
    """A prefix to write. It keeps only the tokens of its request, which it may long outlive."""

    salt: str
    chain: TokenChain
    nodes: list[RadixNode]
    done: int = 0  # of the nodes
    repeated: bool = False


class NoWriter:
    """This base has no store to write to."""

    @property
    def busy(self) -> bool:
        return False

    def offer(self, attempt: Attempt) -> None:
        """Write what it has cached so far."""

    def answered(self, answer: SaveReply) -> None:
        """The keeper is done with a write."""


def make_exports(settings: SchedulerSettings, next_plan: NextPlan) -> NoWriter:
    return StoreWriter(settings, settings.store, next_plan) if settings.store else NoWriter()


class StoreWriter(NoWriter):
    def __init__(
        self, settings: SchedulerSettings, store: StoreSettings, next_plan: NextPlan
    ) -> None:
        self._page_size = settings.page_size
        self._anchor_pool = anchor_pool(settings.shapes)
        pools: tuple[Pool, ...] = "kv", self._anchor_pool
        self._bytes = {pool: settings.block_bytes(pool) for pool in pools}
        self._room = store.write_window  # may be overdrawn by one page and its anchor
        self._next_plan = next_plan
        self._tickets = count()
        self._waiting: deque[_Offer] = deque(maxlen=_MAX_WAITING)
        self._sent: dict[int, tuple[_Offer, int]] = {}  # by ticket, with its bytes

    @property
    def busy(self) -> bool:
        return bool(self._sent)

    def offer(self, attempt: Attempt) -> None:
        pages = attempt.pages[: min(attempt.computed, attempt.cacheable) // self._page_size]
        nodes = [page.node for page in pages if page.node is not None]
        while attempt.slot is not None and nodes and nodes[-1].anchor is None:
            nodes.pop()  # they could serve no hit
        request = attempt.request
        # What led to an error must not outlive a restart.
        if request.finish != "error" and len(nodes) > attempt.offered:
            attempt.offered = len(nodes)
            self._waiting.append(_Offer(request.submit.cache_salt, request.chain, nodes))
            self._send()

    def answered(self, answer: SaveReply) -> None:
        offer, size = self._sent.pop(answer.ticket)
        self._room += size
        if answer.lacking is not None and not offer.repeated:
            offer.repeated = True
            for node in offer.nodes[answer.lacking :]:
                for _, block in node.blocks():
                    block.stored = False
            self._waiting.append(_Offer(offer.salt, offer.chain, offer.nodes, repeated=True))
        self._send()

    def _send(self) -> None:
        while self._waiting and self._room > 0:
            offer = self._waiting[0]
            while offer.nodes and offer.nodes[-1].evicted:
                offer.nodes.pop()
            if offer.done < len(offer.nodes):
                self._send_part(offer)
            if offer.done >= len(offer.nodes):
                self._waiting.popleft()

    def _send_part(self, offer: _Offer) -> None:
        stamps: dict[Pool, list[Stamp]] = {pool: [] for pool in self._bytes}
        size = 0
        while offer.done < len(offer.nodes) and size < self._room:
            node = offer.nodes[offer.done]
            offer.done, position = offer.done + 1, node.depth * self._page_size
            for pool, block in node.blocks():
                if not block.stored:
                    block.stored = True
                    stamps[pool].append(block.stamp(position, offer.chain.digest(position)))
                    size += self._bytes[pool]
        ticket, plan = next(self._tickets), self._next_plan.builder
        size = max(size, self._bytes["kv"])  # so that the window bounds mere reminders too
        self._room -= size
        self._sent[ticket] = offer, size
        plan.upkeep += [ExportBlocks(ticket, pool, each) for pool, each in stamps.items() if each]
        plan.saves.append(
            SaveRequest(
                ticket,
                TokenPrefix(
                    offer.salt, offer.chain.tokens[: offer.done * self._page_size].tobytes()
                ),
                pages=[stamp.position // self._page_size - 1 for stamp in stamps["kv"]],
                anchors=[stamp.position // self._page_size for stamp in stamps[self._anchor_pool]],
            )
        )
