"""The host's graphs."""

from dataclasses import replace
from functools import partial

import pytest
import torch
from numba.core import caching
from torch.testing import assert_close

from runtime.devices import tape
from runtime.devices.cpu import CpuDevice
from runtime.kernels.interface import AttentionParams
from runtime.kernels.matrix import Matrix


class Step:
    """Kernels and torch's operations of each kind, on inputs at fixed addresses."""

    def __init__(self, kernels, batch):
        torch.manual_seed(1)
        self.x, self.batch, self.runs, self.addresses = torch.zeros(2, 24), batch, 0, set()
        self.cache = torch.zeros(2, 2, 1, 4, 8)
        self.norm = kernels.norm(torch.ones(24), 1e-6)
        self.project = kernels.linear(Matrix(torch.randn(24, 24)))
        self.mix = kernels.attention(AttentionParams(1, False, None, None, 1e-6), *self.cache)
        self.out = kernels.linear(Matrix(torch.randn(24, 8)))

    def __call__(self):
        self.runs += 1
        angles = self.batch.past[:, None] * torch.ones(4)
        batch = replace(self.batch, cos=angles.cos(), sin=angles.sin())
        residual, update = self.x * 2, None
        for layer in range(20):
            x = self.norm(residual, update)
            update = self.out(self.mix(self.project(x), batch))
            if layer % 2:
                update = torch.zeros_like(update)
                update[:, 3:].add_(x[:, 3:])
            self.addresses |= {x.data_ptr(), update.data_ptr()}
        return torch.empty_like(residual).copy_(residual.add_(update))


@pytest.fixture
def batch(make_batch):
    return make_batch([1, 1], [0, 0], pages=[[0], [1]])


def test_a_replay_gives_the_bits_of_a_run_without_running_the_step(cpu, batch):
    device, steps = CpuDevice(), [Step(cpu, batch) for _ in range(3)]
    *graphs, eager = [*map(device.capture, steps[:2]), steps[2]]
    for past in range(4):
        batch.past[:], x = past, torch.randn(2, 24)
        for step in steps:
            step.x.copy_(x)
        expected = eager()
        for graph, step in zip(graphs, steps, strict=False):
            assert torch.equal(graph(), expected)
            assert torch.equal(step.cache, eager.cache)
    assert [step.runs for step in steps] == [1, 1, 4]
    assert len(steps[0].addresses | steps[1].addresses) <= 8, "temporaries are not reused"


def test_a_replay_refuses_what_a_run_would(cpu, batch):
    graph = CpuDevice().capture(Step(cpu, batch))
    expected = graph().clone()
    batch.pages[1] = 2
    with pytest.raises(IndexError, match="do not fit this KV cache"):
        graph()
    batch.pages[1] = 1
    assert_close(graph(), expected)


def test_a_step_that_reads_a_tensor_on_the_host_cannot_be_recorded():
    x = torch.ones(1)
    with pytest.raises(TypeError, match="cannot be replayed"):
        CpuDevice().capture(lambda: x * x.item())()


def test_a_replay_needs_no_folder_to_keep_its_compiled_code_in(monkeypatch):
    def refuse(locator):
        raise PermissionError("read-only file system")

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    for name in "player", "_combiner":  # as in a process that has not compiled them yet
        monkeypatch.setattr(tape, name, getattr(tape, name).__wrapped__)
    x = torch.zeros(3)
    graph = CpuDevice().capture(partial(x.add_, torch.ones(3)))
    assert [graph().sum() for _ in range(2)] == [3, 6]
