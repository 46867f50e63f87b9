"""What outlives a process: restarts, several writers, SIGKILL and a lost index."""

import multiprocessing
import os
import random
import shutil
import signal
import stat
from itertools import count

import pytest

from devtools.rigs.toy_store import ANCHOR, PAGE, ToyPrefix, toy_shape
from runtime.hicache.format import EntryCondition, anchor_key, examine
from runtime.hicache.tiers.directory import DirectoryBackend
from runtime.hicache.tiers.index import DirectoryIndex
from runtime.hicache.tiers.opening import open_storage, storage_backend

FORK = multiprocessing.get_context("fork")
CAP = 12 * PAGE.size


def write(tier, prefix):
    return tier.put(prefix.chain, prefix.entries())


def family(number, shapes=(PAGE, ANCHOR)):
    return ToyPrefix.of([number % 2, number % 3, number % 50], [3], shapes=shapes)


def check_sound(location, cap):
    """Every entry is whole, the cap holds, and no entry of `family` is without its pages."""
    backend = storage_backend(str(location), cap)
    sizes = {key: size for key, size, _ in backend.listing()}
    assert sum(sizes.values()) <= cap
    for key, data in zip(sizes, backend.get(list(sizes)) if sizes else [], strict=True):
        assert examine(data, key) is EntryCondition.SOUND
    for number in range(150):
        held = [key in sizes for key in family(number).keys]
        assert held == sorted(held, reverse=True)
    return sum(sizes.values())


def bytes_on_disk(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return sum(file.stat().st_size for file in files if not file.name.startswith("index."))


def test_the_cap_and_the_order_of_use_hold_across_restarts(location):
    favourite = ToyPrefix.of([7, 7])
    write(open_storage(location, CAP), favourite)
    for number in range(8):
        write(open_storage(location, CAP), family(number))
        assert open_storage(location, CAP).touch(favourite.chain) == 2
        used = check_sound(location, CAP)
    assert used > CAP - ANCHOR.size
    lowered = open_storage(location, 3 * PAGE.size)
    assert check_sound(location, 3 * PAGE.size) == lowered.counters().bytes
    assert all(lowered.has(favourite.keys))


def test_two_processes_keep_one_cap(location):
    barrier = FORK.Barrier(2)

    def serve(first):
        tier = open_storage(location, CAP)
        barrier.wait(60)
        for number in range(first, first + 60):
            assert write(tier, family(number)) == 3
            tier.get(family(number + 1).chain.pages, PAGE)
        assert (tier.counters().errors, tier.counters().damaged_entries) == (0, 0)

    writers = [FORK.Process(target=serve, args=(first,)) for first in (0, 25)]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0, 0]
    assert check_sound(location, CAP) == open_storage(location, CAP).counters().bytes > 0


def test_twenty_killed_writers_leave_a_sound_store(location, tmp_path):
    shapes = toy_shape("kv", 20_000), toy_shape("state", 200_000)
    cap, choice = 4 * shapes[1].size, random.Random(0)
    work = [(prefix.chain, prefix.entries()) for prefix in (family(n, shapes) for n in range(12))]

    def serve(started):
        tier = open_storage(location, cap)
        for turn in count():
            tier.put(*work[turn % len(work)])
            started.send(None)

    survivor = open_storage(location, cap)
    for number in range(20):
        ours, theirs = FORK.Pipe()
        writer = FORK.Process(target=serve, args=(theirs,))
        writer.start()
        try:
            assert ours.poll(60)
            writer.join(choice.uniform(0, 0.02))
        finally:
            writer.kill()
            writer.join()
        assert writer.exitcode == -signal.SIGKILL
        assert bytes_on_disk(tmp_path) <= cap
        check_sound(location, cap)
        assert survivor.put(*work[number % len(work)]) == 3
        assert check_sound(location, cap) > shapes[1].size


