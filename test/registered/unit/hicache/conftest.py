import threading
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from devtools.rigs import redis_server
from devtools.rigs.store_rig import (
    GEOMETRY,
    PAGE,
    SHAPES,
    StoreRig,
    flipping,
)
from runtime.hicache import reads, wire
from runtime.hicache.format import EntryShape
from runtime.hicache.store import TieredStore
from runtime.hicache.tiers.opening import open_host, open_storage


@pytest.fixture
def own_redis():
    """Starts servers that a test may stop, with redis-server's options."""
    if redis_server.PROGRAM is None:
        pytest.skip(redis_server.MISSING)
    pytest.importorskip("redis")
    return redis_server.redis_server


@pytest.fixture
def redis_url(own_redis):
    with own_redis() as server:
        yield server.url


@pytest.fixture
def redis_client(redis_url):
    with pytest.importorskip("redis").Redis.from_url(redis_url) as client:
        yield client


@pytest.fixture(params=["directory", "redis"])
def location(request, tmp_path):
    if request.param == "redis":
        return request.getfixturevalue("redis_url")
    return str(tmp_path / "store")


@pytest.fixture(params=["host", "directory", "redis"])
def open_tier(request, tmp_path):
    """Takes a cap. A second call opens the same store again, as another server would."""
    if request.param == "host":
        tiers = {}
        return lambda cap: tiers.setdefault(cap, open_host(cap))
    where = request.getfixturevalue("redis_url") if request.param == "redis" else tmp_path / "store"
    return lambda cap: open_storage(str(where), cap)


@pytest.fixture
def start(tmp_path, monkeypatch):
    """Starts a `StoreRig`. All of a test's share one directory."""
    monkeypatch.setattr(wire, "_FRAME_BYTES", 512)  # entries span frames, and frames entries
    monkeypatch.setattr(reads, "_BATCH_BYTES", 3000)
    monkeypatch.setattr(reads, "_UNSENT_BYTES", 1500)
    monkeypatch.setattr(reads, "MIN_READ_SECONDS", 30)

    def start(layouts=None, tiers=("storage",), pools=("kv", "state"), store=None, **options):
        opened = {"host": open_host(10**6), "storage": open_storage(str(tmp_path), 10**6)}
        shapes = {pool: EntryShape.of(pool, SHAPES[pool], GEOMETRY) for pool in pools}
        store = store or TieredStore(
            lambda: b"model", shapes, PAGE, {tier: opened[tier] for tier in tiers}
        )
        return StoreRig(stack, store, layouts or flipping(2, 1), **options)

    with ExitStack() as stack:
        yield start


@pytest.fixture
def hang(monkeypatch):
    """Makes a method wait until `release` is set."""
    state = SimpleNamespace(entered=threading.Event(), release=threading.Event())

    def hang(owner, name, when=lambda *arguments: True):
        real = getattr(owner, name)

        def hanging(*arguments):
            if when(*arguments):
                state.entered.set()
                state.release.wait()
            return real(*arguments)

        monkeypatch.setattr(owner, name, hanging)
        return state

    yield hang
    state.release.set()
