"""A fault costs only hits, with one warning."""

import logging
import multiprocessing
import os
import resource
import sys
import tempfile
from pathlib import Path

import pytest

from devtools.rigs.toy_store import PAGE, ToyPrefix, toy_shape
from runtime.errors import BootError
from runtime.hicache.tiers.opening import open_storage, redact_location, storage_backend
from runtime.hicache.tiers.tier import Tier

ROOMY, NOBODY = 1 << 30, 65534
OLD, NEW = ToyPrefix.of([1, 2]), ToyPrefix.of([3, 4])
LARGE = toy_shape("kv", 50_000), toy_shape("state", 50_000)


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


def clocked(location, cap=ROOMY):
    clock = Clock()
    return Tier(redact_location(location), storage_backend(location, cap), cap, clock), clock


def write(tier, prefix):
    return tier.put(prefix.chain, prefix.entries())


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def in_child(function):
    """Limits and a change of user cannot be undone, or would hit pytest's own files."""
    child = multiprocessing.get_context("fork").Process(target=function)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_a_full_disk(tmp_path, caplog):
    def run():
        tier, clock = clocked(str(tmp_path))
        write(tier, OLD)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
        large = ToyPrefix.of([5, 6], shapes=LARGE)
        for _ in range(5):
            assert write(tier, large) is None
            assert all(tier.get(OLD.keys, PAGE))
            clock.now += 5
            assert tier.touch(OLD.chain) == 2  # which needs no room, and is not the end of it
        assert not any(tier.has(large.keys)) and not list(tmp_path.rglob("incoming"))
        assert (tier.counters().errors, tier.counters().bytes) == (5, 2 * PAGE.size)
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert write(tier, large) == 2
        assert len(warnings(caplog)) == 1

    in_child(run)


def test_a_read_only_directory_still_gives_hits(caplog):
    with tempfile.TemporaryDirectory() as folder:  # another user cannot reach tmp_path
        write(open_storage(folder, ROOMY), OLD)
        for path in Path(folder), *Path(folder).rglob("*"):
            path.chmod(0o555 if path.is_dir() else 0o444)

        def run():
            if os.getuid() == 0:  # who may write to anything
                os.setuid(NOBODY)
            tier = open_storage(folder, ROOMY)
            assert tier.put(NEW.chain, entries) is None
            assert all(tier.get(OLD.keys, PAGE))
            assert tier.has(OLD.keys + NEW.keys) == [True, True, False, False]
            (warning,) = warnings(caplog)
            assert "cannot write to" in warning and "Permission denied" in warning

        entries = NEW.entries()
        in_child(run)


def test_redis_goes_and_comes_back(own_redis, caplog):
    with own_redis() as server:
        tier, clock = clocked(server.url)
        for outage in 1, 2:
            assert write(tier, OLD) == 2
            server.stop()
            for _ in range(10):
                assert tier.get(OLD.keys, PAGE) == [None, None]
                assert tier.has(OLD.keys) == [False, False]
                assert write(tier, NEW) is None
                clock.now += 60
            assert tier.counters().errors == 20 * outage  # `has` came too soon to be tried
            assert len(warnings(caplog)) == outage
            server.start()
            assert write(tier, NEW) == 2
            assert all(tier.get(NEW.keys, PAGE))


def test_clearing_is_tried_during_an_outage(own_redis):
    with own_redis() as server:
        tier, _ = clocked(server.url)
        server.stop()
        assert not tier.clear()
        server.start()
        assert tier.clear()


def test_a_redis_that_restarted_while_idle_costs_no_error(own_redis):
    with own_redis() as server:
        tier = open_storage(f"unix://{server.socket}", ROOMY)
        server.stop()
        server.start()
        assert write(tier, NEW) == 2
        assert tier.counters().errors == 0


