"""Ten times the context and the clients, against the arithmetic; memory; a second boot.

Each large load runs between small ones, so that a steady drift of the machine cancels out.
"""

import math
import time
from argparse import Namespace
from collections.abc import Callable, Sequence
from functools import partial
from statistics import fmean, median

from devtools.bench.figures import markdown, ratios, spread
from devtools.bench.limits import Limits
from devtools.bench.loads import MODELS, WARM_UP, Load, open_model
from devtools.bench.machine import Bandwidth, peak_flops
from devtools.bench.memory import SampledPeak, family, recent_peak
from devtools.bench.timing import StreamTimes, time_stream
from devtools.rigs.server import Server
from launcher.worker.cores import processor_name, usable_cores
from runtime.models.checkpoint.checkpoint import Checkpoint
from runtime.models.spec import ModelSpec

_CONTEXTS = Load(1, 800, 66), Load(1, 8000, 66)
_CLIENTS = Load(16, 4, 4), Load(160, 4, 4)
_SHORT_STREAMS = 2  # on each side of the long one, which is too slow to repeat
# Pools become resident as they are used, so large ones would leave room for any leak.
_POOLS = "--max-total-tokens", "8192", "--max-mamba-cache-size", "176"
_FLAGS = "--pp", "2", "--max-running-requests", "160", *_POOLS
_PROCESS_BYTES = 400e6
_ARITHMETIC = Limits(bandwidth=math.inf, flops=1)  # its seconds count FLOPs
_COLUMNS = "small", "large", "grows by", "FLOPs grow by", "the roofline's time grows by"


def report(options: Namespace) -> None:
    cores = len(usable_cores())
    limits = Limits(Bandwidth(cores).measure(cores), peak_flops(cores))
    print(f"Ten times the work, {' '.join(_FLAGS)}, on {cores} cores of {processor_name()}")
    print(
        f"Medians, with the range of each growth: over {2 * _SHORT_STREAMS} short prompts around "
        f"one long one, and over {options.rounds} round(s) of clients.\n"
        "On the roofline, a step takes as long as its FLOPs or its reads, whichever is longer."
    )
    for name in options.models:
        model = open_model(name)
        print("", *_grow(name, model, limits, options.rounds), sep="\n", flush=True)
        if name == MODELS[0]:
            began = time.perf_counter()
            with Server(model.path, "--pp", "2"):
                print(f"A second boot is ready in {time.perf_counter() - began:.1f} s")


def expected_growth(spec: ModelSpec, limits: Limits) -> tuple[float, float, float]:
    """Of the least time, from the small load to the large: for prefill, decode and many clients."""
    short, long, few, many = (limits.timing(spec, load) for load in (*_CONTEXTS, *_CLIENTS))
    decode = (long.whole - long.first) / (short.whole - short.first)
    return long.first / short.first, decode, many.whole / few.whole


def time_clients(seconds: Callable[[Load], float], rounds: int) -> tuple[list[float], list[float]]:
    """By round: the small load's mean time, and the large one's. Both do the same work in all."""
    few, many = _CLIENTS
    side = [few] * (many.clients // few.clients // 2)
    small, large = [], []
    for _ in range(rounds):
        times = [seconds(load) for load in (*side, many, *side)]
        large.append(times.pop(len(side)))
        small.append(fmean(times))
    return small, large


def _seconds(server: Server, load: Load) -> float:
    return load.send(server.url, load.prompts()).whole


def _stream(server: Server, load: Load) -> tuple[StreamTimes, float]:
    """With the share of its decoded tokens that ran as a tensor group."""
    decoded_in_tp = partial(server.metric, "computed_tokens_total", phase="tp", kind="decode")
    before, (prompt,) = decoded_in_tp(), load.prompts()
    times = time_stream(server, prompt, load.tokens_out)
    server.wait_until_idle()
    return times, (decoded_in_tp() - before) / (load.tokens_out - 1)


def _row(
    title: str, small: Sequence[float], large: Sequence[float], expected: Sequence[float] = ()
) -> list[str]:
    figures = f"{median(small):,.2f}", f"{median(large):,.2f}", spread(ratios(large, small), ".2f")
    return [title, *figures, *([f"{each:.2f}" for each in expected] or ["", ""])]


def _grow(name: str, model: Checkpoint, limits: Limits, rounds: int) -> list[str]:
    (short, long), (few, many) = _CONTEXTS, _CLIENTS
    with SampledPeak() as boot, Server(model.path, *_FLAGS) as server:
        WARM_UP.send(server.url, WARM_UP.prompts())
        boot.stop()
        recent_peak()
        streams = [_stream(server, short) for _ in range(_SHORT_STREAMS)]
        peaks = [recent_peak()]
        long_times, long_share = _stream(server, long)
        peaks.append(recent_peak())
        streams += [_stream(server, short) for _ in range(_SHORT_STREAMS)]
        between = recent_peak()
        _seconds(server, few)
        peaks.append(recent_peak())
        _seconds(server, Load(many.clients, 1, many.tokens_out))  # makes their slots resident
        by_clients = time_clients(partial(_seconds, server), rounds)
        peaks.append(recent_peak())
        ranks, processes = server.get("/server_info")["ranks"], len(family())

    def by_context(figure: Callable[[StreamTimes], float]) -> tuple[list[float], list[float]]:
        return [figure(times) for times, _ in streams], [figure(long_times)] * len(streams)

    prefill, decode, clients = zip(
        *(expected_growth(model.spec, of) for of in (_ARITHMETIC, limits)), strict=True
    )
    lengths = f"{short.tokens_in:,}, {long.tokens_in:,} tokens"
    crowds = f"{few.clients}, {many.clients} clients of {few.tokens_in} in and {few.tokens_out} out"
    first, second = by_context(lambda it: it.first), by_context(lambda it: 1e3 * it.second)
    later, sizes = by_context(lambda it: 1e3 / it.decode_rate), [[it / 1e9] for it in peaks]
    rows = [
        _row(f"prefill of {lengths} (s)", *first, prefill),
        _row("the next token, which waits for any flip (ms)", *second),
        _row(f"each of the {short.tokens_out - 2} after it (ms)", *later, decode),
        _row(f"{crowds} (s)", *by_clients, clients),
        _row("PSS, by context (GB)", sizes[0], sizes[1]),
        _row("PSS, by clients (GB)", sizes[2], sizes[3]),
    ]
    weights, pools = (sum(rank[key] for rank in ranks) for key in ("weight_bytes", "pool_bytes"))
    most, bound = max(boot.most, between, *peaks), weights + pools + processes * _PROCESS_BYTES
    short_share = fmean(share for _, share in streams)
    return [
        *markdown([name, *_COLUMNS], rows),
        f"\nDecoded in TP: {short_share:.0%} and {long_share:.0%} of the tokens.",
        f"Peak PSS from the boot on: {most / 1e6:,.0f} MB of {bound / 1e6:,.0f} allowed (weights "
        f"{weights / 1e6:,.0f}, pools {pools / 1e6:,.0f}, {processes} processes of 400)",
    ]
