"""What the transport takes of a host: ports, shared memory, threads and compiling."""

import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from numba.core import caching

from devtools.rigs.collective_checks import (
    check_all_gather,
    check_all_reduce,
    check_all_to_all,
    run_world,
)
from devtools.rigs.forks import FORK, run_processes
from runtime.distributed.cpu import exchange
from runtime.distributed.cpu.compiler import compile_call, compiled
from runtime.distributed.cpu.exchange import PIECE_BYTES
from runtime.distributed.world import World, precompile
from runtime.errors import BootError

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def segments():
    """The open files of this process that are as large as some group's segment."""
    sizes = {exchange.segment_bytes(size) for size in range(2, 6)}
    paths = [path for path in Path("/proc/self/fd").iterdir() if path.exists()]
    return [status for status in map(Path.stat, paths) if status.st_size in sizes]


def test_the_ranks_of_one_host_connect_only_on_loopback_and_do_not_listen():
    inherited = {link.laddr for link in psutil.Process().net_connections("inet")}

    def body(world):
        own = [
            link for link in psutil.Process().net_connections("inet") if link.laddr not in inherited
        ]
        assert {link.laddr.ip for link in own} == {"127.0.0.1"}
        assert psutil.CONN_LISTEN not in [link.status for link in own]

    run_world(3, body)


@linux_only
def test_segments_are_private_reserved_and_have_no_name_to_outlive_a_kill(folder):
    checked = FORK.Barrier(4)

    def body(rank):
        world = World(rank, 4, folder)
        world.group(range(2) if rank < 2 else range(2, 4))
        assert len(segments()) == 2
        for status in segments():
            assert status.st_nlink == 0
            assert status.st_mode & 0o077 == 0
            assert status.st_blocks * 512 >= status.st_size
        checked.wait()
        os.kill(os.getpid(), signal.SIGKILL)

    run_processes(4, body, exit_code=-signal.SIGKILL)
    assert not any(path.is_socket() for path in folder.iterdir())


def test_too_little_shared_memory_stops_every_rank_with_one_line(folder):
    def body(rank):
        resource.setrlimit(resource.RLIMIT_FSIZE, (PIECE_BYTES, PIECE_BYTES))
        with pytest.raises(BootError, match=r"^cannot reserve .* shared memory .*--shm-size\)$"):
            World(rank, 3, folder)

    run_processes(3, body)


def test_twelve_ranks_fit_in_the_shared_memory_of_a_default_container():
    # At worst, the world and both layouts each put every rank in a different group.
    assert sum(12 // size * exchange.segment_bytes(size) for size in (2, 3, 12)) < 64 << 20


def test_a_world_of_one_starts_nothing(folder):
    def body(rank):
        process = psutil.Process()
        before = process.num_threads(), process.num_fds()
        world = World(rank, 1, folder)
        check_all_reduce(world, range(world.size), 0, 1)
        assert (process.num_threads(), process.num_fds()) == before
        assert not any(folder.iterdir())

    run_processes(1, body)


def test_forked_ranks_compile_nothing():
    def body(world):
        check_all_gather(world, range(2), 0, 8)
        check_all_to_all(world, 0, [8])
        check_all_reduce(world, range(world.size), 0, 1)
        assert [len(kernel.signatures) for kernel in kernels] == [1, 1, 1]

    kernels = exchange.all_reduce, exchange.all_gather, exchange.all_to_all
    precompile()
    assert all(kernel.signatures for kernel in kernels)
    run_world(2, body)


def test_importing_and_precompiling_start_no_thread():
    script = (
        "import psutil, torch; before = psutil.Process().num_threads();"
        "from runtime.distributed.world import precompile; precompile();"
        "assert psutil.Process().num_threads() == before"
    )
    subprocess.run([sys.executable, "-c", script], check=True, cwd=Path(__file__).parents[5])


def test_compiling_needs_no_writable_folder(monkeypatch):
    def refuse(locator):
        raise PermissionError("read-only file system")

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    assert compiled(lambda x: x + 1)(1) == 2
    assert compile_call(lambda a, b, c, d, e, f, g: a + g).ctypes(*range(7)) == 6


@pytest.mark.soak
def test_editing_a_primitive_recompiles_the_functions_that_use_it(tmp_path):
    package = tmp_path / "runtime" / "distributed" / "cpu"
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(exchange.__file__).parents[2], package.parents[1], ignore=ignore)
    script = (
        "from runtime.distributed.cpu.exchange import _share; _share(1, 1, 0);"
        "print(len(_share.stats.cache_hits))"
    )

    def hits():
        return int(subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path))

    assert [hits(), hits()] == [0, 1]
    with (package / "primitives.py").open("a") as source:
        source.write("EDITED = True\n")
    assert hits() == 0
