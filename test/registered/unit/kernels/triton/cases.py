"""Each kernel against the reference, on any device: `CASES[name](kernels, device)`.

The reference runs on the CPU in float32, from inputs already rounded to the activations' type.
"""

from copy import copy
from dataclasses import replace
from functools import partial
from itertools import accumulate

import torch

from devtools.models.geometry import toy_geometry
from runtime.devices.cpu import CpuDevice
from runtime.kernels.interface import AttentionParams, Batch, GdnParams, RotaryColumns
from runtime.kernels.matrix import Matrix
from runtime.kernels.reference import ReferenceKernels
from runtime.layout import Axis, Layout
from runtime.mem_cache.pool import BytePool
from runtime.mem_cache.shapes import PoolShape
from runtime.models.layers.tensors import Component

REFERENCE = ReferenceKernels()

# Of the largest expected value. For the 16-bit types, four units in its last place.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 2**-8, torch.bfloat16: 2**-5}


def assert_close(actual, expected, dtype):
    expected = expected.float()
    bound = TOLERANCE[dtype] * expected.nan_to_num().abs().max().item()
    torch.testing.assert_close(actual.cpu().float(), expected, rtol=0, atol=bound, equal_nan=True)


def make_batch(counts, past, *, pages=None, slots=None, captures=None, rotary=0, tentative=None):
    tokens = sum(counts)
    angles = 6 * torch.rand(tokens, rotary // 2)
    int32 = partial(torch.tensor, dtype=torch.int32)
    return Batch(
        starts=int32([0, *accumulate(counts)]),
        past=int32(past),
        pages=int32(pages or [[0]] * len(counts)),
        slots=int32(slots or [0] * len(counts)),
        captures=int32([(captures or {}).get(token, -1) for token in range(tokens)]),
        cos=angles.cos(),
        sin=angles.sin(),
        longest=max(counts),
        tentative=tentative and int32(tentative),
    )


def moved(batch, device):
    return replace(batch, **{k: v.to(device) for k, v in vars(batch).items() if torch.is_tensor(v)})


class Cache:
    """The last layer of a real pool full of NaN, on the second of two ranks.

    That rank owns all `heads` under "pp", and under "tp" half of them, rounded up.
    """

    def __init__(self, axis, components, heads, phase, capacity):
        geometry = toy_geometry((axis,) * 4, heads, heads, 16, 16)
        layouts = {"pp": Layout.even(geometry, 2, 1), "tp": Layout.even(geometry, 1, 2)}
        self.pool = BytePool(
            PoolShape(axis, components), layouts.values(), 1, capacity - 1, CpuDevice()
        )
        self.pool.memory.fill_(0xFF)
        self.layout = layouts[phase]

    def views(self):
        return self.pool.views(self.layout, 3)

    def to(self, device):
        twin = copy(self)
        twin.pool = copy(self.pool)
        twin.pool.memory = self.pool.memory.to(device, copy=True)
        return twin


def kv_components(page_size, dim, dtype):
    scales = ("key_scales", "value_scales") if dtype == "int8" else ()
    return (
        *(Component(name, (page_size, dim), dtype) for name in ("keys", "values")),
        *(Component(name, (page_size,), "float32") for name in scales),
    )


def filling(like, stored):
    """Random rows of a cache, or their scales."""
    noise = torch.randn(like.shape)
    if stored == "int8":
        noise = (40 * noise).clamp(-127, 127) if like.dtype is torch.int8 else noise.exp() / 80
    return noise.to(like.dtype)


def check_mixer(kernels, device, kind, params, cache, columns, batch, scratch=None, spoil=None):
    """Compares the output and every byte of the pool, but for the page or slot `scratch`.
    `spoil` changes the input."""
    dtype, tested = kernels.activations, cache.to(device)
    projected = torch.randn(len(batch.captures), columns).to(dtype)
    if spoil:
        spoil(projected)
    expected = getattr(REFERENCE, kind)(params, **cache.views())(projected.float(), batch)
    mixer = getattr(kernels, kind)(params, **tested.views())
    actual = mixer(projected.to(device, copy=True), moved(batch, device))
    assert actual.dtype == dtype and actual.is_contiguous()
    assert actual.isfinite().all() == expected.isfinite().all()
    real = slice(None) if scratch is None else batch.past > 0
    assert_close(actual.cpu()[real], expected[real], dtype)

    tested = tested.to("cpu")
    for found, wanted in zip(tested.views().values(), cache.views().values(), strict=True):
        if scratch is not None:
            found[scratch] = wanted[scratch]
        if found.dtype == torch.int8:
            assert torch.equal(found, wanted)
        if found.dtype == torch.float8_e4m3fn:
            assert torch.equal(found.float().nan_to_num(1e3), wanted.float().nan_to_num(1e3))
        assert_close(found, wanted, dtype)
        found.zero_()
        wanted.zero_()
    assert torch.equal(tested.pool.memory, cache.pool.memory)


def attention(
    kernels,
    device,
    counts,
    past,
    *,
    phase="tp",
    heads=3,
    group=3,
    dim=32,
    rotary=8,
    rotary_columns=None,
    page_size=16,
    plain=False,
    table_width=None,
    padding=0,
    stored=None,
    scaled=False,
    spoil=None,
):
    torch.manual_seed(0)
    needed = [-(-(new + old) // page_size) for new, old in zip(counts, past, strict=True)]
    stored = stored or str(kernels.activations).removeprefix("torch.")
    components = kv_components(page_size, dim, stored)
    cache = Cache(Axis.KV_HEAD, components, heads, phase, sum(needed) + 1)
    scratch, *free = torch.randperm(sum(needed) + 1).tolist()
    tables = [[free.pop() for _ in range(count)] for count in needed]
    for view in cache.views().values():
        for table, old in zip(tables, past, strict=True):
            rows = torch.arange(old)
            where = torch.tensor(table)[rows // page_size], slice(None), rows % page_size
            view[where] = filling(view[where], stored)
    width = table_width or max(needed)
    batch = make_batch(
        counts + [1] * padding,
        past + [0] * padding,
        # Entries past a sequence's end point far outside the pool.
        pages=[table + [2**30] * (width - len(table)) for table in tables + [[scratch]] * padding],
        rotary=rotary,
    )
    norms = [None, None] if plain else 1 + 0.2 * torch.randn(2, dim)
    params = AttentionParams(group, not plain, *norms, 1e-6, rotary_columns)
    if scaled:
        params = replace(params, fp8_scales=0.1 + torch.rand(view.shape[1], 2))
    columns = view.shape[1] * (group * (1 + params.gated) + 2) * dim
    scratch = scratch if padding else None
    check_mixer(kernels, device, "attention", params, cache, columns, batch, scratch, spoil)


def odd_rows(projected):
    """For one plain head of size 32 and a group of one, as [query | key | value]."""
    projected[0, 32:] = 0
    projected[1, 64:] = torch.tensor([127, *torch.arange(-15, 16) + 0.5])  # every level is a tie
    projected[2, 40] = torch.nan
    projected[3, 70] = torch.inf
    projected[4, 60] = -torch.inf


def gdn(
    kernels,
    device,
    counts,
    past,
    *,
    phase="tp",
    heads=3,
    group=2,
    key_dim=16,
    value_dim=32,
    taps=4,
    rates=(0.002, 0.3),
    captured=(),
    padding=0,
    repeating=False,
    tentative=None,
):
    torch.manual_seed(0)
    channels = 2 * key_dim + group * value_dim
    components = (
        Component("recurrent", (group, key_dim, value_dim), "float32"),
        Component("conv", (taps - 1, channels), "float32"),
    )
    capacity = len(counts) + len(captured) + 1
    cache = Cache(Axis.STATE_HEAD, components, heads, phase, capacity)
    scratch, *free = torch.randperm(capacity).tolist()
    slots = [free.pop() for _ in counts]
    for view in cache.views().values():
        for slot, old in zip(slots, past, strict=True):
            if old:
                view[slot].normal_()
    batch = make_batch(
        counts + [1] * padding,
        past + [0] * padding,
        slots=slots + [scratch] * padding,
        captures=dict(zip(captured, free, strict=True)),
        tentative=tentative,
    )
    own = view.shape[1]
    conv = 0.5 * torch.randn(own, taps, channels)
    if repeating:
        conv[:, :, key_dim + 1 : 2 * key_dim] = 0  # every key lies on one line
    params = GdnParams(
        conv,
        torch.linspace(*rates, own * group).view(own, group),
        0.3 * torch.randn(own, group),
        1 + 0.2 * torch.randn(value_dim),
        # Large, so that the norm neither hides a wrong scale nor magnifies a vanishing readout.
        0.01,
    )
    columns = own * (channels + group * (value_dim + 2))
    check_mixer(kernels, device, "gdn", params, cache, columns, batch, scratch if padding else None)


def products(kernels, device):
    torch.manual_seed(0)
    dtype = kernels.activations
    x = torch.randn(37, 24).to(dtype)
    for columns in 40, 2064:
        gate = Matrix(torch.randn(columns, 24).bfloat16() / 4, torch.randn(columns))
        up = Matrix(torch.randn(columns, 24).bfloat16() / 4)
        x = x if columns < 2048 else x[:2]
        for matrix in gate, up:
            expected = REFERENCE.linear(matrix)(x.float())
            assert_close(kernels.linear(matrix)(x.to(device)), expected, dtype)
        expected = REFERENCE.swiglu(gate, up)(x.float())
        assert_close(kernels.swiglu(gate, up)(x.to(device)), expected, dtype)
    indices = torch.tensor([-1, 0, 7, columns - 1, columns], dtype=torch.int32)
    rows = kernels.linear(up).rows(indices.to(device))
    assert rows.dtype == torch.float32
    assert_close(rows, REFERENCE.linear(up).rows(indices), dtype)


def norm(kernels, device):
    torch.manual_seed(0)
    dtype = kernels.activations
    for tokens, hidden in (35, 72), (2, 5120):
        weight, residual = torch.randn(hidden), torch.randn(tokens, hidden)
        tested = residual.to(device, copy=True)
        for update in None, torch.randn(tokens, hidden).to(dtype):
            expected = REFERENCE.norm(weight, 0.1)(residual, update)
            actual = kernels.norm(weight, 0.1)(
                tested, None if update is None else update.to(device)
            )
            assert actual.dtype == dtype
            assert_close(actual, expected, dtype)
            assert torch.equal(tested.cpu(), residual)
    output = (300 * torch.randn(2, hidden)).to(dtype)  # whose squares float16 cannot hold
    actual = kernels.norm(weight, 0.1)(output.to(device), None)
    assert_close(actual, REFERENCE.norm(weight, 0.1)(output.float(), None), dtype)


def rows(kernels, device):
    torch.manual_seed(0)
    for width, count in (8, 11), (4104, 9), (64, 0):
        pool = torch.randint(256, (20, width), dtype=torch.uint8)
        chosen = torch.randperm(20)[:count]
        tested = pool.to(device, copy=True)
        staging = torch.zeros(count + 2, width, dtype=torch.uint8, device=device)
        kernels.gather_rows(tested, chosen.to(device), staging[1:-1])
        assert torch.equal(staging[1:-1].cpu(), pool[chosen]) and not staging[[0, -1]].any()
        kernels.scatter_rows(staging[1:-1], chosen.flip(0).to(device), tested)
        pool[chosen.flip(0)] = pool[chosen]
        assert torch.equal(tested.cpu(), pool)


def _attention(counts, past, **options):
    return partial(attention, counts=counts, past=past, **options)


def _gdn(counts, past, **options):
    return partial(gdn, counts=counts, past=past, **options)


CASES = {
    "products": products,
    "norm": norm,
    "rows": rows,
    "attention: mixed batch, tp": _attention([1, 50, 1, 2], [130, 21, 0, 63]),
    "attention: prefill, pp": _attention([17, 17], [0, 70], phase="pp"),
    "attention: odd sizes, no norm or gate": _attention(
        [17, 1], [3, 9], heads=1, group=17, dim=24, rotary=24, page_size=5, plain=True
    ),
    "attention: head size 64, pages of one": _attention(
        [1, 20], [4, 60], heads=1, group=1, dim=64, rotary=64, page_size=1
    ),
    "attention: one rope of several": _attention(
        [17, 1], [3, 9], heads=1, rotary=80, rotary_columns=RotaryColumns(12, 28, 5)
    ),
    "attention: head size 128": _attention([17, 1], [66, 5], heads=1, group=4, dim=128, rotary=128),
    "attention: head size 256": _attention([18, 1], [30, 40], heads=1, group=6, dim=256, rotary=64),
    "attention: edges of splits, pp": _attention([1, 1], [127, 128], heads=2, phase="pp"),
    "attention: more splits than one merge takes": _attention([1], [2100], heads=1),
    "attention: splits longer than a granule": _attention(
        [1], [16_400], heads=1, dim=16, page_size=1024
    ),
    "attention: padded decode": _attention([1, 1], [5, 140], heads=1, table_width=64, padding=2),
    "attention: drafts across the edges of splits": _attention(
        [16, 1, 3], [250, 128, 127], heads=1
    ),
    "attention: drafts beside a prefill": _attention([4, 17, 16], [300, 5, 0], heads=1),
    "attention: turns on split contexts, beside others": _attention(
        [50, 1, 17, 20, 18], [600, 300, 256, 255, 0], heads=1
    ),
    "attention: a turn in more splits than one merge takes": _attention(
        [17], [1300], heads=1, dim=16, page_size=64, stored="int8"
    ),
    "attention: int8, mixed batch, tp": _attention([1, 20, 3], [130, 21, 63], stored="int8"),
    "attention: int8, odd sizes, pp": _attention(
        [17, 1], [3, 9], phase="pp", heads=2, dim=24, page_size=5, plain=True, stored="int8"
    ),
    "attention: int8, zeros, ties and rows that are not finite": _attention(
        [1] * 5, [3] * 5, heads=1, group=1, plain=True, stored="int8", spoil=odd_rows
    ),
    "gdn: tentative beside others": _gdn(
        [2, 3, 1, 16], [9, 4, 5, 7], heads=1, tentative=[1, 0, 0, 1], captured=(3,)
    ),
    "gdn: mixed batch, tp": _gdn([1, 70, 2, 1], [9, 16, 5, 0], captured=(0, 1, 16, 32, 33, 70, 71)),
    "gdn: prefill from dirty slots, pp": _gdn([32, 2], [0, 0], phase="pp", heads=2, captured=(1,)),
    "gdn: decode, pp": _gdn([1, 1, 1], [4, 0, 9], phase="pp", heads=5, captured=(2,)),
    "gdn: odd sizes": _gdn(
        [35, 1], [2, 2], heads=1, group=1, key_dim=12, value_dim=40, taps=2, captured=(33, 35)
    ),
    "gdn: strong decay": _gdn([40], [7], heads=1, rates=(20, 3000), captured=(30,)),
    "gdn: repeated keys, no decay": _gdn([64], [7], heads=1, group=1, rates=(0, 0), repeating=True),
    "gdn: head size 128": _gdn(
        [5, 1], [3, 3], heads=1, group=3, key_dim=128, value_dim=128, captured=(2,)
    ),
    "gdn: padded decode": _gdn([1, 1], [3, 8], padding=2),
}
