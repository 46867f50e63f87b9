"""The tensor transport between hosts, which are groups of real processes on loopback."""

import random
import socket
import threading
import time
from functools import partial
from itertools import combinations

import pytest
import torch

from devtools.rigs.collective_checks import (
    LOOPBACK,
    check_all_gather,
    check_all_reduce,
    check_all_to_all,
    noise,
    run_hosts,
    terms,
)
from runtime.devices.cpu import CpuDevice
from runtime.distributed.cpu.cross_host import BUFFER_FLOATS, SPLIT_FLOATS, STEP_FLOATS
from runtime.distributed.network import Network
from runtime.distributed.world import World
from runtime.errors import BootError

PAIR, LOPSIDED, THREE = (0, 1), (0, 0, 1), (0, 0, 1, 1, 2)


def on_the_wire(x, dtype):
    return x if dtype == "float32" else x.bfloat16().float()


def expected_sum(rows, hosts, dtype):
    sums = [
        sum(row for row, host in zip(rows, hosts, strict=True) if host == each)
        for each in dict.fromkeys(hosts)
    ]
    if len(sums) == 1:
        return sums[0]
    total = sum(on_the_wire(each, dtype) for each in sums)
    return total if len(sums) == 2 else on_the_wire(total, dtype)


def check_sum(world, members, hosts, dtype, seed, count):
    add_up = partial(expected_sum, hosts=hosts[members.start : members.stop], dtype=dtype)
    check_all_reduce(world, members, seed, count, add_up)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("hosts", [PAIR, LOPSIDED, THREE])
def test_collectives_are_exact_on_both_sides_of_every_boundary(hosts, dtype):
    def body(world):
        everyone = range(world.size)
        for edge in (1, SPLIT_FLOATS, STEP_FLOATS, BUFFER_FLOATS):
            for count in (edge - 1, edge, edge + 1):
                check_sum(world, everyone, hosts, dtype, count, count)
        for nbytes in (0, 1, 300_001):
            check_all_gather(world, everyone, nbytes, nbytes)
        for seed in range(6):
            check_all_to_all(world, seed, [0, 1, 300_001])

    run_hosts(hosts, dtype, body)


def test_every_run_of_ranks_is_a_group_and_groups_mix_under_a_straggler():
    runs = [range(start, stop) for start, stop in combinations(range(len(THREE) + 1), 2)]

    def body(world):
        draw = random.Random(0)
        for step, members in enumerate(runs * 30):
            if draw.randrange(150) == world.rank:
                time.sleep(0.004)
            count, kind = draw.choice([0, 1, 577, 2 * SPLIT_FLOATS]), draw.random()
            if kind < 0.1:
                check_all_to_all(world, step, [0, count])
            elif world.rank in members and kind < 0.7:
                check_sum(world, members, THREE, "bfloat16", step, count)
            elif world.rank in members:
                check_all_gather(world, members, step, count)

    run_hosts(THREE, "bfloat16", body)


def test_more_than_the_sockets_hold_goes_both_ways_at_once():
    def body(world):
        other, nbytes = 1 - world.rank, 16 << 20
        for seed in range(2):
            world.send(noise(2 * seed + world.rank, nbytes), other)
        check_all_to_all(world, 0, [nbytes])  # which overtakes those messages
        check_all_gather(world, range(2), 0, nbytes)
        for seed in range(2):
            world.receive(out := torch.empty(nbytes, dtype=torch.uint8), other)
            assert torch.equal(out, noise(2 * seed + other, nbytes))

    run_hosts(PAIR, "bfloat16", body)


