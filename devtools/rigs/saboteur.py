"""A real server whose ranks kill or stop themselves at a chosen point, or move bytes wrongly.

One module plays three parts: the test's handle, the launcher, and the ranks' parent process.
"""

import ctypes
import json
import os
import signal
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Literal, NoReturn
from unittest.mock import patch

from devtools.rigs.server import Server
from launcher.gc_freeze import lasting_objects
from runtime.layout import Axis
from runtime.phase_flip.costs import Costs, LayoutCosts, TimeCurve
from runtime.protocol.plan import (
    Flip,
    Forward,
    OpenSequence,
    Park,
    Phase,
    Pool,
    SendStaged,
    StepPlan,
)

POISON = "poison"  # a request with this rid kills the last rank, every time
LATE_POISON = "late-poison"  # and this one once it has had LATE_STEPS steps from those ranks
LATE_STEPS = 5
LATE_TOKEN = 20
SLOW = "slow"  # and this one makes a step take SLOW_SECONDS, in a call that holds the GIL
SLOW_SECONDS = 20

# "decode" is before a reply's token LATE_TOKEN or a later one, as drafts may skip it. "flip" is
# after a flip has moved the KV pages, and before it moves the states. "parked" is before a step
# that runs with a layout parked, and "unpark" after the first piece of its weights has come back.
# "ahead" is before a piece of a move ahead of time, and "behind" is after a step that has left
# pages on their way behind a prefill.
Moment = Literal["decode", "flip", "parked", "unpark", "ahead", "behind"]

_MODULE = "devtools.rigs.saboteur"
_ORDER_FILE = "FLIPSERVE_SABOTEUR_ORDER"
_AXES: dict[Pool, Axis] = {"kv": Axis.KV_HEAD, "state": Axis.STATE_HEAD}


class SabotagedServer(Server):
    """A server whose ranks can be ordered to fail."""

    def __init__(
        self,
        model: str | Path,
        *flags: str,
        prefix: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
    ) -> None:
        self._orders = tempfile.TemporaryDirectory()
        self._order = Path(self._orders.name, "order")
        env = {**(env or {}), _ORDER_FILE: str(self._order)}
        super().__init__(model, *flags, prefix=prefix, env=env, module=_MODULE)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        super().__exit__(failure)
        self._orders.cleanup()

    def order(self, rank: int, number: signal.Signals, moment: Moment) -> None:
        """Have a rank send itself a signal, once, when it next gets to that moment."""
        draft = self._order.with_suffix(".draft")
        draft.write_text(json.dumps([rank, moment, number]))
        draft.rename(self._order)

    def leave_free(self, size: int) -> None:
        """Ranks that boot from now on find this many bytes free on their host."""
        self._order.with_name("free").write_text(str(size))

    def make_flips_pay(self) -> None:
        """Ranks that boot from now on believe, whatever they measure, that flips are free and that
        each layout is by far the faster at its own work."""
        self._order.with_name("costs").touch()

    def run_out_of_memory(self, layouts: int) -> None:
        """From now on, the last rank fails in its warm-up if it has at least so many layouts."""
        self._order.with_name("layouts").write_text(str(layouts))

    @property
    def obeyed(self) -> bool:
        return not self._order.exists()

    @contextmanager
    def broken_mover(self, pool: Pool, target: Phase) -> Iterator[None]:
        """Rank 0 mixes up two heads of all that it moves to `target`. The ledger cannot see it."""
        mark = _mover_mark(self._order, _AXES[pool], target)
        mark.touch()
        try:
            yield
        finally:
            mark.unlink()


def _mover_mark(order: Path, axis: Axis, target: Phase) -> Path:
    return order.with_name(f"{axis.name} to {target}")


def _obey(rank: int, moment: Moment) -> None:
    order = Path(os.environ[_ORDER_FILE])
    try:
        *meant, number = json.loads(order.read_text())
    except FileNotFoundError:
        return
    if meant == [rank, moment]:
        order.unlink()
        signal.raise_signal(number)


def paying_costs() -> Costs:
    curves = TimeCurve((1, 1000), (0.01, 0.02)), TimeCurve((1, 1000), (0.001, 1.0))
    prefill, decode = (LayoutCosts(1, curve, curve) for curve in curves)
    return Costs({"pp": prefill, "tp": decode}, 1e-12, 0.0)


