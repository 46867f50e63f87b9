"""Tells an operator at boot when other layouts on the same ranks would be far faster."""

from dataclasses import replace
from math import prod, sqrt

from msgspec import structs

from launcher.job.job import Job
from launcher.job.planner.choices import choices, layout_flags
from launcher.job.planner.cluster import PCIE, ClusterSpec, DeviceSpec, LinkSpec, shared_memory
from launcher.job.planner.model import planned_job
from launcher.job.planner.outcome import predict_outcome
from launcher.job.planner.predict import Workload, predict_costs
from launcher.job.planner.steps import StepModel, StepShape
from runtime.phase_flip.costs import Costs
from runtime.protocol.plan import Phase

_FAR_WORSE = 1.5  # beyond what a prediction that is 25% off could explain
_AGREEMENT = 0.25
_TIE = 0.95
_INFINITE, _PRECISION = 1e18, 1.01  # of a rate
_ROUNDS = 4  # each rate is solved for in turn, given the others
# Short chat, a long prompt, and a batch.
_WORKLOADS = Workload(256, 256), Workload(4096, 256), Workload(1024, 256, streams=8)


def layout_warning(job: Job, costs: Costs, gpu: bool = False, cores: int = 1) -> str | None:
    """Name far faster layouts, if one set of rates explains all the costs that the probe measured.
    One layout alone cannot tell a slow device from a slow link. `cores` are a rank's."""
    ranks = job.config.ranks
    if len(costs.layouts) == 1 or not job.is_large:
        return None
    if job.config.rank_weights:  # the devices differ, and the curves do not say how
        return None
    if (cluster := _infer_cluster(job, costs, gpu, cores)) is None:
        return None

    def seconds(choice: Job) -> list[float]:
        found = []
        for workload in _WORKLOADS:
            predicted = predict_costs(choice, cluster, workload)
            predicted = structs.replace(predicted, flip_seconds=costs.flip_seconds)
            found.append(predict_outcome(choice, predicted, workload).seconds)
        return found

    # The policy is the operator's to choose, so a pair of layouts is judged at its best.
    chosen = seconds(planned_job(replace(job.config, flip_policy="auto"), job.checkpoint))
    gains = {
        layout_flags(choice.config): [a / b for a, b in zip(chosen, seconds(choice), strict=True)]
        for choice in choices(job, ranks)
        if choice.config.decode_pp <= choice.config.pp
    }
    # The other choice must win by far on one workload, and lose on none.
    better = {
        flags: each
        for flags, each in gains.items()
        if min(each) >= _TIE and max(each) >= _FAR_WORSE
    }
    if not better:
        return None
    best = max(better, key=lambda flags: prod(better[flags]))
    return (
        f"{layout_flags(job.config)} is predicted to take up to {max(better[best]):.1f} times as "
        f"long as {best} on these ranks; use that, or compare them with `flipserve plan`"
    )


def _infer_cluster(job: Job, costs: Costs, gpu: bool, cores: int) -> ClusterSpec | None:
    """Fit equal devices on equal links to the costs. The layout with the most stages says most
    about the devices, and the other one about the links."""
    wide, deep = sorted(costs.layouts, key=lambda phase: costs.layouts[phase].stages)
    # The links to infer are those between nodes; on one node, those between its ranks.
    ranks, nodes = job.config.ranks, len(job.topology.names) if job.topology else job.config.nnodes
    per_node = -(-ranks // nodes) if nodes > 1 else 1
    many = costs.layouts[deep].latency.tokens[-1]
    rates = dict.fromkeys(("flops", "bandwidth", "link", "messages"), _INFINITE)

    def cluster() -> ClusterSpec:
        link = LinkSpec(rates["link"], 1 / rates["messages"])
        device = DeviceSpec(0, rates["bandwidth"], rates["flops"])
        local = PCIE if gpu else shared_memory(device.bandwidth)
        return ClusterSpec((device,) * ranks, per_node, gpu, local, link, cores=cores)

    def ratio(phase: Phase, tokens: int) -> float:
        """Predicted time over measured time."""
        model = StepModel(job, job.layouts[phase], cluster())
        measured = costs.layouts[phase].latency(tokens)
        return model.time(StepShape(tokens, 1, tokens / 2)).latency / measured

    evidence = {
        "flops": (deep, many),
        "bandwidth": (deep, 1),
        "link": (wide, many),
        "messages": (wide, 1),
    }
    for _ in range(_ROUNDS):
        for name, (phase, tokens) in evidence.items():
            low, high = 1.0, _INFINITE
            while high > _PRECISION * low:
                rates[name] = sqrt(low * high)
                too_slow = ratio(phase, tokens) > 1
                low, high = (rates[name], high) if too_slow else (low, rates[name])
    agrees = all(abs(ratio(*point) - 1) < _AGREEMENT for point in evidence.values())
    return cluster() if agrees else None
