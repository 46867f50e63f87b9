from dataclasses import dataclass, field

from devtools.simulator.audit import require
from runtime.hicache.work import EntryLabel, kind
from runtime.layout import Cell
from runtime.protocol import store as wire
from runtime.protocol.plan import Pool
from runtime.scheduler.settings import SchedulerSettings


@dataclass
class SimEntry:
    """One page or anchor in the simulated page store."""

    labels: list[EntryLabel | None] = field(default_factory=list)  # one from each rank
    cells: dict[Cell, int] = field(default_factory=dict)


class SimStore:
    """A simulated page store of hashes, which answers when asked to and may lose entries."""

    def __init__(self, settings: SchedulerSettings) -> None:
        self.entries: dict[tuple[Pool, str, bytes], SimEntry] = {}
        self.orders: list[wire.FetchRequest | wire.SaveRequest] = []  # not answered yet
        self.cancelled: set[int] = set()  # tickets of fetches
        self.prefetches: dict[int, dict[Pool, list[SimEntry]]] = {}  # by ticket
        self._slices: dict[tuple[int, Pool, int], SimEntry] = {}  # by ticket, pool and place
        self._page_bytes = settings.page_size * 4
        self._hybrid = "state" in settings.shapes

    def receive(self, order: wire.ToStore) -> None:
        if not isinstance(order, wire.DiscardPrefetch):
            self.orders.append(order)
        elif order.ticket in (
            each.ticket for each in self.orders if isinstance(each, wire.FetchRequest)
        ):
            self.cancelled.add(order.ticket)
        else:
            require(self.prefetches.pop(order.ticket, None), f"no prefetch to {order}")

    def add_slice(
        self, ticket: int, pool: Pool, at: int, label: EntryLabel | None, cells: dict[Cell, int]
    ) -> None:
        entry = self._slices.setdefault((ticket, kind(pool), at), SimEntry())
        entry.labels.append(label)
        entry.cells |= cells

    def labels(self, ticket: int, pool: Pool) -> list[EntryLabel]:
        entries = self.prefetches[ticket][kind(pool)]
        return [label for entry in entries for label in entry.labels[:1] if label]

    def answerable(self) -> list[wire.FetchRequest | wire.SaveRequest]:
        """Return the requests that can be answered: a save waits for the ranks' exports."""
        return [
            order
            for order in self.orders
            if isinstance(order, wire.FetchRequest)
            or all((order.ticket, pool, at) in self._slices for pool, at, _ in _parts(order))
        ]

    def answer(
        self, order: wire.FetchRequest | wire.SaveRequest, give_up: bool = False
    ) -> wire.FromStore:
        self.orders.remove(order)
        if isinstance(order, wire.SaveRequest):
            return self._save(order, give_up)
        give_up |= order.ticket in self.cancelled
        return wire.FetchReply(order.ticket) if give_up else self._fetch(order)

    def _save(self, save: wire.SaveRequest, give_up: bool) -> wire.SaveReply:
        for pool, at, length in _parts(save):
            entry = self._slices.pop((save.ticket, pool, at))
            if not give_up and all(entry.labels):
                self.entries[self._key(pool, save.prefix, length)] = entry
        whole = self._pages_from(save.prefix, 0)
        return wire.SaveReply(save.ticket, whole if whole < self._length(save.prefix) else None)

    def _fetch(self, fetch: wire.FetchRequest) -> wire.FetchReply:
        prefix, end = fetch.prefix, self._pages_from(fetch.prefix, fetch.held)
        while self._hybrid and end and self._key("state", prefix, end) not in self.entries:
            end -= 1
        if end <= fetch.hit:
            return wire.FetchReply(fetch.ticket)
        lengths: dict[Pool, range] = {
            "kv": range(fetch.held + 1, end + 1),
            "state": range(end, end + self._hybrid),
        }
        self.prefetches[fetch.ticket] = {
            pool: [self.entries[self._key(pool, prefix, length)] for length in each]
            for pool, each in lengths.items()
        }
        return wire.FetchReply(fetch.ticket, end, (end - fetch.hit) // 2)

    def _pages_from(self, prefix: wire.TokenPrefix, first: int) -> int:
        """Where the run of stored pages ends."""
        while first < self._length(prefix) and self._key("kv", prefix, first + 1) in self.entries:
            first += 1
        return first

    def _length(self, prefix: wire.TokenPrefix) -> int:
        return len(prefix.tokens) // self._page_bytes

    def _key(self, pool: Pool, prefix: wire.TokenPrefix, length: int) -> tuple[Pool, str, bytes]:
        return pool, prefix.salt, prefix.tokens[: length * self._page_bytes]


def _parts(save: wire.SaveRequest) -> list[tuple[Pool, int, int]]:
    """(pool, place among the export's stamps, length of the prefix up to its end)."""
    lengths: dict[Pool, list[int]] = {"kv": [n + 1 for n in save.pages], "state": save.anchors}
    return [(pool, at, n) for pool, each in lengths.items() for at, n in enumerate(each)]
