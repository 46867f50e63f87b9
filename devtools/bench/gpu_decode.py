"""How much of a card's memory bandwidth one stream's decode uses, on an 8B-sized model."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file

from devtools.bench.timing import time_stream
from devtools.model_maker import cached_model
from devtools.rigs.load import random_prompts
from devtools.rigs.server import Server
from runtime.models.checkpoint.config import read_spec
from runtime.models.spec import EMBEDDING, HEAD

QWEN3_8B = {
    "vocab_size": 151_936,
    "hidden_size": 4096,
    "intermediate_size": 12_288,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_LAYER_BYTES, _OTHER_BYTES = 386 << 20, 5 << 30  # the latter: embedding, head, pools and graphs
_TARGET = 0.7  # of the card's nominal bandwidth


def write_model(folder: Path, sizes: dict[str, int]) -> int:
    """A Qwen3 whose weights repeat one run of noise, which is quick to make and as slow to read
    as any. Returns the bytes that a decode step reads."""
    shutil.copytree(cached_model("tiny-qwen3"), folder, ignore=shutil.ignore_patterns("model.*"))
    config = json.loads((folder / "config.json").read_text()) | sizes
    config["layer_types"] = ["full_attention"] * sizes["num_hidden_layers"]
    (folder / "config.json").write_text(json.dumps(config))
    noise = (torch.randn(1_000_003) * sizes["hidden_size"] ** -0.5).bfloat16()
    files, read = {}, 0
    for key, (shape, _) in read_spec(folder / "config.json").tensors().items():
        count = torch.Size(shape).numel()
        tensor = noise.repeat(count // len(noise) + 1)[:count].view(shape)
        name = key if key == HEAD else f"model.{key}"
        files[name] = f"{name}.safetensors"
        save_file({name: tensor if len(shape) > 1 else tensor + 1}, folder / files[name])
        read += 0 if key == EMBEDDING else tensor.nbytes
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return read


def bytes_per_second(sizes: dict[str, int], *flags: str) -> tuple[float, float]:
    """The weights' bytes, and the tokens, that one stream gets through in a second."""
    with tempfile.TemporaryDirectory() as scratch:
        model = Path(scratch, "model")
        read = write_model(model, sizes)
        with Server(
            model, "--context-length", "1024", "--max-running-requests", "4", *flags
        ) as server:
            prompts = random_prompts("decode", [16] * 3)
            rate = max(time_stream(server, prompt, 128).decode_rate for prompt in prompts)
    return read * rate, rate


def judge(speed: float, nominal: float) -> tuple[bool, str]:
    passed = speed >= _TARGET * nominal
    return passed, (
        f"{'passed' if passed else 'FAILED'}: {speed / nominal:.1%} of the card's nominal "
        f"{nominal / 1e9:.0f} GB/s, against a target of {_TARGET:.0%}"
    )


def report() -> tuple[bool, str]:
    card = torch.cuda.get_device_properties(0)
    fitting = max(1, (torch.cuda.mem_get_info(0)[0] * 4 // 5 - _OTHER_BYTES) // _LAYER_BYTES)
    layers = min(QWEN3_8B["num_hidden_layers"], fitting)
    speed, rate = bytes_per_second(QWEN3_8B | {"num_hidden_layers": layers}, "--device", "cuda")
    # The clock is in kHz, and the memory transfers on both of its edges.
    nominal = 2e3 * card.memory_clock_rate * card.memory_bus_width / 8
    passed, verdict = judge(speed, nominal)
    return passed, (
        f"{card.name}, {layers} of Qwen3-8B's 36 layers in bfloat16, one stream over HTTP: "
        f"{rate:.1f} tokens/s, which reads {speed / 1e9:.0f} GB/s of weights.\n{verdict}"
    )


if __name__ == "__main__":
    fast_enough, text = report()
    print(text)
    sys.exit(not fast_enough)
