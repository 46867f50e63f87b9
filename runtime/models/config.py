"""config.json to ModelSpec, as saved by transformers 4 or 5."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from runtime.errors import BootError
from runtime.layout import Axis
from runtime.models.checkpoint.fields import Fields
from runtime.models.checkpoint.scheme import parse_scheme
from runtime.models.checkpoint.source import INDEX, RESTORE, SINGLE_FILE, read_json
from runtime.models.families import FAMILIES, Family, Routing
from runtime.models.spec import (
    AttentionSpec,
    ExpertSpec,
    GdnSpec,
    Llama3Scaling,
    ModelSpec,
    RopeSpec,
)

_MIXERS = {
    "full_attention": Axis.KV_HEAD,
    "sliding_attention": Axis.KV_HEAD,
    "linear_attention": Axis.STATE_HEAD,
}
# transformers obeys these whatever the family, in its base config and in its cache.
_NEVER_SET = "per_layer_config", "kv_sharing_modes"


def read_spec(path: Path) -> ModelSpec:
    config = read_json(path)
    try:
        return parse_spec(config)
    except BootError as error:
        raise BootError(f"{path}: {error}") from None


def parse_spec(config: Mapping[str, Any]) -> ModelSpec:
    architecture = _architecture(config)
    family = FAMILIES[architecture]
    outer = Fields(config, family.absent)
    text = replace(outer, values=outer.section("text_config") or config)
    parse_scheme(config)  # refuses what we cannot read before any weight is fetched
    for fields in outer, text:
        _check_plain(fields, family)
    _check_silu(text, "hidden_act")

    mixers = _mixers(text, family)
    experts = _experts(text, family.routing, len(mixers)) if family.routing else None
    all_sparse = experts is not None and len(experts.layers) == len(mixers)
    return ModelSpec(
        architecture=architecture,
        mixers=mixers,
        hidden=text.count("hidden_size"),
        mlp_columns=0 if all_sparse else text.count("intermediate_size"),
        mlp_bias=text.trait(family.mlp_bias),
        vocabulary=text.count("vocab_size"),
        context_length=text.count("max_position_embeddings"),
        norm_eps=text.number("rms_norm_eps"),
        zero_centred_norms=family.zero_centred_norms,
        # transformers' multimodal class reads the outer flag, and its text class the inner one.
        tied=any(fields.read("tie_word_embeddings", bool) for fields in (outer, text)),
        attention=_attention(text, family),
        gdn=_gdn(text, family) if Axis.STATE_HEAD in mixers else None,
        experts=experts,
        window=_window(outer, text, family),
    )


def _architecture(config: Mapping[str, Any]) -> str:
    names = Fields(config, {}).read("architectures", list)
    for name in names:
        if isinstance(name, str) and name in FAMILIES:
            return name
    raise BootError(f"architectures {names} is not supported; use one of {', '.join(FAMILIES)}")


def _check_plain(fields: Fields, family: Family) -> None:
    """Refuse the fields with which transformers would run another model than the family's."""
    if fields.has("model_type"):  # which its Auto classes go by, and not `architectures`
        kind = fields.read("model_type", str)
        if kind.removesuffix("_text") != family.model_type:
            raise BootError(
                f"model_type {kind!r} contradicts architectures, which implies "
                f"{family.model_type!r}; {RESTORE}"
            )
    if not fields.read("is_causal", bool):
        raise BootError("is_causal false is not supported; use a model with causal attention")
    for name in _NEVER_SET:
        if fields.values.get(name):
            raise BootError(f"{name} is not supported; use a model that does without it")
    if fields.values.get("transformers_weights") not in (None, SINGLE_FILE, INDEX):
        raise BootError(
            f"transformers_weights is not supported; remove it, and rename the file that it names "
            f"to {SINGLE_FILE} or {INDEX}"
        )


def _check_silu(text: Fields, name: str) -> None:
    if (activation := text.read(name, str)) not in ("silu", "swish"):
        raise BootError(f"{name} {activation!r} is not supported; use a model with 'silu'")


def _mixers(text: Fields, family: Family) -> tuple[Axis, ...]:
    layers = text.count("num_hidden_layers")
    if not text.derived("layer_types"):
        types = text.read("layer_types", list)
    elif "linear_attention" in family.layer_types:
        interval = text.count("full_attention_interval")
        types = [
            "linear_attention" if (i + 1) % interval else "full_attention" for i in range(layers)
        ]
    else:
        types = ["full_attention"] * layers
    if len(types) != layers:
        raise BootError(
            f"layer_types has {len(types)} entries but num_hidden_layers is {layers}; {RESTORE}"
        )
    for name in types:
        if name not in family.layer_types:
            raise BootError(
                f"layer_types entry {name!r} is not supported for this architecture; "
                f"use a model with {' or '.join(family.layer_types)} layers"
            )
    return tuple(_MIXERS[name] for name in types)


def _window(outer: Fields, text: Fields, family: Family) -> int | None:
    """The narrowest sliding window or attention chunk that a layer has, if any is in effect."""
    context, chunk = text.count("max_position_embeddings"), "attention_chunk_size"
    widths = [fields.count(chunk) for fields in (outer, text) if fields.values.get(chunk)]
    if _slides(text, family, context):
        widths.append(text.count("sliding_window"))
    return min((width for width in widths if width < context), default=None)


