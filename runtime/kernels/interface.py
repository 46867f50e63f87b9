"""What every kernel back end provides.

A back end turns weights into operations once, at load, and a step only calls them. Activations
are contiguous [tokens, channels] in `Kernels.activations`; the residual stream is float32. No
operation is built for an empty shard or called on an empty batch.

A token's result never depends on a later token or on another sequence, even one that is not
finite: a weight of zero does not cancel Inf or NaN, so no matmul may rely on it as a mask.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from math import inf
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from runtime.kernels.formats import Activation, Format
from runtime.kernels.matrix import Matrix
from runtime.kernels.sampling import SamplingKernels

Allocate = Callable[[int], Tensor]
"""So many zeroed bytes on the device, aligned for any use."""

MAX_TENTATIVE = 16  # tokens of a sequence that verifies a draft; see `Batch.tentative`

CACHE_OVERFLOW: dict[torch.dtype, float] = {
    torch.bfloat16: (2 - 2**-8) * 2.0**127,
    torch.float16: 65520.0,
    torch.float32: inf,
    torch.int8: 2.0**127,  # short of float32's range, so that a level times its scale is finite
    torch.float8_e4m3fn: inf,  # it saturates
}
"""The least magnitude that a KV cache of this type cannot hold."""

FP8_MAX = 448.0


@dataclass(frozen=True)
class ExpertParams:
    """The routing settings of a mixture-of-experts layer, and this rank's experts in it."""

    total: int
    own: range  # the experts that this rank holds
    top_k: int
    renormalise: bool  # the shares of the chosen experts add up to 1
    activation: Activation = "silu"
    scales: Tensor | None = field(default=None, compare=False)  # [total] float32, on each share

    def sizes(self, gate: Matrix, up: Matrix, down: Matrix) -> tuple[int, int]:
        """Check the matrices' shapes, and return an expert's columns and the hidden size."""
        own, columns, hidden = len(self.own), down.shape[1], gate.shape[1]
        if not (0 <= self.own.start < self.own.stop <= self.total and 0 < self.top_k <= self.total):
            raise ValueError(f"{self} names experts that do not exist, or none")
        shapes = gate.shape, up.shape, down.shape
        if shapes != ((own * columns, hidden), (own * columns, hidden), (own * hidden, columns)):
            raise ValueError(f"gate, up and down of {shapes} are not those of {own} experts")
        if any(matrix.bias is not None for matrix in (gate, up, down)):
            raise ValueError("experts with biases are not supported")
        return columns, hidden


class RotaryColumns(NamedTuple):
    """Which columns of a batch's `cos` and `sin` rotate one layer's heads."""

    pairs: int  # their number; channel i turns with channel i + pairs
    queries: int  # the first for queries
    keys: int


@dataclass(frozen=True)
class AttentionParams:
    """What an attention kernel needs to know of its layer, apart from the KV cache."""

    group: int  # query heads per KV head
    gated: bool
    q_norm: Tensor | None  # [head_dim] float32; both norms or neither
    k_norm: Tensor | None
    eps: float
    rotary: RotaryColumns | None = None  # None is all columns
    ring: bool = False  # the cache is a sliding window in each sequence's slot
    scale: float | None = None  # of the scores; by default head_dim ** -0.5
    v_norm: bool = False  # values get an RMS norm that has no weight
    # [kv_heads, 2] float32: what 1 stands for in an fp8 cache's keys and values; by default 1.
    fp8_scales: Tensor | None = None

    def score_scale(self, head_dim: int) -> float:
        return head_dim**-0.5 if self.scale is None else self.scale

    def cache_units(self, keys: Tensor) -> Tensor | None:
        """The `fp8_scales` that apply to this cache, on its device, or None unless it is fp8."""
        if keys.dtype is not torch.float8_e4m3fn:
            return None
        scales = torch.ones(keys.shape[1], 2) if self.fp8_scales is None else self.fp8_scales
        return scales.to(keys.device).contiguous()

    def columns(self, width: int) -> RotaryColumns:
        """The layer's columns, of a batch's `width`."""
        return self.rotary or RotaryColumns(width, 0, 0)


