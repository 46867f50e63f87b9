"""A test hybrid whose draft head is often right, and that head as transformers' layers run it."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from devtools.models.oracle import TOLERANCE, Oracle
from runtime.models.checkpoint.source import SINGLE_FILE

_OUTPUTS = "o_proj.weight", "out_proj.weight", "down_proj.weight"
_DAMPING = 0.1


def make_drafting_model(hybrid: Path, folder: Path) -> Path:
    """From one of `model_maker`'s plain, untied hybrids.

    Its layers' outputs are damped, so that the last token mostly decides the next, and the head
    mostly passes that token on. The context still moves logprobs far beyond the tolerance, and
    the head's cache and hidden state change some of its drafts.
    """
    shutil.copytree(hybrid, folder)
    tensors = load_file(folder / SINGLE_FILE)
    last = max(int(name.split(".")[2]) for name in tensors if name.startswith("model.layers."))
    for name in [name for name in tensors if name.startswith(f"model.layers.{last}.")]:
        own = name.replace(f"model.layers.{last}.", "mtp.layers.0.")
        tensors[own] = tensors[name].flip(0) * (2 if name.endswith(_OUTPUTS) else 1)
    for name in tensors:
        if name.endswith(_OUTPUTS):
            tensors[name] *= _DAMPING
    norm = tensors["model.norm.weight"]
    identity = torch.eye(len(norm), dtype=norm.dtype)
    tensors |= {
        "mtp.fc.weight": torch.cat([identity, _DAMPING * identity.roll(1, 0)], 1),
        "mtp.pre_fc_norm_embedding.weight": norm.roll(1) / 4,
        "mtp.pre_fc_norm_hidden.weight": norm.roll(2),
        "mtp.norm.weight": norm * 0.75,
    }
    save_file(tensors, folder / SINGLE_FILE, {"format": "pt"})
    return folder


class HeadOracle:
    """Checks draft tokens against a draft head that is run with transformers' layers."""

    def __init__(self, oracle: Oracle, folder: Path) -> None:
        """`oracle` is that of the model in `folder`."""
        self._model = model = oracle.model
        tensors = {name: x.float() for name, x in load_file(folder / SINGLE_FILE).items()}
        if experts := getattr(model.config, "num_experts", 0):
            tensors |= _fused(tensors, experts)
        self._join = tensors["mtp.fc.weight"]
        self._layer = type(model.model.layers[-1])(model.config, len(model.model.layers) - 1)
        self._norms = {
            name: type(model.model.norm)(model.config.hidden_size, model.config.rms_norm_eps)
            for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm")
        }
        for name, module in [("layers.0", self._layer), *self._norms.items()]:
            module.load_state_dict(
                {key: tensors[f"mtp.{name}.{key}"] for key in module.state_dict()}
            )

    @torch.no_grad()
    def check(self, text: list[int], drafts: dict[int, list[int]]) -> None:
        """Assert that the head proposes `drafts[i]` after the token at index i of the text."""
        hidden = self._model.model(torch.tensor([text]), use_cache=False).last_hidden_state[0]
        for index, proposal in drafts.items():
            tokens = text[: index + 1]
            before = torch.cat([torch.zeros_like(hidden[:1]), hidden[:index]])
            for draft in proposal:
                after = self._last_output(tokens, before)
                logits = self._model.lm_head(after)
                assert logits.max() - logits[draft] <= TOLERANCE, (
                    f"the head proposes {logits.argmax()} after {len(tokens)} tokens, not {draft}"
                )
                tokens, before = [*tokens, draft], torch.cat([before, after[None]])

    def _last_output(self, tokens: list[int], before: Tensor) -> Tensor:
        decoder, norms = self._model.model, self._norms
        embedded = norms["pre_fc_norm_embedding"](decoder.embed_tokens(torch.tensor(tokens)))
        x = (torch.cat([embedded, norms["pre_fc_norm_hidden"](before)], 1) @ self._join.T)[None]
        axes = (3, 1) if "mrope_section" in self._model.config.rope_parameters else (1,)
        rotations = decoder.rotary_emb(x, torch.arange(len(tokens)).expand(*axes, -1))
        mask = torch.full((len(tokens), len(tokens)), -torch.inf).triu(1)[None, None]
        x = self._layer(x, position_embeddings=rotations, attention_mask=mask)
        return norms["norm"](x[0, -1])


def _fused(tensors: dict[str, Tensor], experts: int) -> dict[str, Tensor]:
    """The head's experts, as transformers holds them."""
    module = "mtp.layers.0.mlp.experts"
    gate, up, down = (
        torch.stack([tensors[f"{module}.{at}.{part}_proj.weight"] for at in range(experts)])
        for part in ("gate", "up", "down")
    )
    return {f"{module}.gate_up_proj": torch.cat([gate, up], 1), f"{module}.down_proj": down}