@pytest.mark.parametrize(
    "step", [(os, "unlink"), (os, "replace"), (DirectoryIndex, "commit")], ids=lambda step: step[1]
)
def test_a_writer_killed_at_any_step_leaves_nothing_uncounted(tmp_path, step):
    def serve(folder, fatal):
        calls, real = count(), getattr(*step)

        def dying(*arguments, **options):
            if next(calls) == fatal:
                os.kill(os.getpid(), signal.SIGKILL)
            return real(*arguments, **options)

        setattr(*step, dying)
        write(open_storage(str(folder), CAP), family(5))

    for fatal in count():
        folder = tmp_path / str(fatal)
        survivor = open_storage(str(folder), CAP)
        write(survivor, family(0)), write(survivor, family(2))
        writer = FORK.Process(target=serve, args=(folder, fatal))
        writer.start()
        writer.join()
        assert bytes_on_disk(folder) <= CAP
        check_sound(folder, CAP)
        write(survivor, ToyPrefix.of(range(100, 112)))
        assert bytes_on_disk(folder) == CAP
        if writer.exitcode != -signal.SIGKILL:
            break
    assert (writer.exitcode, fatal > 2) == (0, True)


def check_rebuilt(location, spoil, restart):
    tier, old = open_storage(location, CAP), ToyPrefix.of(range(8), [5])
    write(tier, old)
    spoil()
    tier = open_storage(location, CAP) if restart else tier
    for number in range(1, 12):
        assert write(tier, ToyPrefix.of([100] * number)) == number
        held = tier.has(old.keys)
        assert held == sorted(held, reverse=True)
        assert check_sound(location, CAP) == tier.counters().bytes
    assert sum(held) == 1
    assert tier.counters().errors == 0


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize(
    "spoil",
    [
        os.unlink,
        lambda index: os.truncate(index, 0),
        lambda index: os.truncate(index, 5000),
        lambda index: index.write_bytes(b"junk" * 5000),
        lambda index: index.write_bytes(index.read_bytes()[:4096] + b"\xff" * 12288),
    ],
    ids=["lost", "empty", "truncated", "junk", "overwritten"],
)
def test_a_directory_index_is_rebuilt_from_the_files(tmp_path, spoil, restart):
    check_rebuilt(str(tmp_path), lambda: spoil(next(tmp_path.rglob("index.sqlite"))), restart)


@pytest.mark.parametrize("lost", [["order"], ["sizes"], ["order", "sizes"]], ids="+".join)
def test_a_redis_index_is_rebuilt_from_the_entries(redis_url, redis_client, lost):
    def spoil():
        assert redis_client.delete(*(f"flipserve:{name}" for name in lost)) == len(lost)

    check_rebuilt(redis_url, spoil, restart=False)


def test_files_that_were_copied_in_or_deleted_are_noticed_on_opening(tmp_path):
    one, other = tmp_path / "one", tmp_path / "other"
    write(open_storage(str(one), CAP), ToyPrefix.of([1], [1]))
    write(open_storage(str(other), CAP), ToyPrefix.of([2, 2]))
    next(one.rglob(anchor_key(ToyPrefix.of([1]).keys[0]).hex())).unlink()
    shutil.copytree(other, one, dirs_exist_ok=True, ignore=shutil.ignore_patterns("index.*"))
    assert open_storage(str(one), CAP).counters().bytes == 3 * PAGE.size


def test_a_directory_that_is_deleted_under_a_server_is_made_again(tmp_path):
    tier = open_storage(str(tmp_path / "store"), CAP)
    write(tier, family(0))
    shutil.rmtree(tmp_path / "store")
    assert not any(tier.has(family(0).keys))
    assert write(tier, family(0)) == 3
    assert tier.counters().bytes == bytes_on_disk(tmp_path)


def test_files_are_private_whatever_the_umask(tmp_path):
    before = os.umask(0)
    try:
        write(open_storage(str(tmp_path / "store"), CAP), family(0))
    finally:
        os.umask(before)
    modes = {(path.is_dir(), stat.S_IMODE(path.stat().st_mode)) for path in tmp_path.rglob("*")}
    assert modes == {(True, 0o700), (False, 0o600)}


def test_a_stuck_writer_costs_the_others_only_writes(tmp_path, monkeypatch, caplog):
    tier = open_storage(str(tmp_path), CAP)
    write(tier, family(0))
    with DirectoryBackend(str(tmp_path), CAP)._locked():
        monkeypatch.setattr("runtime.hicache.tiers.directory._LOCK_SECONDS", 0.01)
        assert write(tier, family(1)) is None
        assert all(tier.get(family(0).chain.pages, PAGE))
    assert "another writer" in caplog.text
