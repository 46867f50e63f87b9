"""The residual stream reaches the next stage finite, whatever carries it."""

import pytest
import torch

from devtools.emulator.device import LateDevice
from devtools.rigs.collective_checks import run_hosts, run_world
from runtime.distributed.gpu.nccl import NcclTransport
from runtime.distributed.gpu.staged import StagedTransport

RESIDUAL = torch.tensor([[1.2345678, -65_520.0, 3e5, -1e30, 1e-10]])


def pass_on(transport, dtype):
    if transport.rank == 0:
        transport.send(RESIDUAL.clone(), 1)
    else:
        transport.receive(arrival := torch.zeros_like(RESIDUAL), 0)
        expected = RESIDUAL if dtype == "float32" else RESIDUAL.bfloat16().float()
        assert torch.equal(arrival, expected), arrival


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_nccl_carries_values_beyond_float16(dtype, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")

    def body(world):
        stages, activations = [range(1), range(1, 2)], getattr(torch, dtype)
        transport = NcclTransport(world.store(), world.rank, 2, stages, activations, "gloo")
        pass_on(transport, dtype)
        transport.before_replay()  # which waits for the send

    run_world(2, body)


def test_so_do_the_hosts_of_a_float16_model_on_cpus_or_shared_cards():
    def body(world):
        pass_on(world, "float16")
        pass_on(StagedTransport(world, LateDevice(0, lambda _: None), 64), "float16")

    run_hosts((0, 1), "float16", body)
