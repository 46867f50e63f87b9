"""Makes a test model in which chosen tokens overflow, and no other is affected."""

import shutil
from pathlib import Path

from safetensors.torch import load_file, save_file

from runtime.models.checkpoint.source import SINGLE_FILE

OVERFLOWING = 256  # the first special token; no prompt of bytes holds one

_WRITERS = "embed_tokens", "o_proj", "out_proj", "down_proj"  # of the residual stream
_WEIGHT = {"float16": 60_000.0, "float32": 3e38}


def make_overflowing_model(model: Path, folder: Path, dtype: str, *matrices: str) -> Path:
    """Copy an untied model, so that token `OVERFLOWING + i` overflows `dtype` in `matrices[i]`.

    Only that token has anything in channel i of the residual stream, which the matrix's last row
    reads with a huge weight.
    """
    shutil.copytree(model, folder)
    tensors = load_file(folder / SINGLE_FILE)
    for name, tensor in tensors.items():
        if name.split(".")[-2] in _WRITERS:
            (tensor.T if "embed" in name else tensor)[: len(matrices)] = 0
    for channel, matrix in enumerate(matrices):
        tensors["model.embed_tokens.weight"][OVERFLOWING + channel, channel] = 1000
        tensors[f"{matrix}.weight"][-1, channel] = _WEIGHT[dtype]
    save_file(tensors, folder / SINGLE_FILE, {"format": "pt"})
    return folder
