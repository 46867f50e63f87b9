"""The checks at boot pass sound parts, and name a broken one with the flag that avoids it."""

from dataclasses import replace

import pytest
import torch

from devtools.emulator.device import LateDevice
from launcher.config.parser import parse_config
from launcher.job.job import Job
from launcher.worker.assembly import boot_rank, group_by_device
from launcher.worker.hardware import Hardware
from runtime.devices.cpu import CpuDevice
from runtime.devices.staging import UploadBuffer
from runtime.distributed.world import World
from runtime.errors import BootError
from runtime.executor.boot_checks.self_check import check_move
from runtime.kernels.cpu import CpuKernels
from runtime.mem_cache.pool import BytePool
from runtime.phase_flip.mover import Mover


class LateHardware(Hardware):
    def device(self, local_rank):
        return LateDevice(0, lambda _: None)


@pytest.fixture
def boot(hybrid, tmp_path, monkeypatch):
    monkeypatch.setattr("gc.freeze", lambda: None)
    monkeypatch.setattr("launcher.worker.assembly.usable_cores", lambda: [frozenset()])
    config = parse_config(["--model", "m", "--max-running-requests", "4"])
    job = Job(config, str(hybrid), str(tmp_path))
    return lambda: boot_rank(job, LateHardware(0, "cpu"), World(0, 1, tmp_path))


def test_sound_kernels_and_graphs_pass(boot):
    assert boot().settings.capacities["state"] == 24


@pytest.mark.parametrize(
    ("factory", "part"),
    [("norm", "the norm"), ("swiglu", "the gated"), ("attention", "attention"), ("gdn", "GDN")],
)
@pytest.mark.parametrize("error", [1.1, torch.nan])
def test_a_wrong_kernel_stops_the_boot(factory, part, error, boot, monkeypatch):
    make = getattr(CpuKernels, factory)

    def make_wrong(*arguments, **options):
        operation = make(*arguments, **options)
        return lambda *inputs: operation(*inputs) * error

    monkeypatch.setattr(CpuKernels, factory, make_wrong)
    with pytest.raises(BootError, match=f"cpu kernel for {part}.*--kernel-backend reference"):
        boot()


def test_a_graph_that_ignores_its_inputs_stops_the_boot(boot, monkeypatch):
    monkeypatch.setattr(LateDevice, "capture", lambda _, step: step().clone)
    with pytest.raises(BootError, match=r"the decode graph.*--disable-cuda-graph"):
        boot()


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("owner", "method", "said"),
    [
        (CpuKernels, "norm", "the cpu kernels.*--kernel-backend reference"),
        (LateDevice, "capture", "the decode graph.*--disable-cuda-graph"),
    ],
)
def test_a_part_that_raises_is_named_in_one_line(owner, method, said, boot, monkeypatch, caplog):
    monkeypatch.setattr(owner, method, raising(RuntimeError("no C\ncompiler")))
    with pytest.raises(BootError, match=said) as caught:
        boot()
    assert "RuntimeError (no C compiler)" in str(caught.value)
    assert "Traceback" in caplog.text


@pytest.mark.parametrize("said", ["Full. Tried 1 GiB", "Full"])
def test_a_lack_of_memory_is_not_blamed_on_the_part(boot, monkeypatch, said):
    monkeypatch.setattr(CpuKernels, "norm", raising(torch.OutOfMemoryError(said)))
    with pytest.raises(BootError, match=f"ran out of memory.*{said}"):
        boot()


def test_attention_that_forgets_distant_rows_stops_the_boot(boot, monkeypatch):
    make = CpuKernels.attention

    def make_wrong(*arguments, **options):
        mix = make(*arguments, **options)
        return lambda x, batch: mix(x, replace(batch, past=batch.past.clamp(max=256)))

    monkeypatch.setattr(CpuKernels, "attention", make_wrong)
    with pytest.raises(BootError, match="attention over a long context"):
        boot()


def test_a_graph_that_is_wrong_only_when_padded_stops_the_boot(boot, monkeypatch):
    def capture(_, step):
        return step if len(step()) == 1 else lambda: step().zero_()

    monkeypatch.setattr(LateDevice, "capture", capture)
    with pytest.raises(BootError, match="the decode graph for 3"):
        boot()


def test_all_buckets_share_one_output(boot, monkeypatch):
    outputs = []
    monkeypatch.setattr(LateDevice, "capture", lambda _, step: outputs.append(step()) or step)
    boot()
    assert len(outputs) == 3 and len({each.data_ptr() for each in outputs}) == 1


def test_a_cpu_whose_replay_skips_the_kernels_stops_the_boot(boot, monkeypatch):
    monkeypatch.setattr(LateHardware, "device", Hardware.device)
    boot()
    monkeypatch.setattr("runtime.devices.tape.run_calls", lambda *_: None)
    with pytest.raises(BootError, match="the decode graph for 1"):
        boot()


def test_two_nodes_share_a_card_of_one_uuid_but_not_their_cpus():
    facts = [(0, "same", 1, 1), (1, "same", 1, 1), (1, "other", 1, 1)]
    assert [each.ranks for each in group_by_device(facts, gpu=True)] == [[0, 1], [2]]
    assert [each.ranks for each in group_by_device(facts, gpu=False)] == [[0], [1], [2]]


def test_a_mover_whose_bytes_do_not_arrive_stops_the_boot(hybrid):
    job, device = Job(parse_config(["--model", "m", "--pp", "2"]), str(hybrid), ""), CpuDevice()
    pool = BytePool(job.shapes["kv"], job.layouts.values(), 0, 0, device)
    mover = Mover(job.layouts, [pool.shape], 0, CpuKernels(1), device, lambda *_: None, 1)
    with pytest.raises(BootError, match=r"KV head 0 of layer 7.*--flip-policy off"):
        check_move(mover, pool, job.layouts, 0)
    mover = Mover(job.layouts, [pool.shape], 0, CpuKernels(1), device, raising(OSError()), 1)
    with pytest.raises(BootError, match=r"the mover raised OSError.*--flip-policy off"):
        check_move(mover, pool, job.layouts, 0)


def test_an_upload_waits_for_its_pinned_buffer_and_the_late_device_would_notice():
    device = LateDevice(0, lambda _: None)
    uploads = UploadBuffer(device, 8)
    for value in range(5):
        pinned = uploads.open()
        pinned[:] = value
        uploads.send(8)
        assert uploads.buffer.tolist() == [value] * 8
    pinned[:] = 9
    with pytest.raises(AssertionError, match="reused"):
        device.copy(torch.zeros(1), torch.ones(1)).synchronize()
