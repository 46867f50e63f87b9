"""What holds for every tier."""

import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import pairwise

import pytest
from xxhash import xxh3_128_digest

from devtools.rigs.toy_store import ANCHOR, PAGE, ToyPrefix, toy_shape
from runtime.hicache.format import anchor_key
from runtime.hicache.tiers.opening import open_host

ROOMY = 1 << 30


def write(tier, prefix):
    return tier.put(prefix.chain, prefix.entries())


def stranded(tier, prefixes):
    """Entries that are held without the page that they follow."""
    needs = {}
    for prefix in prefixes:
        needs |= {later: page for page, later in pairwise(prefix.chain.pages)}
        needs |= {anchor_key(page): page for page in prefix.chain.pages}
    keys = list({*needs, *needs.values()})
    held = dict(zip(keys, tier.has(keys), strict=True))
    return [key for key, page in needs.items() if held[key] and not held[page]]


def test_what_is_written_is_read_and_only_under_its_salt(open_tier):
    prefix = ToyPrefix.of([1, 2], [2])
    *pages, anchor = prefix.entries()
    assert write(open_tier(ROOMY), prefix) == 2
    tier = open_tier(ROOMY)
    found = tier.get(prefix.chain.pages, PAGE) + tier.get([anchor.key], ANCHOR)
    for read, written in zip(found, [*pages, anchor], strict=True):
        assert (read.label, read.cells.tobytes()) == (written.label, written.cells.tobytes())
    other = ToyPrefix.of([1, 2], [2], salt="tenant")
    assert tier.has(prefix.keys + other.keys) == [True] * 3 + [False] * 3
    assert tier.get(other.chain.pages, PAGE) == [None, None]
    counters, size = tier.counters(), 2 * PAGE.size + ANCHOR.size
    assert (counters.entries, counters.bytes, counters.reads) == (3, size, 3)
    assert (counters.errors, counters.damaged_entries) == (0, 0)


def test_a_cleared_tier_is_empty_and_usable(open_tier):
    tier, prefix = open_tier(ROOMY), ToyPrefix.of([1, 2], [2])
    write(tier, prefix)
    assert tier.clear()
    assert (any(tier.has(prefix.keys)), tier.counters().bytes) == (False, 0)
    assert tier.put(prefix.chain, prefix.entries()[:1]) == 1
    assert tier.counters().bytes == PAGE.size


def test_large_entries_survive(open_tier):
    large = toy_shape("state", 4_500_000)
    tier, prefix = open_tier(ROOMY), ToyPrefix.of([1, 2, 3], [1, 2, 3], shapes=(PAGE, large))
    assert write(tier, prefix) == 3
    assert all(tier.get(prefix.keys[1::2], large))
    assert tier.counters().bytes == 3 * (PAGE.size + large.size)


def test_the_oldest_chain_goes_first_and_from_its_end(open_tier):
    tier = open_tier(6 * PAGE.size + ANCHOR.size)
    first, second = ToyPrefix.of([1, 1, 1]), ToyPrefix.of([2, 2, 2], [2])
    write(tier, first), write(tier, second)
    assert tier.touch(first.chain) == 3
    write(tier, ToyPrefix.of([3]))
    assert tier.has(second.keys) == [True, True, True, False]
    write(tier, ToyPrefix.of([4]))
    assert tier.has(second.keys) == [True, True, False, False]
    assert tier.touch(second.chain) == 2
    assert all(tier.has(first.keys))
    assert tier.evicted == 2


def test_of_a_chain_beyond_the_cap_the_beginning_is_kept(open_tier):
    tier, prefix = open_tier(5 * PAGE.size), ToyPrefix.of(range(9), [9])
    entries = prefix.entries()
    assert [tier.put(prefix.chain, entries[at : at + 2]) for at in (0, 2, 4, 6, 8)] == [
        2,
        4,
        5,
        5,
        5,
    ]
    assert tier.has(prefix.keys) == [True] * 5 + [False] * 5


def test_an_entry_beyond_the_cap_evicts_nothing(open_tier):
    tier = open_tier(ANCHOR.size - 1)
    old, new = ToyPrefix.of([1]), ToyPrefix.of([2], [1])
    write(tier, old), write(tier, new)
    assert tier.has(old.keys + new.keys) == [True, True, False]


