"""The types in which a block describes its weights and its cache."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from math import prod
from typing import TYPE_CHECKING, Literal, NamedTuple

from runtime.kernels.formats import Format

if TYPE_CHECKING:
    from runtime.kernels.interface import ExpertParams, Kernels
    from runtime.kernels.matrix import Matrix

ITEM_BYTES = {"int8": 1, "float8_e4m3fn": 1, "bfloat16": 2, "float16": 2, "float32": 4}

_CACHE_LINE = 64


class Role(Enum):
    """What a tensor is used for, as far as quantisation cares."""

    VECTOR = auto()  # all that no matmul reads: norms, biases, a convolution's taps
    MATRIX = auto()
    CUT_BY_COLUMNS = auto()  # a matrix whose quantisation groups decide where its axis may be cut
    SENSITIVE = auto()  # a small matrix in which errors matter, so it is not quantised at load
    ROUTER = auto()  # likewise, and quantisation tools skip it whatever their config says
    ROUTED = auto()  # a matrix that only the tokens routed to it meet


class TensorSpec(NamedTuple):
    """A tensor that a checkpoint must hold."""

    shape: tuple[int, ...]
    role: Role = Role.VECTOR


Tensors = dict[str, TensorSpec]
"""By key, which is a tensor's name without the family's prefix."""


def linear(
    module: str, rows: int, columns: int, bias: bool = False, role: Role = Role.MATRIX
) -> Tensors:
    """The tensors of a linear module."""
    weight = {f"{module}.weight": TensorSpec((rows, columns), role)}
    return weight | {f"{module}.bias": TensorSpec((rows,))} if bias else weight


@dataclass(frozen=True)
class HeadRows:
    """A run of a module's rows that has `count` of them for each head in turn."""

    module: str
    count: int
    offset: int = 0
    paired: int = 0  # if set, runs of this many alternate between a query and its gate


class WeightSize(NamedTuple):
    """The size of what the kernels keep in one allocation, such as a matrix."""

    parameters: int
    nbytes: int
    format: Format
    packed_bytes: Callable[["Kernels"], int]  # with that back end's padding


class Unpacked(NamedTuple):
    """What the kernels keep in one allocation, read but not yet packed."""

    kernel: Literal["linear", "swiglu", "geglu", "experts"]  # of `Kernels`, which packs it
    arguments: "tuple[Matrix | ExpertParams, ...]"


@dataclass(frozen=True)
class Component:
    """One named array that a head of a layer keeps in a KV page or a state slot."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    scales: str | None = None  # the component that has a factor for each row of this one
    column_scales: str | None = None  # and the one that has another for each column

    @property
    def size(self) -> int:
        return prod(self.shape) * ITEM_BYTES[self.dtype]

    @property
    def padded_size(self) -> int:
        return -(-self.size // _CACHE_LINE) * _CACHE_LINE
