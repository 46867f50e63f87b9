"""The threads of one rank, and how a kernel is run on them.

A kernel is `kernel(job, scratch) -> status`. Every thread that joins a job runs the same kernel
with scratch memory of its own, and `claim`s numbered items of work until none is left. The
caller waits only for threads that have joined, so one that is asleep or descheduled delays nothing.
"""

import os
import threading
import weakref
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from runtime.devices.tape import recording
from runtime.kernels.cpu.jit import compile_call, compile_entry, compiled
from runtime.kernels.cpu.simd import pointer
from runtime.kernels.cpu.simd.system import (
    atomic_add,
    atomic_load,
    atomic_swap,
    call_kernel,
    read_byte,
    write_byte,
    yield_core,
)
from runtime.kernels.cpu.target import CACHE_LINE


class KernelArgs(NamedTuple):
    """The arguments of one kernel call, at the start of a thread pool's control block. What an
    operation does not need is 0."""

    constants: int  # address of the operation's record
    source: int
    target: int
    rows: int
    extra: int
    threads: int


# The other int64 words of the control block. Those that threads contend for have a line each.
_THREADS, _KERNEL, _SCRATCH, _SCRATCH_BYTES = 5, 6, 8, 9
_GENERATION = 16  # odd while a job is open
_NEXT_ITEM = 24
_JOINED = 32
_WORKERS = 40
_ASLEEP, _PIPE_OUT, _PIPE_IN, _TOKEN, _WORKER_WORDS = 0, 1, 2, 3, 8

_STOPPED = -2
_POLLS = 2000  # about a millisecond: longer than the gaps within a step


class ThreadPool:
    """The threads on which one CPU rank runs its kernels. Call it from one thread at a time."""

    def __init__(self, threads: int) -> None:
        if threads < 1:
            raise ValueError(f"a rank needs at least one thread, not {threads}")
        self._threads = threads
        self._control = torch.zeros(_WORKERS + threads * _WORKER_WORDS, dtype=torch.int64)
        self._control[_THREADS] = threads
        self._scratch = torch.empty(threads, 0, dtype=torch.uint8)
        self._job = self._control.data_ptr()
        self._launch, serve = entries()

        running, pipes = [], []
        for worker in range(1, threads):
            pipes.append(os.pipe())
            words = self._control[_WORKERS + worker * _WORKER_WORDS :]
            words[_PIPE_OUT], words[_PIPE_IN] = pipes[-1]
            running.append(threading.Thread(target=serve, args=(self._job, worker), daemon=True))
            running[-1].start()
        weakref.finalize(self, _stop_workers, self._control, running, pipes)

    def run(self, kernel: int, *job: int, error_message: str = "") -> None:
        """Run a kernel on `KernelArgs` less `threads`. If it rejects them, raise IndexError."""
        if self._launch.ctypes(self._job, kernel, *job):
            raise IndexError(error_message)
        if (tape := recording()) is not None:
            call = self._launch.address, self._job, kernel, *job
            tape.note_call(*call, error_message=error_message)

    def reserve(self, **float_counts: int) -> dict[str, int]:
        """Make room for these float32 arrays in each thread's scratch; returns byte offsets.

        All operations share the scratch, so it keeps nothing from one call to the next.
        """
        offsets, size = {}, 0
        for name, count in float_counts.items():
            offsets[name] = size
            size += round_up(4 * count, CACHE_LINE)
        if size > self._scratch.shape[1]:
            self._scratch = torch.zeros(self._threads, size, dtype=torch.uint8)
            self._control[_SCRATCH] = self._scratch.data_ptr()
            self._control[_SCRATCH_BYTES] = size
        return offsets


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple


@compiled
def claim(job: int) -> int:
    """Take the next item of work: 0, 1, 2 and so on, each given to one thread."""
    return atomic_add(pointer(job, "int64") + _NEXT_ITEM, 1)


@cache
def entries() -> tuple[Any, Callable[..., int]]:
    return compile_call(_launch), compile_entry(_serve)


def _launch(
    job: int, kernel: int, constants: int, source: int, target: int, rows: int, extra: int
) -> int:
    control = pointer(job, "int64")
    control[0], control[1], control[2] = constants, source, target
    control[3], control[4] = rows, extra
    control[_KERNEL], control[_NEXT_ITEM] = kernel, 0
    atomic_add(control + _GENERATION, 1)
    for worker in range(1, control[_THREADS]):
        words = control + _WORKERS + worker * _WORKER_WORDS
        if atomic_load(words + _ASLEEP) and atomic_swap(words + _ASLEEP, 0):
            write_byte(words[_PIPE_IN], words + _TOKEN)
    status = call_kernel(kernel, job, control[_SCRATCH])
    atomic_add(control + _GENERATION, 1)
    while atomic_load(control + _JOINED):
        yield_core()
    return status


def _serve(job: int, worker: int) -> int:
    control = pointer(job, "int64")
    words = control + _WORKERS + worker * _WORKER_WORDS
    seen = polls = 0
    generation = atomic_load(control + _GENERATION)
    while generation != _STOPPED:
        if generation != seen:
            seen, polls = generation, 0
            if generation % 2:
                # Join first and look again: the job is then either closed or waits for us.
                atomic_add(control + _JOINED, 1)
                if atomic_load(control + _GENERATION) == generation:
                    scratch = control[_SCRATCH] + worker * control[_SCRATCH_BYTES]
                    call_kernel(control[_KERNEL], job, scratch)
                atomic_add(control + _JOINED, -1)
        elif polls < _POLLS:
            polls += 1
            yield_core()
        else:
            # Likewise: a job opened after this second look finds the flag and sends a byte.
            atomic_swap(words + _ASLEEP, 1)
            if atomic_load(control + _GENERATION) == seen:
                read_byte(words[_PIPE_OUT], words + _TOKEN)
        generation = atomic_load(control + _GENERATION)
    return 0


def _stop_workers(
    control: Tensor, running: list[threading.Thread], pipes: list[tuple[int, int]]
) -> None:
    control.numpy()[_GENERATION] = _STOPPED
    for thread, (pipe_out, pipe_in) in zip(running, pipes, strict=True):
        os.write(pipe_in, b"\0")
        thread.join()
        os.close(pipe_in)
        os.close(pipe_out)
