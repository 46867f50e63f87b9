"""The model families that we serve. Adding one that needs no new arithmetic touches only this."""

from collections.abc import Mapping
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Routing:
    renormalise: bool | str
    shared_expert: bool
    dense_layers: bool  # it obeys mlp_only_layers and decoder_sparse_step


@dataclass(frozen=True)
class Family:
    model_type: str
    # Every config field that may be missing or null, with what transformers then takes it to be.
    # None means that it follows from other fields. A field that is not listed here is required.
    absent: Mapping[str, object]
    # A trait is fixed for the family, or names the config field that holds it.
    qkv_bias: bool | str = False
    out_bias: bool | str = False
    mlp_bias: bool | str = False
    qk_norm: bool = False
    gated: bool = False
    zero_centred_norms: bool = False
    partial_rotary: bool = False
    layer_types: tuple[str, ...] = ("full_attention", "sliding_attention")
    prefixes: tuple[str, ...] = ("model.",)  # what the decoder's tensor names may start with
    window_everywhere: bool = False  # a sliding window ignores max_window_layers and layer_types
    interleaved_gdn: bool = False
    routing: Routing | None = None


_EVERY_FAMILY: Mapping[str, object] = {
    "tie_word_embeddings": False,
    "rope_type": "default",
    "layer_types": None,
    "is_causal": True,
    "use_sliding_window": False,
    "sliding_window": 4096,
}

_LLAMA = Family(
    model_type="llama",
    absent={
        **_EVERY_FAMILY,
        "num_key_value_heads": None,
        "head_dim": None,
        "rope_theta": 10_000.0,
        "attention_bias": False,
        "mlp_bias": False,
        # Its layers know no window, but transformers' cache obeys one, such as a Mistral's.
        "use_sliding_window": True,
        "sliding_window": None,
    },
    qkv_bias="attention_bias",
    out_bias="attention_bias",
    mlp_bias="mlp_bias",
    window_everywhere=True,
)

_QWEN2 = Family(model_type="qwen2", absent={**_EVERY_FAMILY, "head_dim": None}, qkv_bias=True)

_QWEN3 = Family(
    model_type="qwen3",
    absent={**_EVERY_FAMILY, "attention_bias": False},
    qkv_bias="attention_bias",
    out_bias="attention_bias",
    qk_norm=True,
)

_QWEN3_5 = Family(
    model_type="qwen3_5",
    absent={**_EVERY_FAMILY, "attention_bias": False, "partial_rotary_factor": 0.25},
    qkv_bias="attention_bias",
    out_bias="attention_bias",
    qk_norm=True,
    gated=True,
    zero_centred_norms=True,
    partial_rotary=True,
    layer_types=("full_attention", "linear_attention"),
    # A text-only fine-tune of a published checkpoint is saved under the published names, and
    # some releases of transformers repeat their second part when they save one.
    prefixes=tuple("model." + "language_model." * depth for depth in range(4)),
)

_ALL_SPARSE: Mapping[str, object] = {"decoder_sparse_step": 1, "mlp_only_layers": []}

_QWEN3_MOE = replace(
    _QWEN3,
    model_type="qwen3_moe",
    absent={**_QWEN3.absent, **_ALL_SPARSE, "head_dim": None, "norm_topk_prob": False},
    window_everywhere=True,
    routing=Routing(renormalise="norm_topk_prob", shared_expert=False, dense_layers=True),
)

_QWEN3_NEXT = replace(
    _QWEN3_5,
    model_type="qwen3_next",
    absent={**_QWEN3_5.absent, **_ALL_SPARSE, "norm_topk_prob": True},
    prefixes=("model.",),
    interleaved_gdn=True,
    routing=Routing(renormalise="norm_topk_prob", shared_expert=True, dense_layers=True),
)

_QWEN3_5_MOE = replace(
    _QWEN3_5,
    model_type="qwen3_5_moe",
    routing=Routing(renormalise=True, shared_expert=True, dense_layers=False),
)

FAMILIES: Mapping[str, Family] = {
    "LlamaForCausalLM": _LLAMA,
    "Qwen2ForCausalLM": _QWEN2,
    "Qwen3ForCausalLM": _QWEN3,
    "Qwen3_5ForCausalLM": _QWEN3_5,
    "Qwen3_5ForConditionalGeneration": _QWEN3_5,
    "Qwen3MoeForCausalLM": _QWEN3_MOE,
    "Qwen3NextForCausalLM": _QWEN3_NEXT,
    "Qwen3_5MoeForCausalLM": _QWEN3_5_MOE,
    "Qwen3_5MoeForConditionalGeneration": _QWEN3_5_MOE,
}
