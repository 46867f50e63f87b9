"""Messages from one rank to another, between real processes."""

import time
import weakref
from datetime import timedelta

import pytest
import torch

from devtools.rigs.collective_checks import noise, run_world
from devtools.rigs.forks import FORK, run_processes
from runtime.distributed.cpu import gloo_p2p
from runtime.distributed.world import World


def test_sends_return_before_the_receiver_is_ready_and_arrive_in_order():
    lengths = [16 << 20, 1, 0, 4096, 1 << 20]
    sent, received = FORK.Event(), FORK.Event()

    def body(world):
        if world.rank == 0:
            for seed, nbytes in enumerate(lengths):
                for peer in (1, 2):
                    world.send(noise(seed * 3 + peer, nbytes), peer)
            sent.set()
            received.wait()  # so the bytes travel with no further call from the sender
            return
        sent.wait()
        for seed, nbytes in enumerate(lengths):
            out = torch.empty(nbytes, dtype=torch.uint8)
            world.receive(out, 0)
            assert torch.equal(out, noise(seed * 3 + world.rank, nbytes))
        if world.rank == 2:
            received.set()

    run_world(3, body)


def test_a_pipeline_with_a_slow_last_stage_holds_a_bounded_number_of_sends():
    def body(world):
        buffers = []
        for step in range(100):
            array = torch.full((256,), float(step)).numpy().copy()
            buffers.append(weakref.ref(array))
            x = torch.from_numpy(array)
            if world.rank > 0:
                world.receive(x.zero_(), world.rank - 1)
            if world.rank < 2:
                world.send(x.add_(1), world.rank + 1)
            else:
                time.sleep(0.02 * (step % 50 == 0))
                assert (x == step + 2).all()
        assert sum(buffer() is not None for buffer in buffers) <= world.size + 2

    run_world(3, body)


def test_close_ends_even_if_a_send_is_never_received(folder, monkeypatch):
    monkeypatch.setattr(gloo_p2p, "_CLOSING_GRACE", timedelta(seconds=0.05))
    closed = FORK.Event()

    def body(rank):
        world = World(rank, 2, folder)
        if rank == 0:
            world.send(torch.ones(8 << 20), 1)
            world.close()
            closed.set()
        closed.wait()
        world.close()
        with pytest.raises(ValueError, match="closed"):
            world.send(torch.ones(4), 1 - rank)

    run_processes(2, body)
