"""Describes a booted server, for its log and its `/phase` route."""

from collections.abc import Iterator
from typing import Any

from launcher.job.job import Job
from launcher.logs import format_bytes
from runtime.layout import Layout
from runtime.protocol.messages import Ready

_ROLES = {"pp": "prefill layout", "tp": "decode layout"}


def describe_layout(layout: Layout) -> dict[str, Any]:
    stages: list[dict[str, Any]] = []
    for stage in range(layout.pp):
        ranks = layout.members(stage)
        layers = layout.layers(ranks.start)
        stages.append({"ranks": list(ranks), "layers": [layers[0], layers[-1]]})
        if layout.weights:
            stages[-1]["weights"] = list(layout.weights[ranks.start : ranks.stop])
    return {"pp": layout.pp, "tp": layout.tp, "stages": stages}


def boot_summary(job: Job, ready: Ready) -> Iterator[str]:
    for phase, layout in job.layouts.items():
        role = _ROLES[phase] if len(job.layouts) > 1 else "only layout"
        stages = " | ".join(
            f"layers {_span(stage['layers'])} on rank {_span(stage['ranks'])}{_ratio(stage)}"
            for stage in describe_layout(layout)["stages"]
        )
        yield f"{role} ({phase}): {layout.pp} stage(s) of {layout.tp} rank(s): {stages}"
    if quantisation := job.checkpoint.quantisation:
        yield f"the weights are quantised: {quantisation}"
    if job.scorer_job is not None:
        config = job.config
        yield (
            f"sparse prefill keeps {config.sparse_prefill_keep:g} from "
            f"{config.sparse_prefill_threshold:,} uncached tokens on; its draft model "
            f"{config.sparse_prefill_draft} scores up to {job.max_scored_tokens:,}"
        )
    for rank in ready.ranks:
        yield (
            f"rank {rank.rank}: pid {rank.pid}, {rank.device}, {rank.threads} thread(s), weights "
            f"{format_bytes(rank.weight_bytes)}, pools {format_bytes(rank.pool_bytes)}"
        )
    pages, slots = (sum(ready.stats.pools[pool]) for pool in ("kv", "state"))
    anchors = f"{sum(pool):,} anchor slots, " if (pool := ready.stats.pools.get("anchor")) else ""
    yield (
        f"{pages:,} KV pages of {job.config.page_size} tokens, {slots:,} state slots, {anchors}"
        f"context {ready.context_length:,}, kernels {ready.kernel_backend}, "
        f"policy {job.config.flip_policy}"
    )


def _ratio(stage: dict[str, Any]) -> str:
    weights = stage.get("weights", [])
    return f" as {':'.join(f'{each:g}' for each in weights)}" if len(weights) > 1 else ""


def _span(numbers: list[int]) -> str:
    return str(numbers[0]) if numbers[0] == numbers[-1] else f"{numbers[0]}-{numbers[-1]}"
