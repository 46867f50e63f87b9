"""What the number of entries costs a page store. The entries are tiny, so only their number tells.

The two stores take turns, so a ratio compares figures taken moments apart.
"""

import random
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from statistics import median

from devtools.rigs import redis_server
from devtools.rigs.toy_store import PAGE, ToyPrefix
from launcher.worker.cores import processor_name
from runtime.hicache.format import EntryBuilder
from runtime.hicache.tiers.opening import open_storage
from runtime.hicache.tiers.tier import Tier
from runtime.hicache.work import EntryLabel

SIZES = 10_000, 100_000
PAGES = 125  # of each prefix
OPENINGS, ROUNDS = 3, 200
CAP = 1 << 40


def report() -> None:
    print(f"A page store's size, on {processor_name()}; medians, for prefixes of {PAGES} pages")
    print("| store | entries | open | look up | read | mark as used |\n|---|---|---|---|---|---|")
    _measure("directory", tempfile.TemporaryDirectory)
    if redis_server.PROGRAM:
        _measure("Redis", _redis)
    else:
        print(redis_server.MISSING)


@contextmanager
def _redis() -> Iterator[str]:
    with redis_server.redis_server() as server:
        yield server.url


def _measure(name: str, place: Callable) -> None:
    with ExitStack() as stack:
        locations = {size: stack.enter_context(place()) for size in SIZES}
        tiers = {size: _filled(location, size) for size, location in locations.items()}
        times: dict[int, list[list[float]]] = {size: [[], [], [], []] for size in SIZES}
        for size in SIZES * OPENINGS:
            times[size][0].append(_seconds(partial(open_storage, locations[size], CAP)))
        choice = random.Random(0)
        for size in SIZES * ROUNDS:
            tier, chain = tiers[size], _prefix(choice.randrange(size // PAGES)).chain
            times[size][1].append(_seconds(partial(tier.has, chain.pages)))
            times[size][2].append(_seconds(partial(tier.get, chain.pages, PAGE)))
            times[size][3].append(_seconds(partial(tier.touch, chain)))
        for size, tier in tiers.items():
            counters = tier.counters()
            assert (counters.entries, counters.reads) == (size, ROUNDS * PAGES), counters
            figures = " | ".join(f"{1e3 * median(each):.2f} ms" for each in times[size])
            print(f"| {name} | {size:,} | {figures} |", flush=True)


def _prefix(number: int) -> ToyPrefix:
    return ToyPrefix.of([number] * PAGES)


def _filled(location: str, size: int) -> Tier:
    tier = open_storage(location, CAP)
    for number in range(size // PAGES):
        chain, entries = _prefix(number).chain, []
        for length, key in enumerate(chain.pages, start=1):
            unsealed = EntryBuilder(PAGE)
            unsealed.cells[:] = 0
            entries.append(unsealed.seal(key, EntryLabel(length, 0)))
        tier.put(chain, entries)
    return tier


def _seconds(call: Callable[[], object]) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


if __name__ == "__main__":
    report()
