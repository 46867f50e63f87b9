from types import SimpleNamespace

import pytest
import torch

from launcher.config.backends import BACKENDS, KernelBackend
from launcher.config.parser import parse_config
from launcher.job.job import Job
from launcher.worker.hardware import Hardware
from runtime.devices.cpu import CpuDevice
from runtime.errors import BootError

CONFIG = parse_config(["--model", "m", "--kernel-backend", "reference"])


def test_a_cuda_build_counts_its_cards_in_another_process(monkeypatch):
    calls = []
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: calls.append(1) or 3)
    assert Hardware.find(CONFIG).gpus == 3
    assert not calls
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1 // 0)
    with pytest.raises(BootError, match="could not be counted"):
        Hardware.find(CONFIG)


def test_a_back_end_that_is_only_listed_does_not_run_as_another(monkeypatch):
    monkeypatch.setitem(BACKENDS, "new", KernelBackend())
    given = Job(CONFIG, "", ""), CpuDevice(), torch.get_num_threads()
    assert Hardware(0, "reference").kernels(*given).name == "reference"
    with pytest.raises(NotImplementedError, match="the new kernels"):
        Hardware(0, "new").kernels(*given)


@pytest.mark.parametrize(
    ("backend", "on_cpu", "on_gpu"),
    [("reference", False, False), ("cpu", True, True), ("triton", False, True)],
)
def test_steps_are_recorded_only_where_the_kernels_allow(backend, on_cpu, on_gpu):
    devices = CpuDevice(), SimpleNamespace(asynchronous=True)
    assert [Hardware(0, backend).can_record(each) for each in devices] == [on_cpu, on_gpu]