def _slides(text: Fields, family: Family, context: int) -> bool:
    """Qwen configs carry a window that is seldom on. It starts at layer `max_window_layers`."""
    everywhere = family.window_everywhere
    if "sliding_attention" in (text.values.get("layer_types") or ()):
        return True
    if (text.has("layer_types") and not everywhere) or not text.read("use_sliding_window", bool):
        return False
    if text.values.get("sliding_window", family.absent["sliding_window"]) is None:
        return False  # null turns the window off, whereas a missing one may have a width
    if text.count("sliding_window") >= context:
        return False
    return everywhere or text.read("max_window_layers", int) < text.count("num_hidden_layers")


def _attention(text: Fields, family: Family) -> AttentionSpec:
    queries = "num_attention_heads"
    keys = queries if text.derived("num_key_value_heads") else "num_key_value_heads"
    if text.derived("head_dim"):
        head_dim = text.group("hidden_size", queries)
    else:
        head_dim = text.count("head_dim")
    return AttentionSpec(
        kv_heads=text.count(keys),
        group=text.group(queries, keys),
        head_dim=head_dim,
        rope=_rope(text, family, head_dim),
        qk_norm=family.qk_norm,
        gated=family.gated,
        qkv_bias=text.trait(family.qkv_bias),
        out_bias=text.trait(family.out_bias),
    )


def _rope(text: Fields, family: Family, head_dim: int) -> RopeSpec:
    # The precedence is transformers': rope_scaling replaces rope_parameters, whose entries
    # override all the fields beside it but one. mrope_section is left out: on text its three axes
    # coincide.
    section = text.section("rope_scaling") or text.section("rope_parameters")
    if nested := [name for name, value in section.items() if isinstance(value, dict)]:
        raise BootError(
            f"rope_parameters per layer type ({nested[0]!r}) are not supported; "
            "use a model with one rope for all layers"
        )
    values = {**text.values, "rope_type": section.get("type"), **section}
    if text.has(original := "original_max_position_embeddings"):
        values[original] = text.values[original]
    rope = replace(text, values=values)

    share = 1.0
    if family.partial_rotary or rope.has("partial_rotary_factor"):
        share = rope.number("partial_rotary_factor")
    if share != 1 and not family.partial_rotary:
        raise BootError(f"partial_rotary_factor must be 1 for this architecture; {RESTORE}")
    dim = int(head_dim * share)
    if dim % 2 or not 0 < dim <= head_dim:
        raise BootError(
            f"head_dim {head_dim} with partial_rotary_factor {share} rotates {dim} channels, "
            f"which are not whole pairs within a head; {RESTORE}"
        )
    return RopeSpec(theta=rope.number("rope_theta"), dim=dim, scaling=_rope_scaling(rope))


def _rope_scaling(rope: Fields) -> Llama3Scaling | None:
    kind = rope.read("rope_type", str)
    if kind == "default":
        if rope.has("factor") and not rope.has("rope_type"):
            raise BootError(f"the rope has a scaling factor but no rope_type; {RESTORE}")
        return None
    if kind != "llama3":
        raise BootError(
            f"rope type {kind!r} is not supported; use a model with 'default' or 'llama3' rope"
        )
    low, high = rope.number("low_freq_factor"), rope.number("high_freq_factor")
    if high < low:
        raise BootError(f"high_freq_factor must not be below low_freq_factor; {RESTORE}")
    return Llama3Scaling(
        factor=rope.number("factor"),
        low_freq_factor=low,
        high_freq_factor=high,
        original_context=rope.count("original_max_position_embeddings"),
    )


def _gdn(text: Fields, family: Family) -> GdnSpec:
    if text.has("output_gate_type"):  # transformers ignores it, but the weights were trained so
        _check_silu(text, "output_gate_type")
    return GdnSpec(
        key_heads=text.count("linear_num_key_heads"),
        group=text.group("linear_num_value_heads", "linear_num_key_heads"),
        key_dim=text.count("linear_key_head_dim"),
        value_dim=text.count("linear_value_head_dim"),
        conv_width=text.count("linear_conv_kernel_dim"),
        interleaved=family.interleaved_gdn,
    )


def _experts(text: Fields, routing: Routing, layers: int) -> ExpertSpec | None:
    # transformers 5 saves Qwen3-MoE's count under another name.
    renamed = text.has("num_local_experts") and not text.has("num_experts")
    total = "num_local_experts" if renamed else "num_experts"
    sparse = frozenset(range(layers))
    if routing.dense_layers:
        step, dense = text.count("decoder_sparse_step"), text.read("mlp_only_layers", list)
        if not all(type(layer) is int for layer in dense):
            raise BootError(f"mlp_only_layers must list whole numbers, not {dense}; {RESTORE}")
        sparse = frozenset(range(step - 1, layers, step)) - frozenset(dense)
        if not sparse or text.read(total, int) == 0:
            return None
    if text.count("num_experts_per_tok") > text.count(total):
        raise BootError(f"num_experts_per_tok must not be above {total}; {RESTORE}")
    shared = text.count("shared_expert_intermediate_size") if routing.shared_expert else 0
    return ExpertSpec(
        layers=sparse,
        total=text.count(total),
        top_k=text.count("num_experts_per_tok"),
        renormalise=text.trait(routing.renormalise),
        columns=text.count("moe_intermediate_size"),
        shared_columns=shared,
    )
