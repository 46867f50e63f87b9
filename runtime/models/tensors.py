"""The tensors that a model's checkpoint must hold, named without the family's prefix."""

from collections.abc import Collection
from dataclasses import dataclass

from runtime.layout import Axis, Layout
from runtime.models.spec import GdnSpec, ModelSpec

EMBEDDING = "embed_tokens.weight"
HEAD = "lm_head.weight"  # outside the decoder, so never stored with a prefix
DRAFT_HEAD = "mtp."  # likewise; its one layer is keyed as the decoder's last

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class HeadRows:
    """A block of a module's rows that has `count` of them for each head in turn."""

    module: str
    count: int
    offset: int = 0
    paired: int = 0  # if set, runs of this many alternate between a query and its gate


def mixer_modules(spec: ModelSpec, layer: int) -> tuple[list[HeadRows], str]:
    """The blocks that make a head's input, in the kernels' order, and the output projection."""
    gdn, attention = spec.gdn, spec.attention
    if gdn and spec.mixers[layer] is Axis.STATE_HEAD:
        module, values = f"layers.{layer}.linear_attn", gdn.group * gdn.value_dim
        if gdn.interleaved:
            blocks, rest = [], {"qkvz": gdn.conv_channels + values, "ba": 2 * gdn.group}
        else:
            blocks = conv_rows(gdn, f"{module}.in_proj_qkv")
            rest = {"z": values, "b": gdn.group, "a": gdn.group}
        blocks += [HeadRows(f"{module}.in_proj_{part}", count) for part, count in rest.items()]
        return blocks, f"{module}.out_proj"
    module, dim = f"layers.{layer}.self_attn", attention.head_dim
    queries = HeadRows(f"{module}.q_proj", attention.group * dim)
    if attention.gated:
        queries = HeadRows(queries.module, 2 * queries.count, paired=dim)
    return [queries, *(HeadRows(f"{module}.{part}_proj", dim) for part in "kv")], f"{module}.o_proj"


def conv_rows(gdn: GdnSpec, module: str) -> list[HeadRows]:
    """Stored as [all q | all k | all v], so each block is cut by heads on its own."""
    keys = gdn.key_heads * gdn.key_dim
    return [
        HeadRows(module, gdn.key_dim),
        HeadRows(module, gdn.key_dim, offset=keys),
        HeadRows(module, gdn.group * gdn.value_dim, offset=2 * keys),
    ]


def mlp_modules(spec: ModelSpec, layer: int) -> tuple[str, str, str]:
    """Gate, up and down. In a layer with experts, those of the shared one."""
    return _swiglu(f"layers.{layer}.mlp{'.shared_expert' if spec.experts_in(layer) else ''}")


def expert_modules(layer: int, expert: int) -> tuple[str, str, str]:
    return _swiglu(f"layers.{layer}.mlp.experts.{expert}")


def router_rows(spec: ModelSpec, layer: int) -> list[HeadRows]:
    """As the blocks of one head. A layer without experts has none."""
    if not (experts := spec.experts_in(layer)):
        return []
    shared = (
        [HeadRows(f"layers.{layer}.mlp.shared_expert_gate", 1)] if experts.shared_columns else []
    )
    return [HeadRows(f"layers.{layer}.mlp.gate", experts.total), *shared]


def fused_experts(layer: int) -> tuple[str, str]:
    """[experts, gate's rows and then up's, hidden], and [experts, hidden, columns]."""
    return f"layers.{layer}.mlp.experts.gate_up_proj", f"layers.{layer}.mlp.experts.down_proj"


def expected_shapes(spec: ModelSpec, fused: Collection[int] = ()) -> Shapes:
    """The layers in `fused` store all their experts in two tensors, and others three for each."""
    shapes: Shapes = {EMBEDDING: (spec.vocabulary, spec.hidden)}
    for layer, mixer in enumerate(spec.mixers):
        parts = {
            **(
                _gdn(spec.gdn, spec.hidden)
                if spec.gdn and mixer is Axis.STATE_HEAD
                else _attention(spec)
            ),
            "input_layernorm.weight": (spec.hidden,),
            "post_attention_layernorm.weight": (spec.hidden,),
        }
        shapes |= {f"layers.{layer}.{name}": shape for name, shape in parts.items()}
        shapes |= _feed_forward(spec, layer, layer in fused)
    shapes["norm.weight"] = (spec.hidden,)
    if not spec.tied:
        shapes[HEAD] = (spec.vocabulary, spec.hidden)
    if spec.draft_head:
        shapes[f"{DRAFT_HEAD}fc.weight"] = (spec.hidden, 2 * spec.hidden)
        for norm in "pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm":
            shapes[f"{DRAFT_HEAD}{norm}.weight"] = (spec.hidden,)
    return shapes


