"""A model's geometry without a model, for tests of layouts, pools and the leader."""

from runtime.layout import Axis, Geometry


def toy_geometry(
    mixers: tuple[Axis, ...],
    kv_heads: int,
    state_heads: int,
    mlp_columns: int,
    vocabulary: int,
    head_layers: float = 0.0,
    draft_head: bool = False,
) -> Geometry:
    """The geometry of a model that has these mixers, and the same MLP in every layer."""
    return Geometry(mixers, kv_heads, state_heads, mlp_columns, vocabulary, head_layers, draft_head)
