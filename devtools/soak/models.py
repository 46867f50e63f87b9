"""The soak's two models, shaped so that `auto` flips and that text can be judged.

Their MLPs are wide and their hidden states narrow. So a step is mostly weights, which a tensor
group reads in half the time, while its all-reduces make prompts slow on a slow link.
"""

import random
import string
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

from devtools.model_maker import make_model
from devtools.models.chat_templates import END, TEMPLATES, backend_for
from devtools.models.draft_head import make_drafting_model
from devtools.models.oracle import TOLERANCE, Oracle
from devtools.models.quantiser import group, quantise
from devtools.models.recipes import RECIPES
from runtime.models.checkpoint.source import SINGLE_FILE

_SHAPE = {
    "vocab_size": 288,
    "hidden_size": 128,
    "intermediate_size": 32_768,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": 32_768,
}
# The models all but never write another token, so a reply's text gives its ids back.
_WRITTEN = string.ascii_letters + string.digits
_DAMPING = 0.1


@dataclass(frozen=True)
class SoakModel:
    """A checkpoint, and how it is served and judged."""

    served: Path
    reference: Path  # the same weights, as transformers reads them
    drafter: str
    room: int  # a rank's bytes beside both layouts' weights: for about 3,000 tokens
    tolerance: float  # of a logprob
    dtype: str = "float32"


def _hybrid(folder: Path) -> SoakModel:
    plain = _chat_model("micro-hybrid", "xml", folder / "plain")
    model = make_drafting_model(plain, folder / "model")
    # A hundredth of the usual. One wrong page among 2,000 moves a logprob by only 1e-4.
    return SoakModel(model, model, "NEXTN", room=3 << 20, tolerance=2e-5)


def _windowed(folder: Path) -> SoakModel:
    plain = _chat_model("tiny-gemma4", "gemma", folder / "plain", sliding_window=40)
    pair = quantise(plain, folder, [group(num_bits=4, strategy="group", group_size=32)])
    # Gemma 4's attention is so sharp that transformers' float32 is up to 8e-4 from its float64.
    return SoakModel(pair.quantised, pair.widened, "NGRAM", room=7 << 18, tolerance=TOLERANCE)


MODELS: dict[str, Callable[[Path], SoakModel]] = {"hybrid": _hybrid, "windowed": _windowed}


def hybrid_in_16_bits(folder: Path) -> SoakModel:
    """The hybrid at the default dtype, which may be as far off as transformers is in bfloat16."""
    model, rng = _hybrid(folder), random.Random(0)
    tokens = rng.choices(range(_SHAPE["vocab_size"]), k=1000)
    exact, rounded = (
        Oracle(model.reference, dtype).logprobs(tokens[:1], tokens[1:])
        for dtype in (torch.float32, torch.bfloat16)
    )
    return replace(
        model, dtype="auto", room=13 << 17, tolerance=float((exact - rounded).abs().max())
    )


def _chat_model(name: str, form: str, folder: Path, **fields: int) -> Path:
    """A test model's family in the soak's shape, with a template for this form of calls."""
    recipe, template = RECIPES[name], TEMPLATES[form]
    make_model(replace(recipe, config={**recipe.config, **_SHAPE, **fields}), folder)
    backend = backend_for(template, ["<|pad|>", "<|turn|>", END])  # the ids that the config names
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token=END, chat_template=template
    ).save_pretrained(folder)

    tensors = load_file(folder / SINGLE_FILE)
    head = tensors.get("lm_head.weight", tensors["model.embed_tokens.weight"])
    scales = torch.full((len(head), 1), _DAMPING)
    scales[backend.encode(_WRITTEN).ids] = 1
    head *= scales
    save_file(tensors, folder / SINGLE_FILE, {"format": "pt"})
    return folder
