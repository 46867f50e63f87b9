"""Inf and NaN in entries of every number format: a server's exact test, and `store verify`'s."""

from itertools import product

import pytest
import torch

from runtime.hicache.format import EntryBuilder, EntryCondition, EntryShape, decode, examine
from runtime.hicache.work import EntryLabel
from runtime.kernels.reference.attention import quantize
from runtime.layout import Axis
from runtime.mem_cache.pool import TORCH_DTYPES
from runtime.mem_cache.shapes import PoolShape
from runtime.models.layers.tensors import Component

KEY, CELLS, FP8 = bytes(32), 4, "float8_e4m3fn"


def page(dtype, size, dim):
    scales = ["key_scales", "value_scales"] if dtype == "int8" else []
    rows = [Component(name, (size, dim), dtype) for name in ("keys", "values")]
    return "kv", (*rows, *(Component(name, (size,), "float32") for name in scales))


def anchor(dtype):
    floats = {"row_scales": 32, "column_scales": 64} if dtype == "int8" else {}
    floats |= {"conv": 3 * 96, "hidden": 7}
    rest = (Component(name, (size,), "float32") for name, size in floats.items())
    return "state", (Component("recurrent", (2, 16, 32), dtype), *rest)


KINDS = {
    f"{dtype} page of {size}": page(dtype, size, dim)
    for dtype, (size, dim) in product(TORCH_DTYPES, [(16, 32), (5, 128)])
} | {f"{dtype} anchor": anchor(dtype) for dtype in ("float32", "int8")}
KINDS |= {f"{dtype} ring": ("state", page(dtype, 64, 32)[1]) for dtype in TORCH_DTYPES}


def random_parts(components, scale):
    """One channel stands out, as in a trained model, which leaves int8 levels near zero."""
    parts = []
    for component in components:
        x = scale * torch.randn(CELLS, *component.shape)
        x[..., 1] *= 20
        x = x.clamp(-448, 448) if component.dtype == FP8 else x
        parts.append(quantize(x)[0] if component.dtype == "int8" else x)
    return [x.to(TORCH_DTYPES[each.dtype]) for x, each in zip(parts, components, strict=True)]


def judged(pool, components, parts):
    """Whether a server takes the entry, and what `store verify` says."""
    cells = tuple((0, head) for head in range(CELLS))
    shape = EntryShape(pool, cells, PoolShape(Axis.KV_HEAD, components))
    builder = EntryBuilder(shape)
    builder.cells[:] = torch.cat([x.flatten(1).view(torch.uint8) for x in parts], 1).numpy()
    data = builder.seal(KEY, EntryLabel(80, 0)).data
    return decode(data, KEY, shape) is not None, examine(data, KEY)


@pytest.mark.parametrize("kind", KINDS)
def test_a_finite_entry_is_sound(kind):
    torch.manual_seed(0)
    pool, components = KINDS[kind]
    for scale in [0, 1e-6, 1, 500] * 10:
        assert judged(pool, components, random_parts(components, scale)) == (
            True,
            EntryCondition.SOUND,
        )


@pytest.mark.parametrize("kind", KINDS)
def test_one_value_that_is_not_finite_makes_a_miss_and_is_reported(kind):
    torch.manual_seed(0)
    pool, components = KINDS[kind]
    floats = [at for at, each in enumerate(components) if each.dtype != "int8"]
    infinities = [] if components[0].dtype == FP8 else [torch.inf, -torch.inf]
    for at, place, bad in product(floats, [0, 1, -2, -1], [*infinities, torch.nan, -torch.nan]):
        parts = random_parts(components, 1)
        parts[at].view(-1)[place] = bad
        assert judged(pool, components, parts) == (False, EntryCondition.NOT_FINITE), (
            at,
            place,
            bad,
        )


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_a_server_takes_the_greatest_finite_values(dtype):
    pool, components = page(dtype, 16, 32)
    parts, greatest = random_parts(components, 1), torch.finfo(TORCH_DTYPES[dtype]).max
    parts[0][0], parts[1][0] = greatest, -greatest
    assert judged(pool, components, parts)[0]


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("nan", [0x7F, 0xFF])
def test_rows_of_nan_are_reported_in_fp8_that_is_calibrated_to_its_range(nan, rows):
    torch.manual_seed(0)
    pool, components = page(FP8, 16, 128)
    parts = [(150 * torch.randn(CELLS, 16, 128)).clamp(-448, 448) for _ in components]
    parts = [part.to(TORCH_DTYPES[FP8]).view(torch.uint8) for part in parts]
    assert judged(pool, components, parts) == (True, EntryCondition.SOUND)
    for part in parts:
        part[:, :rows] = nan
    assert judged(pool, components, parts) == (False, EntryCondition.NOT_FINITE)


@pytest.mark.parametrize("nan", [0x7F, 0xFF])
def test_a_server_takes_all_of_fp8_but_its_nan(nan):
    pool, components = page(FP8, 16, 32)
    codes = torch.arange(CELLS * 16 * 32).view(CELLS, 16, 32).to(torch.uint8)
    codes[codes & 0x7F == 0x7F] = 0
    assert judged(pool, components, [codes, codes])[0]
    codes[2, 3, 4] = nan
    assert not judged(pool, components, [codes, codes])[0]


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
@pytest.mark.parametrize("rows", [16, 2048])
def test_the_anchor_of_a_window_is_sound_however_full(dtype, rows):
    torch.manual_seed(0)
    _, components = page(dtype, 2048, 32)
    parts = random_parts(components, 1)
    for at, part in enumerate(parts):
        if dtype == "int8" and at < 2:
            parts[at] = part = quantize(torch.randn(part.shape))[0]
        part[:, rows:] = 0
    assert judged("state", components, parts) == (True, EntryCondition.SOUND)
