"""One layer's parameters and slots, and the arithmetic that prefill and decode share."""

import triton
import triton.language as tl
from torch import Tensor

from runtime.kernels.interface import GdnParams
from runtime.kernels.triton.tiles import padded, upload


class GdnArgs:
    """One Gated DeltaNet layer's sizes, weights and state pools, on the device."""

    def __init__(self, params: GdnParams, recurrent: Tensor, conv: Tensor) -> None:
        _, self.heads, self.group, self.key_dim, self.value_dim = recurrent.shape
        self.value_heads = self.heads * self.group
        self.key_width = padded(self.key_dim)
        self.channels = conv.shape[-1]
        self.columns = self.channels + self.group * (self.value_dim + 2)  # projected, per key head
        self.recurrent = recurrent
        self.conv = conv
        self.taps = upload(params.conv, conv.device)
        self.decay_rate = upload(params.decay_rate, conv.device)
        self.dt_bias = upload(params.dt_bias, conv.device)
        self.norm = upload(params.norm, conv.device)
        self.eps = params.eps
        self.sizes = {"GROUP": self.group, "KEY_DIM": self.key_dim, "CHANNELS": self.channels}


@triton.jit
def is_finite(x: tl.tensor) -> tl.tensor:
    return tl.abs(x.to(tl.float32)) < float("inf")


@triton.jit
def unit(x: tl.tensor) -> tl.tensor:
    """Normalise the rows of [rows, channels] to length one, in float32."""
    wide = x.to(tl.float32)
    return wide * tl.rsqrt(tl.sum(wide * wide, 1) + 1e-6)[:, None]


@triton.jit
def load_gates(
    b: tl.tensor, live: tl.tensor, rate: tl.tensor, dt_bias: tl.tensor, GROUP: tl.constexpr
) -> tuple:
    """Beta and the log of the decay, from pointers to b. Both are zero where not live."""
    beta = tl.sigmoid(tl.load(b, live, 0.0).to(tl.float32))
    a = tl.load(b + GROUP, live, 0.0).to(tl.float32) + dt_bias
    small = tl.exp(-tl.abs(a))
    # 1 + small would round away the digits that a head with a long memory depends on.
    series = small * (1.0 - small * (0.5 - small / 3.0))
    softplus = tl.maximum(a, 0.0) + tl.where(small < 0.01, series, tl.log(1.0 + small))
    return tl.where(live, beta, 0.0), tl.where(live, -rate * softplus, 0.0)