@dataclass(frozen=True)
class GdnParams:
    """The small float32 weights of one Gated DeltaNet layer, for this rank's heads."""

    conv: Tensor  # [key_heads, width, channels]; the last tap meets the current token
    decay_rate: Tensor  # [key_heads, group]: exp(A_log)
    dt_bias: Tensor  # [key_heads, group]
    norm: Tensor  # [value_dim]
    eps: float


@dataclass(frozen=True)
class Batch:
    """The sequences of one forward pass, and where their caches lie, as contiguous tensors.

    Sequence s brings tokens starts[s]:starts[s + 1], which take the cache rows from past[s] on.
    Masks follow cache rows; rope positions come apart, as `cos` and `sin`. Indices are int32.
    """

    starts: Tensor  # [sequences + 1]
    past: Tensor  # [sequences]; 0 starts from a zero state, whatever the slot holds
    pages: Tensor  # [sequences, max pages]; entries past a sequence's end mean nothing
    slots: Tensor  # [sequences]
    captures: Tensor  # [tokens]: a slot that gets a copy of the state after this token, or -1
    cos: Tensor  # [tokens, columns] float32, with all of the model's ropes side by side
    sin: Tensor
    longest: (
        int  # no sequence brings more tokens, and in a graph all may bring fewer; 1 is a decode
    )
    # [sequences]: nonzero leaves the sequence's slot as it was, for tokens that may be rejected.
    # Such a sequence has a past, no captures, and from 2 to `MAX_TENTATIVE` tokens.
    tentative: Tensor | None = None
    states_only: bool = False  # the mixers' results are not read, and may hold anything


class UnaryOp(Protocol):
    """A kernel bound to its weights, from activations to activations."""

    def __call__(self, x: Tensor, /) -> Tensor: ...


class LinearOp(UnaryOp, Protocol):
    """A linear layer bound to its weight, which can also serve as an embedding."""

    def rows(self, indices: Tensor, /) -> Tensor:
        """Look up rows of the weight as float32. An int32 index outside it gives zeros."""


class ExpertsOp(Protocol):
    """A mixture-of-experts kernel bound to this rank's experts."""

    def __call__(self, x: Tensor, logits: Tensor, /) -> Tensor:
        """Return the weighted sum over those of each token's experts that this rank owns.

        logits: [tokens, total or more]; further columns are ignored. A token takes the `top_k`
        greatest, ties to the lower index, with their shares of a float32 softmax over all.
        """


class Packed(NamedTuple):
    """One piece of a matrix: the operation that the back end made of it, and its shape."""

    op: Any
    rows: int
    columns: int


class NormOp(Protocol):
    """A fused residual add and RMS norm, bound to its weight."""

    def __call__(self, residual: Tensor, update: Tensor | None, /) -> Tensor:
        """Add `update` to `residual` in place, and return the RMS norm of the sum.

        With no `update`, `residual` may also be activations.
        """


class MixerOp(Protocol):
    """An attention or Gated DeltaNet kernel, bound to one layer's cache."""

    def __call__(self, projected: Tensor, batch: Batch, /) -> Tensor:
        """Mix tokens along each sequence, and extend its cache. May overwrite `projected`."""