def test_sixteen_bits_round_to_nearest_keep_their_range_and_reach_near_and_far_alike():
    ties = [1 + 2**-8, 1 + 3 * 2**-8, 1 + 2**-8 + 2**-20, -1 - 3 * 2**-9]
    # Rounding by an unchecked carry would turn these NaNs into an infinity and a zero.
    nans = torch.tensor([0x7F800001, -1], dtype=torch.int32).view(torch.float32)
    x = torch.cat([torch.tensor([*ties, 1e6, -1e30, torch.inf]), nans])

    def same(a, b):
        assert ((a == b) | (a.isnan() & b.isnan())).all()

    def body(world):
        if world.rank == 1:
            world.send(x, 0)
            world.send(x, 2)
        else:
            world.receive(out := torch.empty_like(x), 1)
            same(out, x.bfloat16().float())
        total = x.clone() if world.rank == 2 else torch.zeros_like(x)
        world.group(range(3)).all_reduce(total)
        same(total, x.bfloat16().float())

    run_hosts(LOPSIDED, "float16", body)


def test_calls_that_disagree_are_refused():
    def body(world):
        send, receive = torch.zeros(2, 8, dtype=torch.uint8)
        with pytest.raises(ValueError, match="rank 0 sends 4 bytes to rank 1, which expects 3"):
            world.all_to_all(send, [4, 4], receive, [4 - world.rank, 4])
        with pytest.raises(ValueError, match="contiguous float32"):
            world.group(range(2)).all_reduce(torch.zeros(4)[::2])
        check_all_to_all(world, 0, [5])
        if world.rank == 0:
            world.send(send, 1)
            return
        with pytest.raises(ValueError, match="rank 0 sent 8 bytes, not 7"):
            world.receive(receive[:7], 0)
        with pytest.raises(ConnectionError, match="lost the connection"):
            world.receive(receive, 0)

    run_hosts(PAIR, "float32", body)


@pytest.mark.parametrize("count", [1, 4 * BUFFER_FLOATS])
def test_a_peer_that_vanishes_is_an_error_then_and_ever_after(count):
    def body(world):
        if world.rank == 1:
            return world.close()
        group, x = world.group(range(2)), torch.ones(count)
        for call in (group.all_reduce, group.all_gather, lambda x: world.receive(x, 1)):
            with pytest.raises(ConnectionError, match="lost the connection"):
                call(x)

    run_hosts(PAIR, "float32", body)


def test_a_rank_that_lost_a_peer_does_not_wake_its_neighbour_with_other_data():
    def body(world):
        everyone, neighbours = world.group(range(3)), range(2)
        if world.rank == 2:
            world.close()
        elif world.rank == 1:
            threading.Thread(target=everyone.all_reduce, args=(torch.ones(4),), daemon=True).start()
        else:
            for group in (everyone, world.group(neighbours)):
                with pytest.raises(ConnectionError, match="lost the connection"):
                    group.all_reduce(torch.ones(4))

    run_hosts(LOPSIDED, "float32", body)


def test_a_network_that_cannot_be_is_refused(tmp_path):
    with pytest.raises(ValueError, match="consecutive"):
        Network((0, 1, 0), LOOPBACK, LOOPBACK, 1, "float32")
    with pytest.raises(ValueError, match="cannot travel as int8"):
        Network(PAIR, LOOPBACK, LOOPBACK, 1, "int8")
    with socket.create_server((LOOPBACK, 0)) as taken:
        network = Network(PAIR, LOOPBACK, LOOPBACK, taken.getsockname()[1], "float32")
        with pytest.raises(ValueError, match="places 2 ranks, not 3"):
            World(0, 3, tmp_path, network)
        with pytest.raises(BootError, match=r"cannot listen .* on 127.0.0.1:\d+ .*in use"):
            World(0, 2, tmp_path, network)


def test_a_graph_replays_collectives_within_and_between_hosts():
    def body(world):
        x, device = torch.zeros(100), CpuDevice()

        def step(group):
            total = x.clone()
            group.all_reduce(total)
            return group.all_gather(total)

        for members in range(3), range(2):
            if world.rank in members:
                graph = device.capture(partial(step, world.group(members)))
                for seed in range(3):
                    rows = terms(seed, len(members), 100)
                    x.copy_(rows[world.rank])
                    assert torch.equal(graph(), sum(rows).expand_as(rows))

    run_hosts(LOPSIDED, "float32", body)
