"""`flipserve store`: looks after a page store, which servers may be using meanwhile."""

from collections import Counter
from collections.abc import Sequence

from launcher.config.parser import Parser
from launcher.logs import format_bytes
from runtime.errors import BootError
from runtime.hicache.format import EntryCondition, examine, kind_of
from runtime.hicache.tiers.interface import StorageBackend, TierError
from runtime.hicache.tiers.opening import redact_location, storage_backend


def main(arguments: Sequence[str]) -> int:
    parser = Parser(
        "flipserve store",
        description="Look after a page store. Servers may go on using it.",
        allow_abbrev=False,
    )
    parser.add_argument(
        "action",
        choices=list(_ACTIONS),
        help="stats counts the entries; verify reads them all, and exits with 1 if any is "
        "damaged or not finite; clear removes them, and nothing else",
    )
    parser.add_argument("location", metavar="DIR|URL", help="as given to --hicache-storage")
    values = parser.parse(arguments)
    if not values.location:
        parser.error("the store's location is empty")
    storage = storage_backend(values.location, cap=0)  # only `put` heeds the cap
    try:
        storage.check()
        return _ACTIONS[values.action](storage)
    except BrokenPipeError:
        raise
    except (TierError, OSError) as error:
        raise BootError(
            f"cannot use {redact_location(values.location)}: {error}; give what "
            "--hicache-storage was given, as the user who runs the server"
        ) from None


def _stats(storage: StorageBackend) -> int:
    names = {"kv": "pages", "state": "anchors", None: "unknown"}
    counts: Counter[str] = Counter()
    sizes: Counter[str] = Counter()
    for _, size, header in storage.listing():
        for row in names[kind_of(header)], "total":
            counts[row] += 1
            sizes[row] += size
    print(f"{'':8}{'entries':>10}{'bytes':>16}")
    for row in *names.values(), "total":
        print(f"{row:8}{counts[row]:>10}{sizes[row]:>16}  {format_bytes(sizes[row])}")
    return 0


def _verify(storage: StorageBackend) -> int:
    counts: Counter[EntryCondition] = Counter()
    for key, _, _ in storage.listing():
        (data,) = storage.get([key])
        if data is None:  # a server has just evicted it
            continue
        condition = examine(data, key)
        counts[condition] += 1
        if condition not in (EntryCondition.SOUND, EntryCondition.UNKNOWN_VERSION):
            print(f"{key.hex()} is {condition.value}")
    sound, unknown = counts[EntryCondition.SOUND], counts[EntryCondition.UNKNOWN_VERSION]
    damaged = counts.total() - sound - unknown
    print(f"{sound} sound, {unknown} of an unknown version, {damaged} damaged")
    if damaged:
        print("A server takes a damaged entry for a miss, and removes it when it reads it.")
    return 1 if damaged else 0


def _clear(storage: StorageBackend) -> int:
    count = storage.clear()
    print(f"removed {count} {'entry' if count == 1 else 'entries'}")
    return 0


_ACTIONS = {"stats": _stats, "verify": _verify, "clear": _clear}
