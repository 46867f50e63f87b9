from msgspec import Struct

from runtime.protocol.plan import Phase, Pool, RefusalReason, Stamp


class LedgerEntry(Struct, gc=False):
    """What one rank wrote in one page or slot, derived from the tokens that it ran."""

    generation: int  # the only field that comes from a plan
    layout: Phase | None = None
    position: int = 0
    digest: int = 0
    anchor: bool = False
    sparse: bool = False  # computed across a gap in the prompt, and so for its own sequence only


class Ledger:
    """One rank's own record of what each page and slot holds, against which it checks stamps."""

    def __init__(self, capacities: dict[Pool, int]) -> None:
        self.entries: dict[Pool, list[LedgerEntry | None]] = {
            pool: [None] * capacity for pool, capacity in capacities.items()
        }

    def compare(self, pool: Pool, stamp: Stamp) -> RefusalReason | None:
        """Return why the bytes are not what the stamp says, or None if they are."""
        entry = self.entries[pool][stamp.index]
        if entry is None:
            return "missing"
        if entry.generation != stamp.generation:
            return "generation"
        if entry.layout != stamp.layout:
            return "layout"
        if entry.position != stamp.position:
            return "position"
        return "tokens" if entry.digest != stamp.digest else None

    def compare_shared(self, pool: Pool, stamp: Stamp) -> RefusalReason | None:
        """Like `compare`, but also refuse sparse bytes, which may serve only their writer."""
        reason = self.compare(pool, stamp)
        return "sparse" if reason is None and self.entry(pool, stamp.index).sparse else reason

    def claim(self, pool: Pool, stamp: Stamp) -> RefusalReason | None:
        """Blank an entry for a new tenant, or say why it may not be overwritten."""
        entry = self.entries[pool][stamp.index]
        if entry is not None and entry.anchor:
            return "immutable"
        if entry is not None and entry.generation > stamp.generation:
            return "generation"
        self.entries[pool][stamp.index] = LedgerEntry(stamp.generation)
        return None

    def entry(self, pool: Pool, index: int) -> LedgerEntry:
        """Return an entry that has just been compared or claimed."""
        entry = self.entries[pool][index]
        assert entry is not None
        return entry
