"""What the tests of the transport share: worlds of real processes, and data that shows a fault."""

import random
import socket
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from pathlib import Path

import torch
from torch import Tensor

from devtools.rigs.forks import FORK, run_processes
from runtime.distributed.network import Network
from runtime.distributed.world import World

LOOPBACK = "127.0.0.1"

_PERIOD = 4099  # a prime, so a misplaced piece still shows


def run_world(size: int, body: Callable[[World], object]) -> None:
    """On one host."""
    _run((0,) * size, lambda rank: None, body)


def run_hosts(
    hosts: tuple[int, ...],
    dtype: str,
    body: Callable[[World], object],
    address: Callable[[int], str] = lambda host: LOOPBACK,
) -> None:
    """`hosts` are those of each rank. They are groups of processes on loopback."""
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]

    def network(rank: int) -> Network:
        return Network(hosts, address(hosts[rank]), address(0), port, dtype, "secret")

    _run(hosts, network, body)


def _run(
    hosts: tuple[int, ...],
    network: Callable[[int], Network | None],
    body: Callable[[World], object],
) -> None:
    done = FORK.Barrier(len(hosts))

    def main(rank: int) -> None:
        world = World(rank, len(hosts), Path(folders[hosts[rank]]), network(rank))
        body(world)
        done.wait()
        world.close()

    with ExitStack() as stack:
        folders = {host: stack.enter_context(tempfile.TemporaryDirectory()) for host in set(hosts)}
        run_processes(len(hosts), main)


def terms(seed: int, members: int, count: int) -> Tensor:
    """[members, count], of magnitudes so mixed that the order of addition shows in the bits."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(members, min(count, _PERIOD), generator=generator)
    # Repeating is cheaper than drawing.
    return (values * (values * 4).exp()).repeat(1, count // _PERIOD + 1)[:, :count]


def noise(seed: int, nbytes: int) -> Tensor:
    words = torch.randint(
        1 << 62, (nbytes // 8 + 1,), generator=torch.Generator().manual_seed(seed)
    )
    return words.view(torch.uint8)[:nbytes]


def check_all_reduce(
    world: World,
    members: range,
    seed: int,
    count: int,
    add_up: Callable[[Tensor], Tensor | int] = sum,
) -> None:
    """`add_up` gives the exact result from the members' rows."""
    rows, guard = terms(seed, len(members), count), torch.ones(1)
    padded = torch.cat([guard, rows[members.index(world.rank)], guard])
    world.group(members).all_reduce(padded[1:-1])
    assert torch.equal(padded, torch.cat([guard, torch.as_tensor(add_up(rows)), guard]))


def check_all_gather(world: World, members: range, seed: int, nbytes: int) -> None:
    rows = noise(seed, len(members) * nbytes).view(len(members), nbytes)
    assert torch.equal(world.group(members).all_gather(rows[members.index(world.rank)]), rows)


def check_all_to_all(world: World, seed: int, choices: Sequence[int]) -> None:
    """Each pair of ranks exchanges one of `choices` bytes."""
    me, ranks, draw = world.rank, range(world.size), random.Random(seed)
    counts = [[draw.choice(choices) for _ in ranks] for _ in ranks]

    def part(sender: int, receiver: int) -> Tensor:
        return noise(hash((seed, sender, receiver)), counts[sender][receiver])

    spare = torch.zeros(64, dtype=torch.uint8)
    send = torch.cat([*(part(me, peer) for peer in ranks), spare + 1])
    expected = torch.cat([*(part(peer, me) for peer in ranks), spare])
    receive = torch.zeros_like(expected)
    world.all_to_all(send, counts[me], receive, [row[me] for row in counts])
    assert torch.equal(receive, expected)
