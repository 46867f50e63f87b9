"""A page store of hashes, whose keeper answers when it is asked to and loses what it likes."""

from dataclasses import dataclass, field

from devtools.simulator.audit import require
from runtime.hicache.work import EntryLabel, kind
from runtime.layout import Cell
from runtime.protocol.plan import Pool
from runtime.protocol.store import (
    Discard,
    Fetch,
    Fetched,
    FromKeeper,
    Prefix,
    Save,
    Saved,
    ToKeeper,
)
from runtime.scheduler.settings import Settings


@dataclass
class Entry:
    labels: list[EntryLabel | None] = field(default_factory=list)  # one from each rank
    cells: dict[Cell, int] = field(default_factory=dict)


class Store:
    def __init__(self, settings: Settings) -> None:
        self.entries: dict[tuple[Pool, str, bytes], Entry] = {}
        self.orders: list[Fetch | Save] = []  # not answered yet
        self.cancelled: set[int] = set()  # tickets of fetches
        self.parcels: dict[int, dict[Pool, list[Entry]]] = {}  # by ticket
        self._slices: dict[tuple[int, Pool, int], Entry] = {}  # by ticket, pool and place
        self._page_bytes = settings.page_size * 4
        self._hybrid = "state" in settings.shapes

    def receive(self, order: ToKeeper) -> None:
        if not isinstance(order, Discard):
            self.orders.append(order)
        elif any(isinstance(each, Fetch) and each.ticket == order.ticket for each in self.orders):
            self.cancelled.add(order.ticket)
        else:
            require(self.parcels.pop(order.ticket, None), f"no parcel to {order}")

    def add_slice(
        self, ticket: int, pool: Pool, at: int, label: EntryLabel | None, cells: dict[Cell, int]
    ) -> None:
        entry = self._slices.setdefault((ticket, kind(pool), at), Entry())
        entry.labels.append(label)
        entry.cells |= cells

    def labels(self, ticket: int, pool: Pool) -> list[EntryLabel]:
        entries = self.parcels[ticket][kind(pool)]
        return [label for entry in entries for label in entry.labels[:1] if label]

    def answerable(self) -> list[Fetch | Save]:
        """A write is not before the ranks have run its exports."""
        return [
            order
            for order in self.orders
            if isinstance(order, Fetch)
            or all((order.ticket, pool, at) in self._slices for pool, at, _ in _parts(order))
        ]

    def answer(self, order: Fetch | Save, give_up: bool = False) -> FromKeeper:
        self.orders.remove(order)
        if isinstance(order, Save):
            return self._save(order, give_up)
        give_up |= order.ticket in self.cancelled
        return Fetched(order.ticket) if give_up else self._fetch(order)

    def _save(self, save: Save, give_up: bool) -> Saved:
        for pool, at, length in _parts(save):
            entry = self._slices.pop((save.ticket, pool, at))
            if not give_up and all(entry.labels):
                self.entries[self._key(pool, save.prefix, length)] = entry
        whole = self._pages_from(save.prefix, 0)
        return Saved(save.ticket, whole if whole < self._length(save.prefix) else None)

    def _fetch(self, fetch: Fetch) -> Fetched:
        prefix, end = fetch.prefix, self._pages_from(fetch.prefix, fetch.held)
        while self._hybrid and end and self._key("state", prefix, end) not in self.entries:
            end -= 1
        if end <= fetch.hit:
            return Fetched(fetch.ticket)
        lengths: dict[Pool, range] = {
            "kv": range(fetch.held + 1, end + 1),
            "state": range(end, end + self._hybrid),
        }
        self.parcels[fetch.ticket] = {
            pool: [self.entries[self._key(pool, prefix, length)] for length in each]
            for pool, each in lengths.items()
        }
        return Fetched(fetch.ticket, end, (end - fetch.hit) // 2)

    def _pages_from(self, prefix: Prefix, first: int) -> int:
        """Where the run of stored pages ends."""
        while first < self._length(prefix) and self._key("kv", prefix, first + 1) in self.entries:
            first += 1
        return first

    def _length(self, prefix: Prefix) -> int:
        return len(prefix.tokens) // self._page_bytes

    def _key(self, pool: Pool, prefix: Prefix, length: int) -> tuple[Pool, str, bytes]:
        return pool, prefix.salt, prefix.tokens[: length * self._page_bytes]


def _parts(save: Save) -> list[tuple[Pool, int, int]]:
    """(pool, place among the export's stamps, length of the prefix up to its end)."""
    lengths: dict[Pool, list[int]] = {"kv": [n + 1 for n in save.pages], "state": save.anchors}
    return [(pool, at, n) for pool, each in lengths.items() for at, n in enumerate(each)]
