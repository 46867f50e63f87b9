"""The least time in which a machine could serve a load, from the model's arithmetic alone."""

from dataclasses import dataclass

from devtools.bench.loads import Load, Timing
from runtime.layout import Axis, Layout
from runtime.models.spec import ModelSpec
from runtime.models.tensors import shard_parameters

_VALUE_BYTES, _STATE_BYTES = 2, 4
_GDN_FLOPS = 7  # for each element of a state: a decay, and three multiply-adds


@dataclass(frozen=True)
class Limits:
    bandwidth: float  # bytes a second
    flops: float

    def timing(self, spec: ModelSpec, load: Load) -> Timing:
        """A step takes as long as its reads or its arithmetic, whichever is longer."""
        first = self._step(spec, load.clients, 0, load.tokens_in)
        ends = range(load.tokens_in, load.tokens_in + load.tokens_out - 1)
        return Timing(first, first + sum(self._step(spec, load.clients, past, 1) for past in ends))

    def _step(self, spec: ModelSpec, sequences: int, past: int, tokens: int) -> float:
        head = spec.vocabulary * spec.hidden
        matrices = shard_parameters(spec, Layout.even(spec.geometry, 1, 1), 0)
        layers = matrices - (1 if spec.tied else 2) * head
        attention, gdn, state = spec.attention, spec.gdn, 0
        keys = spec.mixers.count(Axis.KV_HEAD) * attention.kv_heads * attention.head_dim
        if gdn is not None:
            heads = spec.mixers.count(Axis.STATE_HEAD) * gdn.key_heads * gdn.group
            state = heads * gdn.key_dim * gdn.value_dim
        seen = past + (tokens + 1) / 2  # keys, by the mean token
        each = 2 * layers + 4 * keys * attention.group * seen + _GDN_FLOPS * state
        flops = sequences * (tokens * each + 2 * head)
        cache = 2 * keys * past * _VALUE_BYTES + state * _STATE_BYTES
        read = (layers + head) * _VALUE_BYTES + sequences * cache
        return max(flops / self.flops, read / self.bandwidth)
