"""The tuner's choices and its cache, with a card whose results and times each test makes up."""

import pytest
import torch

from runtime.files import cache_folder
from runtime.kernels.matrix import Matrix

triton = pytest.importorskip("triton")

from runtime.kernels.triton import TritonKernels, linear, tuning  # noqa: E402
from runtime.kernels.triton.weights import TILED_TOKENS, tiling  # noqa: E402

DTYPE = torch.bfloat16
DEFAULTS = [tiling(tokens, DTYPE) for tokens in TILED_TOKENS]
SECOND, THIRD = ({it: tuning.alternatives(it)[at] for it in DEFAULTS} for at in (1, 2))


class Card:
    """Later alternatives are faster."""

    def __init__(self):
        self.wrong, self.too_large, self.gain = [], [], 0.1
        self.launched, self.timed = [], 0

    def matmul(self, weights, bias, x, tile, gated):
        if tile in self.too_large:
            raise triton.OutOfResources(2, 1, "shared memory")
        self.launched.append(tile)
        out = x.clone()
        out.view(torch.int16)[-1, -1] ^= int(tile in self.wrong)
        return out

    def measure(self, run):
        run()
        self.timed, tile = self.timed + 1, self.launched[-1]
        tiles = ([default, *tuning.alternatives(default)] for default in DEFAULTS)
        return 1 - self.gain * next(each.index(tile) for each in tiles if tile in each)

    def boot(self, name="a card", dtype=DTYPE):
        kernels = TritonKernels(torch.device("meta"), dtype)
        kernels._tuner, self.timed = tuning.Tuner(name, self.measure), 0
        return kernels

    def tune(self, name="a card", rows=2048, dtype=DTYPE):
        return make(self.boot(name, dtype), rows).tuned


def make(kernels, rows=2048):
    matrix = Matrix(torch.zeros(rows, 16, dtype=torch.int8), scales=torch.ones(rows, 1))
    return kernels.linear(matrix, lambda size: torch.zeros(size, dtype=torch.uint8))


@pytest.fixture
def card(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(linear, "matmul", (card := Card()).matmul)
    return card


def test_every_matmul_of_a_kind_runs_the_fastest_tilings_which_the_boot_has_compiled(card):
    kernels = card.boot()
    make(kernels)
    timed, compiled = card.timed, set(card.launched)
    second = make(kernels)
    card.launched.clear()
    for tokens in 1, 32, 33, 192, 193, 5000:
        second(torch.zeros(tokens, 16, dtype=DTYPE))
    assert set(card.launched) == set(THIRD.values()) <= compiled and card.timed == timed


def test_the_next_boot_times_nothing_unless_the_card_or_the_matrix_differs(card):
    assert card.tune() == THIRD and card.timed
    assert card.tune() == THIRD and not card.timed
    card.gain = 0.005  # as little as noise
    assert card.tune("another card") == card.tune(rows=4096) == {} and card.timed
    assert card.tune("another card") == {} and not card.timed


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("fault", ["wrong", "too_large"])
def test_a_tiling_that_changes_a_bit_or_does_not_fit_is_never_taken(card, fault, cached):
    if cached:
        card.tune()
    setattr(card, fault, list(THIRD.values()))
    assert card.tune() == SECOND


@pytest.mark.parametrize("damage", ["empty", "cut", "altered", "swapped", "a folder"])
def test_a_bad_cache_file_only_costs_another_search(card, damage):
    card.tune()
    files = {path: path.read_bytes() for path in cache_folder("tilings").iterdir()}
    for (path, data), other in zip(files.items(), [*files][1:] + [*files][:1], strict=True):
        path.unlink()
        spoilt = {"cut": data[:9], "altered": data[:-1] + b"\1", "swapped": files[other]}
        path.mkdir() if damage == "a folder" else path.write_bytes(spoilt.get(damage, b""))
    assert card.tune() == THIRD and card.timed == 4 * len(DEFAULTS)


def test_a_boot_that_runs_out_of_time_leaves_the_rest_to_the_next(card, monkeypatch):
    monkeypatch.setattr(tuning, "_SECONDS", 1e-9)
    assert [len(card.tune()) for _ in range(3)] == [1, 2, 3]


def test_routers_and_float32_keep_the_defaults(card):
    assert card.tune(rows=1025) == {} and not card.timed
    assert card.tune(dtype=torch.float32) == {} and not card.timed


def test_no_alternative_changes_the_order_of_a_sum(monkeypatch):
    """That follows the depth, the splits of the columns, and which side takes a group's scales."""
    orders = []

    def note(function, *_, grid, **options):
        if function.__name__ == "_matmul":
            orders.append((options["DEPTH"], grid[2], options["TOKENS"] <= 32))

    monkeypatch.setattr(triton.runtime.JITFunction, "run", note)
    weight = torch.empty(2048, 16384, dtype=torch.int8, device="meta")
    op = TritonKernels(weight.device, DTYPE).linear(Matrix(weight, scales=weight[:, :1].float()))
    for tokens, default in zip(TILED_TOKENS, DEFAULTS, strict=True):
        orders.clear()
        for tile in default, *tuning.alternatives(default):
            op.multiply(weight.new_empty(tokens, 16384, dtype=DTYPE), tile)
        assert len(orders) == 4 and len(set(orders)) == 1
