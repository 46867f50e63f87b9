"""Turns a run into figures, and those into text."""

from collections import Counter
from collections.abc import Iterable
from statistics import fmean

import numpy
from msgspec import Struct, structs

from launcher.tools.bench.driver import BenchRun

_ERRORS_SHOWN = 5


class Spread(Struct, frozen=True):
    """The mean, percentiles and maximum of one measurement."""

    mean: float
    p50: float
    p90: float
    p99: float
    max: float


class Summary(Struct, frozen=True):
    """A benchmark run's figures, in seconds. A failed request adds only its time to them."""

    completed: int
    failed: int
    errors: dict[str, int]  # the commonest first
    seconds: float
    prompt_tokens: int
    cached_tokens: int
    output_tokens: int
    requests_per_second: float
    output_tokens_per_second: float
    total_tokens_per_second: float
    longest_stall: float
    ttft: Spread | None
    inter_token_latency: Spread | None
    time_per_output_token: Spread | None
    request_latency: Spread | None
    request_tokens_per_second: Spread | None


def spread(values: Iterable[float]) -> Spread | None:
    if not (listed := list(values)):
        return None
    return Spread(fmean(listed), *numpy.percentile(listed, [50, 90, 99, 100]).tolist())


def summarize(run: BenchRun) -> Summary:
    good = [reply for reply in run.replies if reply.error is None]
    errors = Counter(reply.error for reply in run.replies if reply.error is not None)
    prompt = sum(reply.prompt_tokens for reply in good)
    output = sum(reply.output_tokens for reply in good)
    gaps = [gap for reply in good for gap in reply.gaps]
    return Summary(
        completed=len(good),
        failed=errors.total(),
        errors=dict(errors.most_common()),
        seconds=run.seconds,
        prompt_tokens=prompt,
        cached_tokens=sum(reply.cached_tokens for reply in good),
        output_tokens=output,
        requests_per_second=len(good) / run.seconds,
        output_tokens_per_second=output / run.seconds,
        total_tokens_per_second=(prompt + output) / run.seconds,
        longest_stall=max(gaps, default=0.0),
        ttft=spread(reply.ttft for reply in good),
        inter_token_latency=spread(gaps),
        time_per_output_token=spread(
            sum(reply.gaps) / (reply.output_tokens - 1) for reply in good if reply.output_tokens > 1
        ),
        request_latency=spread(reply.ended - reply.sent for reply in good),
        request_tokens_per_second=spread(
            reply.output_tokens / (reply.ended - reply.sent) for reply in good
        ),
    )


def render(summary: Summary) -> str:
    facts = {
        "requests": f"{summary.completed:,} completed, {summary.failed:,} failed, "
        f"in {summary.seconds:.2f} s",
        "tokens": f"{summary.prompt_tokens:,} in ({summary.cached_tokens:,} cached), "
        f"{summary.output_tokens:,} out",
        "throughput": f"{summary.output_tokens_per_second:,.1f} output tokens/s, "
        f"{summary.total_tokens_per_second:,.1f} with prompts, "
        f"{summary.requests_per_second:,.2f} requests/s",
        "longest stall": f"{summary.longest_stall * 1e3:,.1f} ms",
    }
    lines = [f"{name:15}{value}" for name, value in facts.items()]
    if summary.completed:
        lines += ["", " " * 30 + "".join(f"{name:>10}" for name in Spread.__struct_fields__)]
    for name, figures, unit in (
        ("time to first token (ms)", summary.ttft, 1e3),
        ("inter-token latency (ms)", summary.inter_token_latency, 1e3),
        ("time per output token (ms)", summary.time_per_output_token, 1e3),
        ("request latency (ms)", summary.request_latency, 1e3),
        ("output tokens/s of a request", summary.request_tokens_per_second, 1),
    ):
        if figures is not None:
            cells = "".join(f"{value * unit:10,.1f}" for value in structs.astuple(figures))
            lines.append(f"{name:30}{cells}")
    errors = [f"{count:,} failed: {error}" for error, count in summary.errors.items()]
    if len(errors) > _ERRORS_SHOWN:
        errors[_ERRORS_SHOWN:] = ["and others, which --json lists"]
    return "\n".join(lines + ([""] if errors else []) + errors)
