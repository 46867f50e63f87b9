"""The tensors that we expect of full-sized models, checked without their weights."""

import json
from math import prod
from pathlib import Path

import pytest
import torch
import transformers

from runtime.layout import Layout
from runtime.models.checkpoint.config import parse_spec
from runtime.models.spec import HEAD

CONFIGS = Path(__file__).parents[4] / "devtools" / "configs"


def config_of(name):
    return json.loads((CONFIGS / name / "config.json").read_text())


def with_vision(text):
    architecture = text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
    return {"architectures": [architecture], "text_config": text, "vision_config": {"depth": 1}}


def qwen3_next():
    """The class's defaults are the sizes of Qwen3-Next-80B-A3B."""
    return transformers.Qwen3NextConfig(architectures=["Qwen3NextForCausalLM"]).to_dict()


@pytest.mark.parametrize(
    ("config", "prefix"),
    [
        (with_vision(config_of("qwen3.5-27b")), "model.language_model."),
        (with_vision(config_of("qwen3.5-35b-a3b")), "model.language_model."),
        (config_of("qwen3-30b-a3b"), "model."),
        (qwen3_next(), "model."),
    ],
    ids=["qwen3.5-27b", "qwen3.5-35b-a3b", "qwen3-30b-a3b", "qwen3-next-80b-a3b"],
)
def test_names_and_shapes_are_those_of_transformers(config, prefix):
    spec, model_class = parse_spec(config), getattr(transformers, config["architectures"][0])
    with torch.device("meta"):
        model = model_class(model_class.config_class.from_dict(config))
    theirs = {
        name: tuple(tensor.shape)
        for name, tensor in model.state_dict().items()
        if not name.startswith("model.visual.")
    }
    ours = {key: each.shape for key, each in spec.as_stored(lambda _: True).tensors().items()}
    assert {key if key == HEAD else prefix + key: shape for key, shape in ours.items()} == theirs


def parameters(spec):
    return sum(prod(each.shape) for each in spec.tensors().values())


def test_the_totals_are_those_of_the_published_files():
    """These cover what transformers has no module for: the draft head, and single experts."""
    assert 2 * parameters(parse_spec(config_of("qwen3-30b-a3b"))) == 61_064_245_248  # bytes

    spec, vision = parse_spec(config_of("qwen3.5-27b")), 460_730_096
    assert parameters(spec.with_draft_head()) + vision == 27_781_427_952

    spec, vision = parse_spec(config_of("qwen3.5-35b-a3b")), 446_571_248
    drafting = spec.with_draft_head()
    assert parameters(drafting) + vision == 35_951_822_704
    assert len(drafting.tensors()) - len(spec.tensors()) == 785


def test_a_token_meets_only_the_activated_parameters():
    spec = parse_spec(config_of("qwen3-30b-a3b"))
    unchosen = 48 * (128 - 8) * 3 * 768 * 2048
    activated = spec.active_parameters(Layout.even(spec.geometry, 1, 1), 0)
    assert activated == pytest.approx(parameters(spec) - unchosen, rel=0.005)
