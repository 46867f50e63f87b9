"""`launch_server`, with ranks that add the CPU time of each call to a file, by its kind."""

import ctypes
import os
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

PARTS = ["weights", "attention", "GDN", "norms", "collectives, waiting, copies", "sampling"]
TALLY_FILE = "BUDGET_TALLY"

_WEIGHTS, _ATTENTION, _GDN, _NORMS, _COLLECTIVES, _SAMPLING = range(len(PARTS))
_MODULES = {
    "linear": _WEIGHTS,
    "experts": _WEIGHTS,
    "attention": _ATTENTION,
    "rope": _ATTENTION,
    "gdn": _GDN,
    "norm": _NORMS,
}


def _run_node() -> NoReturn:
    # The launcher, which runs this module too, must stay without torch and numba.
    import numba
    import numpy as np

    from launcher.worker.node import run_node
    from launcher.worker.rank import run_rank
    from runtime.devices import tape
    from runtime.distributed.cpu.shared_memory_group import SharedMemoryGroup
    from runtime.executor.sampling.sampler import Sampler
    from runtime.kernels.cpu import jit, thread_pool

    kinds: dict[int, int] = {}  # by a kernel's address
    build = jit._cached

    def build_and_note(function: Any, *args: Any, **options: Any) -> Any:
        built = build(function, *args, **options)
        module = function.__module__.removeprefix("runtime.kernels.cpu.").split(".")[0]
        if module in _MODULES:
            kinds[built.address] = _MODULES[module]
        return built

    jit._cached = build_and_note

    read_clock, thread_clock = ctypes.CDLL(None).clock_gettime, time.CLOCK_THREAD_CPUTIME_ID
    read_clock.argtypes = ctypes.c_int, ctypes.c_void_p
    call_at = tape.call_at

    @numba.njit("int64(int64[:, ::1], int64[::1], float64[::1])", nogil=True)
    def play(table: np.ndarray, kinds: np.ndarray, tally: np.ndarray) -> int:
        clock, before = np.zeros(2, np.int64), 0.0
        for at in range(-1, len(table)):
            if at >= 0 and call_at(table.ctypes.data + at * table.strides[0]):
                return at
            read_clock(thread_clock, clock.ctypes.data)
            now = clock[0] + clock[1] * 1e-9
            if at >= 0:
                tally[kinds[at]] += now - before
            before = now
        return len(table)

    def run(job: Any, hardware: Any, rank: int) -> None:
        tally = np.asarray(np.memmap(os.environ[TALLY_FILE], np.float64)).reshape(-1, len(PARTS))
        own, tables = tally[rank], {}

        def play_timed(table: np.ndarray) -> int:
            if id(table) not in tables:  # a thread pool's calls name their kernel in the third word
                tables[id(table)] = np.array([kinds.get(row[2], _COLLECTIVES) for row in table])
            return play(table, tables[id(table)], own)

        def time_method(cls: type, name: str, kind_of: Callable[..., int | None]) -> None:
            method = getattr(cls, name)

            def timed(self: object, *args: Any, **kwargs: Any) -> Any:
                if (kind := kind_of(*args)) is None:
                    return method(self, *args, **kwargs)
                began = time.thread_time() - sum(own.tolist())  # less the timed calls within
                result = method(self, *args, **kwargs)
                own[kind] += time.thread_time() - sum(own.tolist()) - began
                return result

            setattr(cls, name, timed)

        tape.player = lambda: play_timed  # type: ignore[assignment]
        time_method(thread_pool.ThreadPool, "run", lambda kernel, *_: kinds.get(kernel))
        time_method(Sampler, "sample", lambda *_: _SAMPLING)
        for name in "all_reduce", "all_gather", "all_to_all":
            time_method(SharedMemoryGroup, name, lambda *_: _COLLECTIVES)
        run_rank(job, hardware, rank)

    run_node(run)


if __name__ == "__main__":
    if not sys.argv[1:]:
        _run_node()
    from launcher.config.parser import parse_config
    from launcher.serve.server import serve

    serve(parse_config(sys.argv[1:]), "devtools.bench.budget_server")
