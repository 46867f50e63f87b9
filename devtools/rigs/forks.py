"""Runs a function as several ranks, in processes forked from this one."""

import multiprocessing
from collections.abc import Callable
from multiprocessing.connection import wait

import torch

from runtime.distributed.world import precompile

FORK = multiprocessing.get_context("fork")

_HANG_SECONDS = 60


def run_processes(size: int, body: Callable[[int], object], exit_code: int = 0) -> None:
    """Fork `body(rank)` for each rank and, like the launcher, end them all when one fails."""

    def main(rank: int) -> None:
        torch.set_num_threads(1)  # an OpenMP pool does not survive a fork
        body(rank)

    precompile()
    processes = [FORK.Process(target=main, args=(rank,)) for rank in range(size)]
    for process in processes:
        process.start()
    running = {process.sentinel: process for process in processes}
    try:
        while running:
            ended = wait(list(running), _HANG_SECONDS)
            assert ended, "the ranks hang"
            for process in [running.pop(each) for each in list(running) if each in ended]:
                process.join()
                assert process.exitcode == exit_code, f"rank {processes.index(process)} failed"
    finally:
        for process in processes:
            process.kill()
            process.join()