def _be_node() -> NoReturn:
    # Imported here, so that the launcher stays free of torch, as a real one is.
    with lasting_objects():
        from launcher.job.job import Job
        from launcher.worker.hardware import Hardware
        from launcher.worker.node import run_node
        from launcher.worker.rank import run_rank
        from runtime.devices.cpu import CpuDevice
        from runtime.executor.executor import Executor
        from runtime.executor.work import MoveWork
        from runtime.mem_cache.pool import budget_pools
        from runtime.phase_flip.arena import Arena
        from runtime.phase_flip.cost_model import CostModel

    launch, move, restore = Executor.launch, Executor._move_now, Arena.restore
    if Path(os.environ[_ORDER_FILE]).with_name("costs").exists():
        patch.object(CostModel, "costs", return_value=paying_costs()).start()
    if (file := Path(os.environ[_ORDER_FILE]).with_name("free")).exists():
        patch.object(CpuDevice, "memory", return_value=(int(file.read_text()),) * 2).start()

    def run(job: Job, hardware: Hardware, rank: int) -> None:
        flipping = False
        file = Path(os.environ[_ORDER_FILE]).with_name("layouts")
        if file.exists() and rank == job.config.ranks - 1:

            def pools_or_fail(budget: Any, shapes: Any, layouts: Any, *rest: Any) -> Any:
                if len(layouts) >= int(file.read_text()):
                    raise RuntimeError("Triton Error [CUDA]: out of memory")
                return budget_pools(budget, shapes, layouts, *rest)

            patch("launcher.worker.assembly.budget_pools", pools_or_fail).start()
        late_steps: dict[int, int] = {}  # by sequence

        def launch_or_die(executor: Executor, plan: StepPlan) -> None:
            nonlocal flipping
            flipping = any(isinstance(operation, Flip) for operation in plan.operations)
            weights = executor.plan_checker.ledger.weights
            for operation in plan.operations:
                match operation:
                    case OpenSequence(rid=rid) if rid == POISON and rank == job.config.ranks - 1:
                        signal.raise_signal(signal.SIGKILL)
                    case OpenSequence(rid=rid) if (
                        rid == LATE_POISON and rank == job.config.ranks - 1
                    ):
                        late_steps[operation.sequence] = 0
                    case OpenSequence(rid=rid) if rid == SLOW:
                        ctypes.PyDLL(None).sleep(SLOW_SECONDS)
                    case Park() if weights == "resident":  # the worst that new pages could hold
                        first = executor.plan_checker.ledger.budget.first("kv")
                        executor.pools["kv"].memory[:first] = 0xFF
                    case SendStaged():
                        _obey(rank, "ahead")
                    case Forward(rows):
                        if weights == "parked":
                            _obey(rank, "parked")
                        for sequence in late_steps.keys() & {row.sequence for row in rows}:
                            late_steps[sequence] += 1
                            if late_steps[sequence] > LATE_STEPS:
                                signal.raise_signal(signal.SIGKILL)
                        if any((row.output_index or 0) >= LATE_TOKEN for row in rows):
                            _obey(rank, "decode")
            launch(executor, plan)
            if any(isinstance(each, SendStaged) and each.behind for each in plan.operations):
                _obey(rank, "behind")

        def move_and_die(executor: Executor, work: MoveWork, memories: Any) -> None:
            move(executor, work, memories)
            pool, order = executor.pools[work.pool], Path(os.environ[_ORDER_FILE])
            if rank == 0 and _mover_mark(order, pool.shape.axis, work.phase).exists():
                pool.memory[work.targets, :2] = pool.memory[work.targets, :2].flip(1)
            if flipping:
                _obey(rank, "flip")

        def restore_and_die(arena: Arena, phase: Phase) -> Iterator[int]:
            for size in restore(arena, phase):
                _obey(rank, "unpark")
                yield size

        with (
            patch.object(Arena, "restore", restore_and_die),
            patch.object(Executor, "launch", launch_or_die),
            patch.object(Executor, "_move_now", move_and_die),
        ):
            run_rank(job, hardware, rank)

    run_node(run)


def _be_launcher() -> None:
    with lasting_objects():
        from launcher.config.parser import parse_config
        from launcher.placement.nodes.follower import follow
        from launcher.serve.server import serve

    config = parse_config(sys.argv[1:])
    (follow if config.node_rank else serve)(config, _MODULE)


if __name__ == "__main__":
    if sys.argv[1:]:
        _be_launcher()
    else:
        _be_node()
