"""A page store of hashes, whose keeper answers when it is asked to and loses what it likes."""

from dataclasses import dataclass, field

from devtools.simulator.audit import require
from runtime.hicache.work import EntryLabel, kind
from runtime.layout import Cell
from runtime.protocol.plan import Pool
from runtime.protocol.store import (
    DiscardPrefetch,
    FetchReply,
    FetchRequest,
    FromStore,
    SaveReply,
    SaveRequest,
    TokenPrefix,
    ToStore,
)
from runtime.scheduler.settings import SchedulerSettings


@dataclass
class SimEntry:
    labels: list[EntryLabel | None] = field(default_factory=list)  # one from each rank
    cells: dict[Cell, int] = field(default_factory=dict)


class SimStore:
    def __init__(self, settings: SchedulerSettings) -> None:
        self.entries: dict[tuple[Pool, str, bytes], SimEntry] = {}
        self.orders: list[FetchRequest | SaveRequest] = []  # not answered yet
        self.cancelled: set[int] = set()  # tickets of fetches
        self.prefetches: dict[int, dict[Pool, list[SimEntry]]] = {}  # by ticket
        self._slices: dict[tuple[int, Pool, int], SimEntry] = {}  # by ticket, pool and place
        self._page_bytes = settings.page_size * 4
        self._hybrid = "state" in settings.shapes

    def receive(self, order: ToStore) -> None:
        if not isinstance(order, DiscardPrefetch):
            self.orders.append(order)
        elif any(
            isinstance(each, FetchRequest) and each.ticket == order.ticket for each in self.orders
        ):
            self.cancelled.add(order.ticket)
        else:
            require(self.prefetches.pop(order.ticket, None), f"no parcel to {order}")

    def add_slice(
        self, ticket: int, pool: Pool, at: int, label: EntryLabel | None, cells: dict[Cell, int]
    ) -> None:
        entry = self._slices.setdefault((ticket, kind(pool), at), SimEntry())
        entry.labels.append(label)
        entry.cells |= cells

    def labels(self, ticket: int, pool: Pool) -> list[EntryLabel]:
        entries = self.prefetches[ticket][kind(pool)]
        return [label for entry in entries for label in entry.labels[:1] if label]

    def answerable(self) -> list[FetchRequest | SaveRequest]:
        """A write is not before the ranks have run its exports."""
        return [
            order
            for order in self.orders
            if isinstance(order, FetchRequest)
            or all((order.ticket, pool, at) in self._slices for pool, at, _ in _parts(order))
        ]

    def answer(self, order: FetchRequest | SaveRequest, give_up: bool = False) -> FromStore:
        self.orders.remove(order)
        if isinstance(order, SaveRequest):
            return self._save(order, give_up)
        give_up |= order.ticket in self.cancelled
        return FetchReply(order.ticket) if give_up else self._fetch(order)

    def _save(self, save: SaveRequest, give_up: bool) -> SaveReply:
        for pool, at, length in _parts(save):
            entry = self._slices.pop((save.ticket, pool, at))
            if not give_up and all(entry.labels):
                self.entries[self._key(pool, save.prefix, length)] = entry
        whole = self._pages_from(save.prefix, 0)
        return SaveReply(save.ticket, whole if whole < self._length(save.prefix) else None)

    def _fetch(self, fetch: FetchRequest) -> FetchReply:
        prefix, end = fetch.prefix, self._pages_from(fetch.prefix, fetch.held)
        while self._hybrid and end and self._key("state", prefix, end) not in self.entries:
            end -= 1
        if end <= fetch.hit:
            return FetchReply(fetch.ticket)
        lengths: dict[Pool, range] = {
            "kv": range(fetch.held + 1, end + 1),
            "state": range(end, end + self._hybrid),
        }
        self.prefetches[fetch.ticket] = {
            pool: [self.entries[self._key(pool, prefix, length)] for length in each]
            for pool, each in lengths.items()
        }
        return FetchReply(fetch.ticket, end, (end - fetch.hit) // 2)

    def _pages_from(self, prefix: TokenPrefix, first: int) -> int:
        """Where the run of stored pages ends."""
        while first < self._length(prefix) and self._key("kv", prefix, first + 1) in self.entries:
            first += 1
        return first

    def _length(self, prefix: TokenPrefix) -> int:
        return len(prefix.tokens) // self._page_bytes

    def _key(self, pool: Pool, prefix: TokenPrefix, length: int) -> tuple[Pool, str, bytes]:
        return pool, prefix.salt, prefix.tokens[: length * self._page_bytes]


def _parts(save: SaveRequest) -> list[tuple[Pool, int, int]]:
    """(pool, place among the export's stamps, length of the prefix up to its end)."""
    lengths: dict[Pool, list[int]] = {"kv": [n + 1 for n in save.pages], "state": save.anchors}
    return [(pool, at, n) for pool, each in lengths.items() for at, n in enumerate(each)]
