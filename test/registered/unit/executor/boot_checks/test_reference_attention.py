import pytest
import torch

from launcher.config.parser import parse_config
from launcher.job.job import Job
from runtime.executor.boot_checks.self_check import check_kernels
from runtime.kernels.cpu import CpuKernels
from runtime.models.loader import Loader


@pytest.mark.parametrize("cap", [1, 5000])
def test_the_reference_is_the_same_in_blocks_of_queries(cap, hybrid, monkeypatch):
    monkeypatch.setattr("runtime.kernels.reference.attention._MAX_SCORES", cap)
    job = Job(parse_config(["--model", "m"]), str(hybrid), "")
    shapes = {job.shapes["kv"].axis: job.shapes["kv"]}
    loader, cpu = Loader(job.checkpoint, torch.float32), torch.device("cpu")
    check_kernels(CpuKernels(1), cpu, loader, shapes, job.layouts["tp"], 0)