def shard_parameters(spec: ModelSpec, layout: Layout, rank: int) -> int:
    """In a rank's matrices, with only as many of its experts as an average token chooses."""
    rows = 0  # every matrix has `hidden` on one side
    for layer in layout.layers(rank):
        axis = spec.mixers[layer]
        rows += len(layout.share(axis, layer, rank)) * sum(spec.mixer(axis).widths)
        rows += 3 * len(layout.share(Axis.MLP, layer, rank))
        if experts := spec.experts:
            own = len(layout.share(Axis.EXPERT, layer, rank))
            rows += 3 * experts.columns * own * experts.top_k // experts.total
    first, last = layout.stage(rank) == 0, layout.stage(rank) == layout.pp - 1
    rows += len(layout.vocabulary(rank)) * ((first or last) if spec.tied else first + last)
    return rows * spec.hidden


def _attention(spec: ModelSpec) -> Shapes:
    attention = spec.attention
    keys = attention.kv_heads * attention.head_dim
    queries = keys * attention.group
    queries_and_gates = queries * (2 if attention.gated else 1)
    shapes = {
        **_linear("self_attn.q_proj", queries_and_gates, spec.hidden, attention.qkv_bias),
        **_linear("self_attn.k_proj", keys, spec.hidden, attention.qkv_bias),
        **_linear("self_attn.v_proj", keys, spec.hidden, attention.qkv_bias),
        **_linear("self_attn.o_proj", spec.hidden, queries, attention.out_bias),
    }
    if attention.qk_norm:
        shapes |= {f"self_attn.{part}_norm.weight": (attention.head_dim,) for part in "qk"}
    return shapes


def _gdn(gdn: GdnSpec, hidden: int) -> Shapes:
    channels = gdn.key_heads * gdn.conv_channels
    value_heads = gdn.key_heads * gdn.group
    rows = {"qkv": channels, "z": value_heads * gdn.value_dim, "b": value_heads, "a": value_heads}
    if gdn.interleaved:
        rows = {"qkvz": rows["qkv"] + rows["z"], "ba": 2 * value_heads}
    return {
        **{f"linear_attn.in_proj_{part}.weight": (count, hidden) for part, count in rows.items()},
        "linear_attn.conv1d.weight": (channels, 1, gdn.conv_width),
        "linear_attn.A_log": (value_heads,),
        "linear_attn.dt_bias": (value_heads,),
        "linear_attn.norm.weight": (gdn.value_dim,),
        "linear_attn.out_proj.weight": (hidden, value_heads * gdn.value_dim),
    }


def _feed_forward(spec: ModelSpec, layer: int, fused: bool) -> Shapes:
    hidden = spec.hidden
    if not (experts := spec.experts_in(layer)):
        return _mlp(mlp_modules(spec, layer), spec.mlp_columns, hidden, spec.mlp_bias)
    shapes: Shapes = {f"{it.module}.weight": (it.count, hidden) for it in router_rows(spec, layer)}
    if experts.shared_columns:
        shapes |= _mlp(mlp_modules(spec, layer), experts.shared_columns, hidden, bias=False)
    if fused:
        gate_up, down = fused_experts(layer)
        shapes[gate_up] = (experts.total, 2 * experts.columns, hidden)
        shapes[down] = (experts.total, hidden, experts.columns)
    else:
        for expert in range(experts.total):
            shapes |= _mlp(expert_modules(layer, expert), experts.columns, hidden, bias=False)
    return shapes


def _mlp(modules: tuple[str, str, str], columns: int, hidden: int, bias: bool) -> Shapes:
    gate, up, down = modules
    inputs = _linear(gate, columns, hidden, bias) | _linear(up, columns, hidden, bias)
    return inputs | _linear(down, hidden, columns, bias)


def _swiglu(module: str) -> tuple[str, str, str]:
    return f"{module}.gate_proj", f"{module}.up_proj", f"{module}.down_proj"


def _linear(name: str, rows: int, columns: int, bias: bool) -> Shapes:
    shapes: Shapes = {f"{name}.weight": (rows, columns)}
    if bias:
        shapes[f"{name}.bias"] = (rows,)
    return shapes
