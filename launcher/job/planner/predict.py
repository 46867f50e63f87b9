"""Calculates the `Costs` that the probe would measure."""

from dataclasses import dataclass
from itertools import accumulate

from launcher.job.job import Job
from launcher.job.planner.cluster import ClusterSpec
from launcher.job.planner.moves import predict_move
from launcher.job.planner.steps import StepModel, StepShape, cluster_efficiency
from runtime.layout import Layout
from runtime.phase_flip.costs import Costs, LayoutCosts, TimeCurve


@dataclass(frozen=True)
class Workload:
    """The load to plan for: `streams` equal requests that arrive together."""

    prompt: int = 4096  # to prefill
    output: int = 512
    streams: int = 1
    cached: int = 0  # before the prompt, left in the decode layout by an earlier turn

    @property
    def length(self) -> int:
        return self.cached + self.prompt + self.output


def predict_costs(
    job: Job, cluster: ClusterSpec, workload: Workload, refilled_bytes: int = 0
) -> Costs:
    """For each of the job's layouts, with attention over the workload's mean context.

    A curve knows a step only by its tokens. Up to `workload.streams` of them are taken as one
    token of each stream, and more as a chunk of one prompt. `refilled_bytes` are the most weights
    that any rank copies from host memory in a flip, which `predict_memory` gives.
    """
    move = predict_move(job, cluster, workload.cached + workload.prompt)
    # Even an empty flip is a plan that every rank executes. Refills are taken as not overlapped.
    return Costs(
        {phase: _layout_costs(job, each, cluster, workload) for phase, each in job.layouts.items()},
        seconds_per_byte=move.seconds / move.size if move.size else 0.0,
        flip_seconds=cluster_efficiency(cluster).step_seconds + refilled_bytes / cluster.host_rate,
    )


def _layout_costs(
    job: Job, layout: Layout, cluster: ClusterSpec, workload: Workload
) -> LayoutCosts:
    model, streams = StepModel(job, layout, cluster), workload.streams
    most = max(job.chunk_size, 2 * streams)
    sizes = sorted({*(1 << power for power in range(most.bit_length())), streams, most})
    times = [
        model.time(
            StepShape(size, size, workload.length - workload.output / 2)
            if size <= streams
            else StepShape(size, 1, workload.cached + workload.prompt / 2)
        )
        for size in sizes
    ]
    # A curve never falls, though a short chunk can be cheaper than a token of many streams.
    slowest, latency = (tuple(accumulate(each, max)) for each in zip(*times, strict=True))
    curves = TimeCurve(tuple(sizes), slowest), TimeCurve(tuple(sizes), latency)
    return LayoutCosts(layout.pp, *curves, model.link_seconds())
