from dataclasses import replace

import pytest
from xxhash import xxh3_128_digest

from devtools.rigs.toy_store import ANCHOR, PAGE, ToyPrefix
from launcher.tools.store import main
from runtime.errors import BootError
from runtime.hicache.tiers.opening import open_storage

PREFIX = ToyPrefix.of([1, 2, 3], [3])


def filled(location):
    tier = open_storage(str(location), 1 << 30)
    tier.put(PREFIX.chain, PREFIX.entries())
    return tier


def plant(tier, token, later_version):
    prefix = ToyPrefix.of([token])
    (entry,) = prefix.entries()
    data = bytearray(entry.data)
    if later_version:
        data[24] += 1
        data[8:24] = xxh3_128_digest(data[24:])
    else:
        data[-1] ^= 1
    tier.put(prefix.chain, [replace(entry, data=memoryview(data))])
    return entry.key


def test_stats_counts_by_kind(location, capsys):
    plant(filled(location), 7, later_version=True)
    assert main(["stats", location]) == 0
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[1:]]
    assert {name: (int(count), int(size)) for name, count, size, *_ in rows} == {
        "pages": (3, 3 * PAGE.size),
        "anchors": (1, ANCHOR.size),
        "unknown": (1, PAGE.size),
        "total": (5, 4 * PAGE.size + ANCHOR.size),
    }


def test_verify_fails_only_on_damage_and_changes_nothing(location, capsys):
    tier = filled(location)
    plant(tier, 7, later_version=True)
    assert main(["verify", location]) == 0
    assert capsys.readouterr().out == "4 sound, 1 of an unknown version, 0 damaged\n"
    key = plant(tier, 8, later_version=False)
    assert main(["verify", location]) == 1
    assert f"{key.hex()} is altered" in capsys.readouterr().out
    assert tier.has([key]) == [True]


def test_a_server_goes_on_after_a_clear(location, capsys):
    tier = filled(location)
    assert main(["clear", location]) == 0
    assert capsys.readouterr().out == "removed 4 entries\n"
    assert not any(tier.has(PREFIX.keys))
    assert main(["verify", location]) == 0
    assert tier.put(PREFIX.chain, PREFIX.entries()[:1]) == 1
    assert tier.counters().bytes == PAGE.size


def test_clear_leaves_other_files(tmp_path):
    filled(tmp_path)
    entry = next(tmp_path.rglob(PREFIX.keys[0].hex()))
    root = tmp_path / "flipserve-store"
    others = {tmp_path / entry.name, root / "notes", entry.with_suffix(".bak")}
    for file in *others, root / "incoming":
        file.write_text("text")
    main(["clear", str(tmp_path)])
    assert set(tmp_path.rglob("*")) == {*others, root, root / "lock", entry.parent}


def test_clear_leaves_other_keys(redis_url, redis_client):
    filled(redis_url)
    others = {b"session:1", b"flipserve:entry:mine"}
    redis_client.mset(dict.fromkeys(others, "text"))
    main(["clear", redis_url])
    assert set(redis_client.keys()) == others


@pytest.mark.parametrize("action", ["stats", "verify", "clear"])
def test_what_is_no_store_is_refused_and_left_as_it_is(tmp_path, action):
    (tmp_path / "file").write_text("text")
    for path, cause in (
        (tmp_path / "absent", "no such directory"),
        (tmp_path, "not a page store"),
        (tmp_path / "file", "is a file"),
        ("", "is empty"),
    ):
        with pytest.raises(BootError, match=cause):
            main([action, str(path)])
    assert list(tmp_path.iterdir()) == [tmp_path / "file"]


def test_a_redis_that_is_down_is_an_error_without_its_password(own_redis):
    with own_redis() as server:
        server.stop()
        with pytest.raises(BootError, match="refused") as raised:
            main(["stats", f"redis://:s3cret@127.0.0.1:{server.port}"])
    assert "s3cret" not in str(raised.value)
