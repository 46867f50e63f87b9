"""Qwen3-MoE, and the fields of experts that the later Qwen families share."""

from runtime.errors import BootError
from runtime.models.families.family import Family
from runtime.models.families.qwen3 import Qwen3
from runtime.models.fields import RESTORE
from runtime.models.layers.block import FeedForwardSpec
from runtime.models.layers.experts import ExpertSpec

ALL_SPARSE = {"decoder_sparse_step": 1, "mlp_only_layers": []}


class Qwen3Moe(Qwen3):
    """Reads the config of a Qwen3 with experts in some or all layers."""

    model_type = "qwen3_moe"
    defaults = Qwen3.defaults | ALL_SPARSE | {"head_dim": None, "norm_topk_prob": False}
    window_everywhere = True

    def feed_forward(self, index: int) -> FeedForwardSpec:
        if not is_sparse(self, index):
            return self.mlp()
        return experts(self, self.field("norm_topk_prob", bool), shared=False)


def is_sparse(family: Family, index: int) -> bool:
    """Whether a layer has experts, in a family that may mix them with plain MLPs."""
    step, dense = family.count("decoder_sparse_step"), family.field("mlp_only_layers", list[int])
    return (index + 1) % step == 0 and index not in dense and family.field(_total(family), int) != 0


def experts(family: Family, renormalise: bool, shared: bool) -> ExpertSpec:
    total, top_k = family.count(_total(family)), family.count("num_experts_per_tok")
    if top_k > total:
        raise BootError(f"num_experts_per_tok must not be above {_total(family)}; {RESTORE}")
    columns = family.count("shared_expert_intermediate_size") if shared else 0
    return ExpertSpec(total, top_k, renormalise, family.count("moe_intermediate_size"), columns)


def _total(family: Family) -> str:
    """The field that counts the experts. transformers 5 saves Qwen3-MoE's under another name."""
    renamed = "num_local_experts" in family.values and "num_experts" not in family.values
    return "num_local_experts" if renamed else "num_experts"
