import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from devtools.model_maker import cached_model
from runtime.errors import BootError
from runtime.models.checkpoint.checkpoint import Checkpoint
from runtime.models.loader import Loader

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
COMMIT = "0" * 40


@pytest.fixture
def copy_of(tmp_path):
    """Copies a test model, and lets `edit` change the tensors of its single file."""

    def copy(name, edit=None):
        folder = shutil.copytree(cached_model(name), tmp_path / name)
        if edit:
            tensors = load_file(cached_model(name) / "model.safetensors")
            edit(tensors)
            save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
        return folder

    return copy


def refusal(model):
    with pytest.raises(BootError) as raised:
        Checkpoint.open(str(model))
    message = str(raised.value)
    assert "\n" not in message
    assert "; " in message, "no remedy"
    return message


def weight_map(folder):
    return json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]


def test_vision_and_draft_tensors_are_not_counted():
    plain = load_file(cached_model("tiny-hybrid") / "model.safetensors")
    folder = cached_model("tiny-hybrid-published")
    assert any(name.startswith("mtp.") for name in weight_map(folder))
    assert any(name.startswith("model.visual.") for name in weight_map(folder))
    assert len(set(weight_map(folder).values())) > 1
    checkpoint = Checkpoint.open(str(folder))
    assert checkpoint.weight_bytes == sum(tensor.nbytes for tensor in plain.values())
    assert checkpoint.dtype == "bfloat16"


@pytest.mark.parametrize("depth", [1, 3])
def test_a_fine_tune_may_keep_or_repeat_the_published_prefix(copy_of, depth):
    prefix = "model." + "language_model." * depth

    def rename(tensors):
        for name in list(tensors):
            tensors[name.replace("model.", prefix)] = tensors.pop(name)

    checkpoint = Checkpoint.open(str(copy_of("tiny-hybrid", rename)))
    assert checkpoint.tensors["norm.weight"].name == f"{prefix}norm.weight"


@pytest.mark.parametrize(
    ("cast", "expected"),
    [
        (lambda name, tensor: tensor.half(), "float16"),
        (lambda name, tensor: tensor.float() if tensor.ndim != 2 else tensor, "bfloat16"),
        (lambda name, tensor: tensor.half() if name == HEAD else tensor, "float32"),
    ],
)
def test_the_dtype_is_that_of_the_matrices_whatever_the_config_says(copy_of, cast, expected):
    folder = copy_of("tiny-hybrid", lambda t: t.update({k: cast(k, v) for k, v in t.items()}))
    assert Checkpoint.open(str(folder)).dtype == expected


@pytest.mark.parametrize(
    "edit",
    [
        lambda tensors: None,
        lambda tensors: tensors.update({HEAD: tensors[EMBEDDING].clone()}),
        lambda tensors: tensors.update({HEAD: -tensors[EMBEDDING]}),
        lambda tensors: tensors.update({HEAD: tensors.pop(EMBEDDING)}),
    ],
    ids=["embedding only", "equal head", "other head", "head only"],
)
def test_a_tied_config_gets_the_matrices_that_transformers_uses(copy_of, edit):
    folder = copy_of("tiny-hybrid-tied", edit)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    checkpoint = Checkpoint.open(str(folder))
    loader, rows = Loader(checkpoint, torch.float32), range(checkpoint.spec.vocabulary)
    assert torch.equal(loader.embedding(rows).weight, model.model.embed_tokens.weight)
    assert torch.equal(loader.head(rows).weight, model.lm_head.weight)


@pytest.mark.parametrize(
    ("model", "name"),
    [
        ("tiny-hybrid", HEAD),
        ("tiny-hybrid", "model.layers.5.linear_attn.dt_bias"),
        ("tiny-hybrid-tied", EMBEDDING),
        ("tiny-llama", "model.layers.3.mlp.down_proj.bias"),
        ("tiny-qwen2", "model.layers.0.self_attn.k_proj.bias"),
        ("tiny-qwen3", "model.layers.1.self_attn.q_norm.weight"),
    ],
)
def test_a_missing_tensor_is_named(copy_of, model, name):
    assert name in refusal(copy_of(model, lambda tensors: tensors.pop(name)))


@pytest.mark.parametrize("name", ["model.layers.1.self_attn.o_proj.bias", "model.norm.bias"])
def test_a_bias_that_the_config_does_not_call_for_is_named(copy_of, name):
    assert name in refusal(copy_of("tiny-qwen2", lambda t: t.update({name: torch.ones(80)})))


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda tensor: tensor.T.contiguous(), "[168, 80] but config.json implies [80, 168]"),
        (lambda tensor: tensor.to(torch.int8), "I8"),
        (lambda tensor: tensor.to(torch.float8_e4m3fn), "F8_E4M3"),
    ],
)
def test_a_misshapen_or_quantised_tensor_is_named(copy_of, change, said):
    name = "model.layers.2.mlp.down_proj.weight"
    message = refusal(copy_of("tiny-qwen3", lambda t: t.update({name: change(t[name])})))
    assert name in message
    assert said in message


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: file.unlink(),
        lambda file: os.truncate(file, file.stat().st_size - 1),
        lambda file: os.truncate(file, 100),
        lambda file: os.truncate(file, 0),
        lambda file: file.write_text("version https://git-lfs.github.com/spec/v1\n"),
    ],
)
def test_a_missing_or_damaged_shard_is_named(copy_of, damage):
    folder = copy_of("tiny-hybrid-published")
    shard = folder / weight_map(folder)[HEAD]
    damage(shard)
    assert shard.name in refusal(folder)


def test_other_formats_and_wrong_paths_are_told_apart(copy_of, tmp_path):
    folder = copy_of("tiny-llama")
    assert "give the folder" in refusal(folder / "model.safetensors")
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    assert ".bin" in refusal(folder)
    assert "no config.json" in refusal(tmp_path)
    (tmp_path / "model.gguf").write_bytes(b"GGUF")
    assert "GGUF" in refusal(tmp_path)
    assert "GGUF" in refusal(tmp_path / "model.gguf")
    assert "no folder" in refusal(tmp_path / "elsewhere")
    assert "no folder" in refusal("")
    assert "no folder" in refusal("~nobody-here/model")
    assert "neither a folder nor a model" in refusal("not a name")


def test_a_cached_model_opens_offline_and_without_torch(tmp_path):
    entry = tmp_path / "models--owner--model"
    snapshot = shutil.copytree(cached_model("tiny-hybrid-published"), entry / "snapshots" / COMMIT)
    (entry / "refs").mkdir()
    (entry / "refs" / "main").write_text(COMMIT)
    script = f"""
import sys
from runtime.errors import BootError
from runtime.models.checkpoint.checkpoint import Checkpoint

Checkpoint.open({str(snapshot)!r})
assert "huggingface_hub" not in sys.modules
print(Checkpoint.open("owner/model").path)
assert not {{"torch", "transformers"}} & set(sys.modules)
try:
    Checkpoint.open("owner/other")
except BootError as error:
    print(error)
"""
    environment = os.environ | {"HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    path, error = subprocess.check_output(
        [sys.executable, "-c", script], env=environment, text=True
    ).splitlines()
    assert path == str(snapshot)
    assert "'owner/other' is not a folder" in error
