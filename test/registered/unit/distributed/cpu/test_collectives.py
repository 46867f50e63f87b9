"""The collectives within a host, between real processes."""

import random
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from devtools.rigs.collective_checks import (
    check_all_gather,
    check_all_reduce,
    check_all_to_all,
    run_world,
    terms,
)
from devtools.rigs.forks import FORK
from runtime.distributed.cpu import shared_memory_group
from runtime.distributed.cpu.exchange import PIECE_BYTES, SPLIT_BYTES, lane_bytes
from runtime.distributed.cpu.primitives import NO_FUTEX, futex_call

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def around(*edges):
    return [edge + step for edge in edges for step in (-1, 0, 1)]


def test_the_order_of_addition_shows_in_the_test_data():
    rows = terms(0, 3, 100)
    assert not torch.equal(sum(rows), sum(rows.flip(0)))


@pytest.mark.parametrize("size", [1, 2, 3, 5])
def test_collectives_are_exact_on_both_sides_of_every_boundary(size):
    def body(world):
        for count in around(1, SPLIT_BYTES // 4, PIECE_BYTES // 4, 3 * PIECE_BYTES // 4):
            check_all_reduce(world, range(size), count, count)
        for nbytes in around(1, PIECE_BYTES, 3 * PIECE_BYTES):
            check_all_gather(world, range(size), nbytes, nbytes)
        lane = lane_bytes(max(size, 2))
        for seed in range(12):
            check_all_to_all(world, seed, around(1, lane, 3 * lane))
            check_all_to_all(world, seed, [0, 0, 0, 2 * lane + 5])
        check_all_to_all(world, 0, [0])

    run_world(size, body)


@pytest.mark.parametrize("size", [1, 2])
def test_all_gather_gives_a_new_tensor_for_any_dtype_and_strides(size):
    def body(world):
        for dtype in (torch.int64, torch.bfloat16, torch.bool):
            whole = (torch.arange(size * 12).view(size, 3, 4) % 5).to(dtype)
            for view in (whole, whole.transpose(1, 2), whole[:, 1, 2], whole[:, :0]):
                gathered = world.group(range(size)).all_gather(view[world.rank])
                assert gathered.dtype is dtype
                assert torch.equal(gathered, view)
                assert gathered.data_ptr() != whole.data_ptr()

    run_world(size, body)


@pytest.mark.parametrize(("size", "call"), [(2, futex_call()), (3, NO_FUTEX), (5, futex_call())])
def test_thousands_of_mixed_collectives_survive_a_straggler(size, call, monkeypatch):
    monkeypatch.setattr(shared_memory_group, "futex_call", lambda: call)

    def body(world):
        stage = range(2) if world.rank < 2 else range(2, size)
        draw = random.Random(size)
        for step in range(2000):
            if draw.randrange(size * 40) == world.rank:
                time.sleep(random.choice([0.0001, 0.002, 0.004]))
            members = draw.choice([stage, range(size)])
            (count,) = draw.choices([0, 1, 577, 1024, PIECE_BYTES // 3], [5, 30, 30, 30, 1])
            if (kind := draw.random()) < 0.6:
                check_all_reduce(world, members, step, count)
            elif kind < 0.9:
                check_all_gather(world, members, step, count)
            else:
                check_all_to_all(world, step, [0, count])

    run_world(size, body)


@pytest.mark.parametrize("size", [2, 5])
def test_a_fast_rank_does_not_overwrite_what_a_slow_one_still_reads(size):
    def body(world):
        # Nothing comes between the calls, so a rank is writing while the others are reading.
        rows = terms(0, size, 2000 * 256).view(size, 2000, 256)
        mine, group = rows[world.rank].clone(), world.group(range(size))
        for x in mine.unbind():
            group.all_reduce(x)
        assert torch.equal(mine, sum(rows))

    run_world(size, body)


@linux_only
@pytest.mark.skipif(futex_call() == NO_FUTEX, reason="no futex on this machine")
def test_a_waiting_rank_falls_asleep_and_lets_its_other_threads_run():
    go = FORK.Event()

    def release_once_asleep(thread):
        # The fields are the system call's number, then its arguments: the address comes first.
        state = Path(f"/proc/self/task/{thread}/syscall")
        while not (
            (fields := state.read_text().split())[0] == str(futex_call())
            and any(int(fields[1], 16) in mapping for mapping in shared_mappings())
        ):
            time.sleep(0.001)
        go.set()

    def shared_mappings():
        lines = map(str.split, Path("/proc/self/maps").read_text().splitlines())
        spans = [line[0].split("-") for line in lines if line[1] == "rw-s"]
        return [range(int(start, 16), int(stop, 16)) for start, stop in spans]

    def body(world):
        if world.rank == 0:
            threading.Thread(target=release_once_asleep, args=(threading.get_native_id(),)).start()
        else:
            go.wait()
        check_all_reduce(world, range(2), 0, 8)

    run_world(2, body)


def test_asking_for_a_range_again_gives_the_same_group():
    def body(world):
        alone = range(world.rank, world.rank + 1)
        for members in (alone, range(2) if world.rank < 2 else alone, range(3)):
            assert world.group(members) is world.group(members)
            assert world.group(members).size == len(members)

    run_world(3, body)


def test_bad_arguments_are_refused_and_leave_the_world_usable():
    def body(world):
        group, other = world.group(range(2)), 1 - world.rank
        send, receive = torch.zeros(2, 8, dtype=torch.uint8)
        for x in (torch.zeros(4).double(), torch.zeros(4)[::2], torch.zeros(4, device="meta")):
            with pytest.raises(ValueError, match="contiguous float32"):
                group.all_reduce(x)
        for members in (range(other, other + 1), range(3), range(-1, 2), range(1, -1, -1)):
            with pytest.raises(ValueError, match="not a run"):
                world.group(members)
        for rank in (world.rank, 2):
            with pytest.raises(ValueError, match="no link"):
                world.send(send, rank)
        for counts in ([4, 5], [-1, 4], [8]):
            with pytest.raises(ValueError, match="does not cut"):
                world.all_to_all(send, [4, 4], receive, counts)
        with pytest.raises(ValueError, match="uint8"):
            world.all_to_all(send.float(), [4, 4], receive, [4, 4])
        with pytest.raises(ValueError, match="overlap"):
            world.all_to_all(send, [2, 2], send[3:], [2, 2])
        with pytest.raises(ValueError, match="rank 0 sends 4 bytes to rank 1, which expects 3"):
            world.all_to_all(send, [4, 4], receive, [4 - world.rank, 4])
        world.all_to_all(send, [2, 2], send[4:], [2, 2])
        check_all_to_all(world, 0, [5])

    run_world(2, body)