class Kernels(Protocol):
    """A kernel back end, which builds a model's operations from its weights and caches. Cache
    arguments are strided views of a pool: only their first two strides are arbitrary."""

    name: str
    activations: torch.dtype

    @property
    def sampling(self) -> SamplingKernels: ...

    def linear(self, matrix: Matrix, allocate: Allocate | None = None) -> LinearOp:
        """x @ weight.T + bias. With `allocate`, the weight with its scales and offsets lives in
        the result of one call of it, and is read from there on every use."""

    def swiglu(self, gate: Matrix, up: Matrix, allocate: Allocate | None = None) -> UnaryOp:
        """silu(gate(x)) * up(x). Both share a format, and are stored as one matrix."""

    def geglu(self, gate: Matrix, up: Matrix, allocate: Allocate | None = None) -> UnaryOp:
        """As `swiglu`, with GELU in place of silu."""

    def stack_rows(self, pieces: Sequence[Packed]) -> LinearOp:
        """Run results of `linear` as one matrix, each below the last. No join copies a weight,
        and its pieces may differ in format."""

    def stack_columns(self, pieces: Sequence[Packed]) -> UnaryOp:
        """Run results of `linear` as one matrix, each to the right of the last. Biases add up."""

    def mlp(self, swiglus: Sequence[Packed], downs: Sequence[Packed]) -> UnaryOp:
        """Run each result of `swiglu` or `geglu` into its own of `linear`, and add them up."""

    def matrix_bytes(self, rows: int, columns: int, format: Format) -> int:
        """Return the bytes that `linear` or `swiglu` allocates for so many rows in all."""

    def experts(
        self,
        params: ExpertParams,
        gate: Matrix,
        up: Matrix,
        down: Matrix,
        allocate: Allocate | None = None,
    ) -> ExpertsOp:
        """Gated experts without biases, all three matrices in one call of `allocate`.

        gate, up: [own experts * columns, hidden]. down: [own experts * hidden, columns].
        All share an element type and a group size; a row of one group counts as any size.
        Results are deterministic, nothing is read on the host, and neither are the weights of an
        expert that no token chose.
        """

    def stack_experts(self, pieces: Sequence[Packed]) -> ExpertsOp:
        """Run results of `experts` as one. They have one format, and each one's experts follow
        the last's."""

    def expert_bytes(self, experts: int, columns: int, hidden: int, format: Format) -> int:
        """Return the bytes that `experts` allocates."""

    def norm(self, weight: Tensor, eps: float) -> NormOp: ...

    def attention(
        self,
        params: AttentionParams,
        keys: Tensor,
        values: Tensor,
        key_scales: Tensor | None = None,
        value_scales: Tensor | None = None,
    ) -> MixerOp:
        """Norm, rope, cache write, causal attention and gate.

        keys, values: [pages, kv_heads, page_size, head_dim]. Unwritten rows may hold any bits.
        With float32 scales [pages, kv_heads, page_size] they are int8: a row's scale is its
        greatest magnitude over 127, and values round to the nearest even. A chunk's own tokens are
        read back from the cache too. In fp8, values are divided by `fp8_scales`, clamped to
        `FP8_MAX` and rounded to the nearest even.
        With `ring`, they are [slots, kv_heads, window, head_dim], and a token sees `window` cache
        rows, its own being the last. Row r lies at r % window. The ring is a state, which obeys a
        batch's `slots`, `captures` and `tentative`; a capture's unwritten rows are zeros.
        If a token's key or value is NaN or reaches `CACHE_OVERFLOW`, its key is cached as NaN, so
        every query that sees it gives NaN. Such a value is cached as zeros, which the queries
        that do not see it can multiply by their weight of zero.
        In: per KV head, [queries | gates, if gated | key | value], each head of head_dim.
        Out: [tokens, kv_heads * group * head_dim].
        """

    def gdn(self, params: GdnParams, recurrent: Tensor, conv: Tensor) -> MixerOp:
        """Causal convolution, gated delta rule and gated norm.

        recurrent: [slots, key_heads, group, key_dim, value_dim], float32.
        conv: [slots, key_heads, width - 1, channels], float32: the last inputs, oldest first.
        In: per key head, [q | k | values | z | b | a]; the first three are the convolution's
        channels, z is group * value_dim wide, and b and a are group wide.
        Out: [tokens, key_heads * group * value_dim].
        """

    def rotations(self, positions: Tensor, table: Tensor) -> tuple[Tensor, Tensor]:
        """Return rope's `cos` and `sin` at int32 positions p, in float32.

        table: [4, columns], the frequency, gain, beta and period of each. A column's cosine is
        cos(p * frequency) * gain * (1 + beta * ln(1 + p // period)).
        """

    def update_pages(self, resident: Tensor, changes: Tensor, entries: Tensor, out: Tensor) -> None:
        """Change rows of the page tables `resident`, and gather them into a batch's table `out`.

        All are int32. changes: [sequences, 4]: the row, how many of its entries are kept, its
        length, and where the rest begin in `entries`. A row that changes is named only once.
        """

    def gather_rows(self, source: Tensor, rows: Tensor, out: Tensor) -> None:
        """out[i] = source[rows[i]], allocating nothing. 2-D uint8; `rows` is int64."""

    def scatter_rows(self, source: Tensor, rows: Tensor, out: Tensor) -> None:
        """out[rows[i]] = source[i], likewise. Rows are a multiple of 8 bytes long."""
