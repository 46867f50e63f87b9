"""A model's geometry without a model, for tests of layouts, pools and the leader."""

from runtime.layout import GRANULE, Axis, Geometry, Split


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
    heads, mlp = {Axis.KV_HEAD: kv_heads, Axis.STATE_HEAD: state_heads}, mlp_columns
    layers = tuple((Split(axis, heads[axis]), Split(Axis.MLP, mlp, GRANULE)) for axis in mixers)
    return Geometry(layers, vocabulary, head_layers, draft_head)
