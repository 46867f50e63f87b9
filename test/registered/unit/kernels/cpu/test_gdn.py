from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from runtime.kernels.interface import MAX_TENTATIVE, GdnParams

SLOTS = 9


class Layer:
    """Both states of a head lie in one pool, between floats that belong to someone else."""

    def __init__(self, heads, group, key_dim, value_dim, width):
        channels = 2 * key_dim + group * value_dim
        self.params = GdnParams(
            conv=0.5 * torch.randn(heads, width, channels),
            decay_rate=torch.logspace(-3, 0, heads * group).view(heads, group),
            dt_bias=0.3 * torch.randn(heads, group),
            norm=1 + 0.3 * torch.randn(value_dim),
            eps=1e-3,
        )
        self.shapes = (group, key_dim, value_dim), (width - 1, channels)
        self.sizes = [group * key_dim * value_dim, 3, (width - 1) * channels, 5]
        self.pool = torch.randn(SLOTS, heads + 1, sum(self.sizes))
        self.width = heads * (channels + group * (value_dim + 2))

    def bind(self, kernels, pool):
        recurrent, _, conv, _ = pool[:, 1:].split(self.sizes, dim=-1)
        states = recurrent.unflatten(-1, self.shapes[0]), conv.unflatten(-1, self.shapes[1])
        return kernels.gdn(self.params, *states)


@pytest.mark.parametrize(
    "geometry",
    [(1, 1, 1, 1, 1), (3, 2, 5, 7, 2), (2, 3, 24, 40, 4), (1, 1, 16, 33, 5), (2, 1, 128, 128, 4)],
    ids=str,
)
def test_a_ragged_batch_with_captures_matches_the_reference(cpu, reference, make_batch, geometry):
    layer = Layer(*geometry)
    layer.pool[[4, 2]] = torch.nan  # these start afresh, whatever they hold
    expected_pool = layer.pool.clone()
    tuned, plain = layer.bind(cpu, layer.pool), layer.bind(reference, expected_pool)
    steps = [
        make_batch(
            [70, 1, 2, 1],
            [0, 9, 3, 0],
            slots=[4, 0, 7, 2],
            captures={0: 1, 31: 3, 40: 5, 50: 5, 70: 8},
        ),
        make_batch([1, 33], [70, 1], slots=[4, 2], captures={33: 6}),
    ]
    for batch in steps:
        projected = torch.randn(len(batch.captures), layer.width)
        expected = plain(projected.clone(), batch)
        assert_close(tuned(projected, batch), expected, atol=2e-5, rtol=2e-5)
        assert_close(layer.pool, expected_pool, atol=1e-5, rtol=1e-5, equal_nan=True)


def test_a_tentative_sequence_gets_its_output_and_leaves_its_slot(cpu, reference, make_batch):
    layer, batch = Layer(2, 2, 8, 40, 4), make_batch([MAX_TENTATIVE, 3], [5, 2], slots=[4, 1])
    projected, before = torch.randn(MAX_TENTATIVE + 3, layer.width), layer.pool.clone()
    expected = layer.bind(reference, layer.pool)(projected.clone(), batch)
    layer.pool[4] = before[4]
    batch = replace(batch, tentative=torch.tensor([1, 0], dtype=torch.int32))
    for kernels in cpu, reference:
        pool = before.clone()
        out = layer.bind(kernels, pool)(projected.clone(), batch)
        assert_close(out, expected, atol=2e-5, rtol=2e-5)
        assert_close(pool, layer.pool, atol=1e-5, rtol=1e-5)


def test_saturated_gates_match_the_reference(cpu, reference, make_batch):
    layer, batch = Layer(1, 1, 8, 8, 4), make_batch([4], [1])
    projected = torch.randn(4, layer.width)
    projected[:, -2:] = torch.tensor([[200, 200], [200, -200], [-200, -200], [200, 30]])
    expected = layer.bind(reference, layer.pool.clone())(projected.clone(), batch)
    assert_close(layer.bind(cpu, layer.pool)(projected, batch), expected, atol=2e-5, rtol=2e-5)


def test_garbage_in_one_sequence_leaves_the_others_alone(cpu, make_batch):
    layer, batch = Layer(2, 2, 6, 10, 4), make_batch([40, 3], [0, 0], slots=[0, 1])
    gdn, projected = layer.bind(cpu, layer.pool), torch.randn(43, layer.width)
    clean = gdn(projected.clone(), batch)
    projected[:20], projected[20:40] = torch.inf, torch.nan
    assert torch.equal(gdn(projected, batch)[40:], clean[40:])


@pytest.mark.parametrize("fault", [{"slots": [SLOTS]}, {"slots": [-1]}, {"captures": {1: SLOTS}}])
def test_a_slot_outside_the_pool_is_refused(cpu, make_batch, fault):
    layer = Layer(1, 1, 4, 4, 4)
    before = layer.pool.clone()
    with pytest.raises(IndexError, match="do not fit"):
        layer.bind(cpu, layer.pool)(torch.ones(2, layer.width), make_batch([2], [0], **fault))
    assert torch.equal(layer.pool, before)
