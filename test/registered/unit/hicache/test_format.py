import struct
from array import array
from dataclasses import replace
from hashlib import sha256

import numpy as np
import pytest
from xxhash import xxh3_128_digest

from devtools.models.geometry import toy_geometry
from runtime.hicache.format import (
    HEADER_BYTES,
    EntryBuilder,
    EntryCondition,
    EntryShape,
    anchor_key,
    decode,
    depth_of,
    examine,
    page_keys,
)
from runtime.hicache.work import EntryLabel
from runtime.layout import Axis
from runtime.mem_cache.shapes import PoolShape
from runtime.models.layers.tensors import Component
from runtime.protocol.store import TokenPrefix

IDENTITY, KEY = bytes(range(32)), bytes(range(100, 132))
GEOMETRY = toy_geometry((Axis.STATE_HEAD, Axis.KV_HEAD, Axis.STATE_HEAD), 1, 2, 16, 16)
PADDED = PoolShape(
    Axis.STATE_HEAD, (Component("a", (3,), "float32"), Component("b", (1,), "float32"))
)
SHAPE = EntryShape.of("state", PADDED, GEOMETRY)


def keys(tokens, salt="", identity=IDENTITY):
    return page_keys(identity, TokenPrefix(salt, array("i", tokens).tobytes()), 2)


def sealed(shape=SHAPE, position=48):
    builder = EntryBuilder(shape)
    builder.cells[:] = np.arange(builder.cells.size).reshape(builder.cells.shape)
    return builder.seal(KEY, EntryLabel(position, 0xDEADBEEF))


def test_keys_are_as_documented():
    root = sha256(b"R\1\0\0\0" + IDENTITY + "é".encode()).digest()
    first = sha256(b"P" + root + b"\1\0\0\0\2\0\0\0").digest()
    second = sha256(b"P" + first + b"\3\0\0\0\0\1\0\0").digest()
    assert keys([1, 2, 3, 256, 5], "é") == [first, second]
    assert anchor_key(second) == sha256(b"A" + second).digest()


def test_a_key_covers_the_model_the_salt_and_every_earlier_token():
    base = keys([1, 2, 3, 4])
    assert keys([1, 2, 9, 4])[0] == base[0]
    others = [
        *keys([9, 2, 3, 4]),
        *keys([1, 2, 3, 4], "tenant"),
        *keys([1, 2, 3, 4], "\ud800"),
        *keys([1, 2, 3, 4], identity=bytes(32)),
        *keys([3, 4], "\1\0\0\0\2\0\0\0"),  # a salt that spells the first page
        *map(anchor_key, base),
    ]
    assert len({*base, *others}) == len(base) + len(others)


def test_an_entry_is_as_documented():
    rest = struct.pack("<IIQ", 1, 1, 48) + KEY + struct.pack("<QII", 0xDEADBEEF, 4, 16)
    rest += bytes(range(64))
    assert bytes(sealed().data) == b"FLIPPAGE" + xxh3_128_digest(rest) + rest
    assert SHAPE.cells == ((0, 0), (0, 1), (2, 0), (2, 1))
    assert (SHAPE.size, HEADER_BYTES) == (88 + 64, 88)


def test_an_entry_is_built_and_read_without_a_copy():
    built = sealed()
    read = decode(built.data, KEY, SHAPE)
    assert (read.key, read.label) == (KEY, EntryLabel(48, 0xDEADBEEF))
    assert read.cells.shape == (4, 16)
    assert read.cells.ctypes.data == built.cells.ctypes.data
    assert not read.cells.flags.writeable and not built.cells.flags.writeable


def test_padding_is_dropped_and_restored():
    padded = np.random.default_rng(0).integers(1, 256, (3, 4, PADDED.cell_bytes), np.uint8)
    cells = SHAPE.pack(padded)
    assert np.array_equal(cells, padded[..., [*range(12), *range(64, 68)]])
    padded[..., 12:64] = padded[..., 68:] = 0
    assert np.array_equal(SHAPE.unpack(cells), padded)


def test_any_altered_bit_or_length_is_damage():
    data = bytes(sealed().data)
    broken = [data[:length] for length in range(len(data))] + [data + b"\0"]
    for bit in range(8 * len(data)):
        broken.append(bytearray(data))
        broken[-1][bit // 8] ^= 1 << bit % 8
    for each in map(memoryview, broken):
        assert examine(each, KEY) not in (EntryCondition.SOUND, EntryCondition.UNKNOWN_VERSION)
        assert decode(each, KEY, SHAPE) is None


@pytest.mark.parametrize(
    "key, shape",
    [
        (bytes(32), SHAPE),
        (KEY, replace(SHAPE, pool="kv")),
        (KEY, replace(SHAPE, cells=SHAPE.cells[:2])),
    ],
)
def test_a_foreign_entry_is_a_miss(key, shape):
    assert decode(sealed().data, key, shape) is None


def test_an_unknown_version_is_a_miss_and_no_damage():
    data = bytearray(sealed().data)
    data[24] = 2
    data[8:24] = xxh3_128_digest(data[24:])
    assert examine(memoryview(data), KEY) is EntryCondition.UNKNOWN_VERSION
    assert decode(memoryview(data), KEY, SHAPE) is None


def test_an_anchor_lies_between_its_page_and_the_next():
    page = replace(SHAPE, pool="kv")
    entries = sealed(page, 1), sealed(SHAPE, 1), sealed(page, 2)
    depths = [*(depth_of(bytes(entry.data)) for entry in entries), depth_of(b"junk")]
    assert depths == sorted(set(depths))
