"""The arena on a device whose copies leave garbage until they are waited for."""

from functools import partial

import pytest
import torch

from devtools.emulator.device import LateDevice
from devtools.rigs.allocations import RefuseNewTensors
from runtime.devices.cpu import CpuDevice, CpuEvent
from runtime.kernels.interface import Matrix
from runtime.kernels.reference import ReferenceKernels
from runtime.phase_flip import arena as arena_module
from runtime.phase_flip.arena import Arena

LAYER = 8 * 32 * 4  # bytes
LAYERS = {"pp": 4, "tp": 6}


def factor(phase, layer):
    return layer + (1 if phase == "pp" else 100)


def load(swapped, device=None):
    """The arena, and a function that tells which layers of a layout compute what they should."""

    def write(phase, place):
        return [
            ReferenceKernels().linear(
                Matrix(torch.full((8, 32), factor(phase, layer) / 32)), partial(place, layer)
            )
            for layer in range(LAYERS[phase])
        ]

    sizes = {phase: [LAYER] * count for phase, count in LAYERS.items()}
    arena = Arena(device or LateDevice(0, lambda _: None), sizes, swapped)
    layers = {phase: arena.load(phase, partial(write, phase)) for phase in LAYERS}

    def right(phase):
        results = [linear(torch.ones(1, 32)) for linear in layers[phase]]
        return [at for at, y in enumerate(results) if (y == factor(phase, at)).all()]

    return arena, right


@pytest.mark.parametrize(("swapped", "held"), [(0, 10), (0.375, 8.5), (1, 6)])
def test_each_layout_finds_its_own_weights_after_every_flip(swapped, held, monkeypatch):
    monkeypatch.setattr(arena_module, "_PIECE", 384)
    arena, right = load(swapped)
    assert arena.memory.nbytes == held * LAYER
    for phase in "pp", "tp", "pp":
        refill = arena.refill(phase)
        refill.wait_for_all()
        assert refill.bytes == (10 - held) * LAYER
        assert right(phase) == list(range(LAYERS[phase]))
        assert arena.refill(phase).bytes == 0


def test_a_refill_allocates_nothing(monkeypatch):
    arena, right = load(1, CpuDevice())
    monkeypatch.delattr(CpuDevice, "reserve")  # it maps memory without torch
    for phase in "pp", "tp":
        with RefuseNewTensors():
            refill = arena.refill(phase)
            refill.wait_for_all()
        assert refill.bytes == 4 * LAYER
        assert right(phase) == list(range(LAYERS[phase]))


def test_early_layers_stay_resident_and_a_late_one_waits_only_for_itself():
    arena, right = load(0.5)
    refill = arena.refill("pp")
    assert right("pp") == [0, 1]
    refill.wait(2)
    assert right("pp") == [0, 1, 2]


def test_only_a_part_that_is_refilled_costs_the_step_time(monkeypatch):
    monkeypatch.setattr(CpuEvent, "seconds_since", lambda *_: 1.0)
    refill = load(0.5)[0].refill("pp")
    for layer in [0, 1, 2, 3] * 2:
        refill.wait(layer)
    assert (refill.stalled_seconds(), refill.exposed_seconds()) == (2, 3)
