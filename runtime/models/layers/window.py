"""Attention over a sliding window, whose cache is a ring in the request's slot."""

from dataclasses import dataclass, field, fields
from typing import Any

from runtime.layout import Axis
from runtime.models.layers.attention import AttentionSpec
from runtime.models.layers.block import Cache, MixCost


@dataclass(frozen=True)
class WindowSpec(AttentionSpec):
    """Describes attention in which a token sees only the last `window` tokens, itself included.

    A head keeps just so many keys and values, however long the request. They are its state, so
    anchors, flips, drafts and the store treat them as they do a recurrent layer's.
    """

    name = "window"
    axis = Axis.STATE_HEAD

    window: int = field(kw_only=True)

    @classmethod
    def of(cls, attention: AttentionSpec, window: int) -> "WindowSpec":
        return cls(**_traits(attention), window=window)

    @property
    def reach(self) -> int:
        return self.window

    def within(self, tokens: int) -> AttentionSpec:
        return AttentionSpec(**_traits(self)) if self.window >= tokens else self

    def cache(self, page_size: int, kv_dtype: str, anchor_dtype: str) -> Cache:
        return {"state": self.components(self.window, kv_dtype)}

    def cost(self, tokens: int, sequences: int, context: float) -> MixCost:
        cost = super().cost(tokens, sequences, min(context, self.window))
        return cost._replace(cache_reads=cost.cache_reads / self.window)

    def identity(self, layers: list[int]) -> dict[str, object]:
        return {"window": self.description() | {"tokens": self.window}}


def _traits(attention: AttentionSpec) -> dict[str, Any]:
    return {each.name: getattr(attention, each.name) for each in fields(AttentionSpec)}
