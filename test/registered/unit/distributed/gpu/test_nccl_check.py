from threading import Event
from types import SimpleNamespace

import pytest
import torch

from launcher.config.parser import parse_config
from launcher.job.job import Job
from runtime.distributed.gpu.nccl_check import check_nccl
from runtime.errors import BootError


@pytest.fixture
def check(hybrid):
    (layout,) = Job(parse_config(["--model", "m", "--tp", "2"]), str(hybrid), "").layouts.values()

    def run(all_reduce, seconds=60):
        transport = SimpleNamespace(rank=0, group=lambda _: SimpleNamespace(all_reduce=all_reduce))
        check_nccl(transport, [layout], 2, torch.device("cpu"), seconds)

    return run


def test_only_the_right_sum_passes(check):
    check(lambda x: x.add_(2))
    with pytest.raises(BootError, match=r"wrong values.*NCCL_P2P_DISABLE=1"):
        check(lambda x: None)


def test_a_hang_ends_the_boot_with_the_remedy(check):
    over = Event()
    with pytest.raises(BootError, match=r"did not end.*NCCL_P2P_DISABLE=1"):
        check(lambda x: over.wait(), seconds=0.05)
    over.set()