def test_nothing_is_added_beyond_a_missing_page(open_tier):
    tier, prefix = open_tier(ROOMY), ToyPrefix.of([1, 2, 3], [3])
    first, _, *rest = prefix.entries()
    assert tier.put(prefix.chain, [first, *rest]) == 1
    assert tier.has(prefix.keys) == [True, False, False, False]


@pytest.mark.parametrize("seed", range(2))
def test_two_writers_keep_the_cap_strand_nothing_and_evict_as_host_memory_does(open_tier, seed):
    choice, cap = random.Random(seed), 14 * PAGE.size
    tiers, model = [open_tier(cap), open_tier(cap)], open_host(cap)
    prefixes, sizes, pending = [], {}, [[], []]
    for _ in range(120):
        writer = choice.randrange(2)
        if not pending[writer]:
            tokens = choice.choices([0, 1], k=choice.randint(1, 10))
            anchors = [choice.randint(1, len(tokens)) for _ in range(choice.randrange(3))]
            prefixes.append(prefix := ToyPrefix.of(tokens, anchors))
            entries = prefix.entries()
            sizes |= {entry.key: len(entry.data) for entry in entries}
            batches = [entries[at : at + 3] for at in range(0, len(entries), 3)]
            pending[writer] = [(prefix.chain, batch) for batch in batches]
            pending[writer].append((choice.choice(prefixes).chain, []))
        tier, batch = tiers[writer], pending[writer].pop(0)
        assert tier.put(*batch) == model.put(*batch)
        held = tier.has(list(sizes))
        assert held == model.has(list(sizes))
        used = sum(size for size, there in zip(sizes.values(), held, strict=True) if there)
        assert used == tier.counters().bytes <= cap
        assert not stranded(model, prefixes)
    assert model.evicted > 40


def test_threads_share_a_tier(open_tier):
    tier = open_tier(20 * PAGE.size)
    prefixes = [ToyPrefix.of([n % 3, n % 5, n], [3]) for n in range(48)]

    def use(prefix):
        assert write(tier, prefix) == 3
        tier.get(prefix.chain.pages, PAGE)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(use, prefixes))
    counters = tier.counters()
    assert (counters.errors, counters.damaged_entries) == (0, 0)
    held = sum(tier.has(list({key for prefix in prefixes for key in prefix.keys})))
    assert held == counters.writes - tier.evicted
    assert not stranded(tier, prefixes)


def later_version(data):
    data[24] += 1
    data[8:24] = xxh3_128_digest(data[24:])
    return data


SPOILERS = {
    "truncated": lambda data: data[:-1],
    "altered": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "foreign": lambda data: ToyPrefix.of([99]).entries()[0].data,
    "later version": later_version,
}


def spoilt(entry, how):
    return replace(entry, data=memoryview(SPOILERS[how](bytearray(entry.data))))


@pytest.mark.parametrize("how", SPOILERS)
def test_a_bad_entry_is_a_miss_and_one_write_mends_its_chain(open_tier, how, caplog):
    tier, prefix = open_tier(ROOMY), ToyPrefix.of([1, 2, 3, 4])
    first, *rest = prefix.entries()
    tier.put(prefix.chain, [first, *(spoilt(entry, how) for entry in rest)])
    assert [entry is None for entry in tier.get(prefix.keys[:2], PAGE)] == [False, True]
    assert tier.get(prefix.keys[2:3], PAGE) == [None]
    assert tier.touch(prefix.chain) == 1
    assert write(tier, prefix) == 4
    assert all(tier.get(prefix.keys, PAGE))
    assert (tier.counters().damaged_entries, tier.counters().bytes) == (3, 4 * PAGE.size)
    assert len(caplog.records) == 1


def test_an_unknown_version_counts_and_is_evicted_in_its_turn(open_tier):
    strange = ToyPrefix.of([1])
    open_tier(2 * PAGE.size).put(strange.chain, [spoilt(strange.entries()[0], "later version")])
    tier = open_tier(2 * PAGE.size)
    write(tier, ToyPrefix.of([2]))
    assert tier.has(strange.keys) == [True]
    write(tier, ToyPrefix.of([3]))
    assert tier.has(strange.keys) == [False]