def test_a_slow_redis_is_waited_for_once(own_redis, caplog):
    with own_redis() as server:
        write(open_storage(server.url, ROOMY), OLD)
        tier, clock = clocked(f"{server.url}?socket_timeout=0.3")
        with server.frozen():
            for _ in range(5):
                assert tier.get(OLD.keys, PAGE) == [None, None]
        assert tier.counters().errors == 1
        while not any(found := tier.get(OLD.keys[::-1], PAGE)):
            clock.now += 5
        assert [entry.key for entry in found] == OLD.keys[::-1]  # and not a late answer
        assert len(warnings(caplog)) == 1


@pytest.mark.parametrize("policy", ["noeviction", "allkeys-random"])
def test_a_redis_that_runs_out_of_memory(own_redis, caplog, policy):
    with own_redis("--maxmemory", "4mb", "--maxmemory-policy", policy) as server:
        tier, clock = clocked(server.url)
        prefixes = [ToyPrefix.of([number], shapes=LARGE) for number in range(60)]
        for prefix in prefixes:
            clock.now += 5
            write(tier, prefix)
        found = tier.get([prefix.keys[0] for prefix in prefixes], LARGE[0])
        assert 0 < sum(map(bool, found)) < 30
        assert tier.counters().damaged_entries == 0
        if policy == "noeviction":
            (warning,) = warnings(caplog)
            assert "maxmemory" in warning
        else:
            assert tier.counters().writes > 40


def test_what_redis_evicted_is_missed_and_written_again(redis_url, redis_client):
    tier = open_storage(f"{redis_url}?decode_responses=True", ROOMY)
    write(tier, OLD)
    assert redis_client.delete(f"flipserve:entry:{OLD.keys[0].hex()}")
    assert tier.touch(OLD.chain) == 0
    assert write(tier, OLD) == 2
    assert all(tier.get(OLD.keys, PAGE))
    assert tier.counters().bytes == 2 * PAGE.size
    assert not redis_client.keys("flipserve:incoming:*")


@pytest.mark.parametrize("form", ["redis://:{}@127.0.0.1:{}", "redis://127.0.0.1:{1}?password={0}"])
def test_a_password_works_and_is_never_shown(own_redis, caplog, form):
    with own_redis("--requirepass", "s3cret@") as server:
        assert write(open_storage(form.format("s3cret%40", server.port), ROOMY), OLD) == 2
        assert write(open_storage(form.format("s3cret", server.port), ROOMY), OLD) is None
    # Such a server quotes what it was sent.
    with own_redis("--rename-command", "AUTH", "Y") as server:
        assert write(open_storage(form.format("s3cret", server.port), ROOMY), OLD) is None
    assert len(warnings(caplog)) == 2
    assert "s3cret" not in caplog.text and f"127.0.0.1:{server.port}" in caplog.text


@pytest.mark.parametrize(
    "location, remedy",
    [
        ("s3://user:s3cret@bucket", "give a directory, or a URL"),
        ("redis://", "malformed"),
        ("unix://", "malformed"),
        ("redis://:s3cret@127.0.0.1:port", "malformed"),
        ("redis://127.0.0.1/first", "malformed"),
        ("redis://127.0.0.1?colour=s3cret", "malformed"),
        ("redis://user:12/s3cret@127.0.0.1", "percent-encoded"),
        ("redis://user:12#s3cret@127.0.0.1", "percent-encoded"),
        ("redis://user:12?s3cret@127.0.0.1", "percent-encoded"),
        (__file__, "is a file"),
    ],
)
def test_a_location_that_can_never_work_is_refused(location, remedy):
    pytest.importorskip("redis")
    with pytest.raises(BootError, match=remedy) as raised:
        storage_backend(location, ROOMY)
    assert "s3cret" not in str(raised.value) + redact_location(location)


def test_a_missing_redis_package_is_named_with_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    monkeypatch.delitem(sys.modules, "runtime.hicache.tiers.redis", raising=False)
    with pytest.raises(BootError, match=r"pip install 'flipserve\[redis\]'"):
        storage_backend("rediss://127.0.0.1", ROOMY)
