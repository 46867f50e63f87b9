"""The host's graphs: a step is run once and noted, and from then on replayed from the notes.

Compiled calls are noted as bare words, and a run of them is replayed by one compiled loop. Torch's
operations are seen by a dispatch mode and replayed through torch. As on a GPU, a replay uses the
same addresses, so a step must not branch on what its tensors hold.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from runtime.devices.compiler import compile_cached

ARGUMENTS = 7
CALL_SIGNATURE = types.int64(*[types.int64] * ARGUMENTS)
"""Of a C function that a tape can replay. It returns 0, unless it refuses its inputs."""

_UNWRITTEN = torch.ops.aten.empty, torch.ops.aten.empty_like, torch.ops.aten.new_empty
# Once the weights have flushed the caches, torch needs longer to find these than to do them.
_COMBINING = torch.ops.aten.copy_.default, torch.ops.aten.add_.Tensor
_RECORDING: ContextVar["Tape | None"] = ContextVar("tape", default=None)

recording = _RECORDING.get
"""The tape that this thread is making, if any. Whatever touches a tensor's memory without torch
must note that there."""


def run_and_note(action: Callable[[], object]) -> None:
    action()
    if (tape := recording()) is not None:
        tape.note_action(action)


class TapeWorkspace:
    """Allocates the temporaries of all tapes, which share them because only one runs at a time.

    A block is handed out again once its tensor has died, so a step keeps to a few that stay in the
    cache. Sizes are powers of two, so that tapes for all batch sizes need twice the largest's.
    """

    def __init__(self) -> None:
        self._blocks: dict[int, Tensor] = {}  # by address
        self._free: defaultdict[int, list[Tensor]] = defaultdict(list)  # by size

    def take(self, like: Tensor) -> Tensor:
        size = 1 << max(6, (like.nbytes - 1).bit_length())
        free = self._free[size]
        block = free.pop() if free else torch.empty(size, dtype=torch.uint8)
        self._blocks[block.data_ptr()] = block
        lease = block.numpy()  # lives as long as any view of the result
        weakref.finalize(lease, free.append, block)
        return torch.from_numpy(lease)[: like.nbytes].view(like.dtype).view(like.shape)

    def unleased(self, x: Tensor) -> Tensor:
        """The same memory, as a tensor that does not keep its block from being handed out."""
        if (block := self._blocks.get(x.untyped_storage().data_ptr())) is None:
            return x
        return block.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset())


class _TapeCall(NamedTuple):
    """One recorded call of a compiled function."""

    words: tuple[int, ...]  # the function's address, and its arguments
    error_message: str


class Tape(TorchDispatchMode):
    """The CPU's CUDA graph: records a step's calls when first called, and then replays them."""

    def __init__(self, step: Callable[[], Tensor], workspace: TapeWorkspace) -> None:
        super().__init__()
        self._step, self._workspace = step, workspace
        self._output: Tensor | None = None  # once it is recorded
        self._calls: list[_TapeCall] = []  # since the last action
        self._actions: list[Callable[[], object]] = []
        self._kept: list[object] = []
        self._reads = [np.zeros(3, np.int64)]

    def __call__(self) -> Tensor:
        if self._output is None:
            self._output = self._record()
        else:
            for action in self._actions:
                action()
        return self._output

    def _record(self) -> Tensor:
        self._calls, self._actions = [], []  # a recording that raised may have left some
        token = _RECORDING.set(self)
        try:
            with self:
                output = self._step()
        finally:
            _RECORDING.reset(token)
        self._end_calls()
        return output

    def note_call(self, function: int, *arguments: int, error_message: str = "") -> None:
        """Record a compiled call. If it fails in a replay, an IndexError has this message."""
        padding = (0,) * (ARGUMENTS - len(arguments))
        self._calls.append(_TapeCall((function, *arguments, *padding), error_message))

    def note_action(self, action: Callable[[], object]) -> None:
        self._end_calls()
        self._actions.append(action)

    def note_reading(self, address: int, nbytes: int) -> None:
        """Record that the next call streams these bytes from memory."""
        self._reads.append(np.zeros(3, np.int64))
        self._reads[-2][:] = address, nbytes, self.later_reads()

    def later_reads(self) -> int:
        """The address of a linked list of the readings that will be noted from here on. A node is
        three words: address, bytes and the next node. The last node is zeros."""
        return self._reads[-1].ctypes.data

    def keep(self, owner: object) -> None:
        """Keep alive memory that a call names, if the step itself does not hold on to it."""
        self._kept.append(owner)

    def _end_calls(self) -> None:
        if calls := self._calls:
            table = np.array([call.words for call in calls], np.int64)
            self._actions.append(partial(run_calls, table, calls))
            self._calls = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # else the first operation imports torch's compiler, which takes seconds

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = op(*args, **kwargs)
        if op.is_view:
            return result
        if not isinstance(result, Tensor):
            raise TypeError(f"{op} cannot be replayed, as its result is not one tensor")
        workspace = self._workspace
        if op.overloadpacket in _UNWRITTEN:
            return workspace.take(result)
        args, kwargs = tree_map_only(Tensor, workspace.unleased, (args, kwargs))
        again = partial(op, *args, **kwargs)
        if op._schema.is_mutable:
            if op in _COMBINING and not kwargs and _alike(*args):
                self.keep(args)
                operands = args[0].data_ptr(), args[1].data_ptr(), result.numel()
                self.note_call(_combiner().address, *operands, _COMBINING.index(op))
            else:
                self.note_action(again)
            return result
        out = workspace.take(result).copy_(result)
        fill = workspace.unleased(out).copy_
        self.note_action(lambda: fill(again()))
        return out


def _alike(*operands: Any) -> bool:
    return all(
        isinstance(x, Tensor)
        and (x.dtype, x.shape, x.is_contiguous()) == (torch.float32, operands[0].shape, True)
        for x in operands
    )


def precompile() -> None:
    """Compile what a replay needs, or load it from numba's cache."""
    player()
    _combiner()


def run_calls(table: np.ndarray, calls: list[_TapeCall]) -> None:
    if (done := player()(table)) < len(calls):
        raise IndexError(calls[done].error_message)


@cache
def player() -> Callable[[np.ndarray], int]:
    return compile_cached(_play, numba.njit, types.int64(types.int64[:, ::1]), nogil=True)


def _play(table: np.ndarray) -> int:
    """How many calls succeeded."""
    for at in range(len(table)):
        if call_at(table.ctypes.data + at * table.strides[0]):
            return at
    return len(table)


@cache
def _combiner() -> Any:
    floats, word = types.CPointer(types.float32), types.int64
    return compile_cached(_combine, numba.cfunc, word(floats, floats, *[word] * (ARGUMENTS - 2)))


def _combine(target: Any, source: Any, count: int, adding: int, _a: int, _b: int, _c: int) -> int:
    for i in range(count):
        target[i] = target[i] + source[i] if adding else source[i]
    return 0


@intrinsic
def call_at(_: Any, row: Any) -> Any:
    """Make the call whose words are at this address."""

    def build(context: Any, b: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        word = ir.IntType(64)
        words = b.inttoptr(values[0], word.as_pointer())
        function, *arguments = (b.load(b.gep(words, [word(i)])) for i in range(1 + ARGUMENTS))
        prototype = ir.FunctionType(word, [word] * ARGUMENTS)
        return b.call(b.inttoptr(function, prototype.as_pointer()), arguments)

    return types.int64(types.int64), build
