"""One server's Prometheus metrics. Gauges and most counters are read from the leader's `SchedulerStats`."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, product
from typing import NamedTuple, get_args

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
    SummaryMetricFamily,
)
from prometheus_client.registry import Collector

from runtime.observability.store_stats import StoreStats, store_families
from runtime.protocol.messages import DeclineReason, FlipRecord, Ready, SchedulerStats
from runtime.protocol.plan import POOLS, Phase, RefusalReason, other_phase
from runtime.protocol.store import Tier

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_PHASES: tuple[Phase, ...] = get_args(Phase)
_CAUSES = ("flip", "hit")
_FINISH_REASONS = ("stop", "length", "abort", "error")
_STATUSES = (200, 400, 401, 403, 404, 405, 408, 413, 429, 499, 500, 503)
_SECONDS = (
    *(0.001, 0.0025, 0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5),
    *(1.0, 2.0, 3.5, 5.0, 10.0, 20.0, 40.0, 80.0, 160.0, 320.0, 640.0),
)


def direction(to: Phase) -> str:
    """The name of a flip, in metrics, log markers and routes alike."""
    return f"{other_phase(to)}_to_{to}"


class Durations:
    """A histogram without a lock, since it is fed once per token and only from one thread."""

    def __init__(self) -> None:
        self.counts = [0] * (len(_SECONDS) + 1)
        self.seconds = 0.0

    def observe(self, seconds: float, times: int = 1) -> None:
        self.counts[bisect_left(_SECONDS, seconds)] += times
        self.seconds += seconds * times


class LauncherStats(NamedTuple):
    """What no one leader knows."""

    restarts: int
    held_requests: int  # waiting to be sent to a leader
    dropped_frames: int
    healthy: bool
    store: StoreStats


class Metrics(Collector):
    def __init__(self, ready: Ready, launcher_stats: Callable[[], LauncherStats]) -> None:
        self.stats = ready.stats
        self.ranks = ready.ranks
        self.time_to_first_token = Durations()
        self.inter_token_latency = Durations()
        self.request_latency = Durations()
        self._launcher_stats = launcher_stats
        self._flips = {direction(phase): Durations() for phase in _PHASES}
        self._flip_bytes = {"kv": 0, "gdn": 0, "weights": 0}
        self._finished = dict.fromkeys(_FINISH_REASONS, 0)
        self._responses: Counter[tuple[str, int]] = Counter()
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def count_flip(self, flip: FlipRecord) -> None:
        self._flips[direction(flip.phase)].observe(flip.seconds)
        self._flip_bytes["kv"] += flip.kv_bytes
        self._flip_bytes["gdn"] += flip.gdn_bytes
        self._flip_bytes["weights"] += flip.weight_bytes

    def count_finish(self, reason: str) -> None:
        """Count a request that ended. `reason` is stop, length, abort or error."""
        self._finished[reason] += 1

    def declare_routes(self, routes: Iterable[str]) -> None:
        """Start the routes' series at zero, without which `rate` would miss a first burst."""
        self._responses.update(dict.fromkeys(product(routes, _STATUSES), 0))

    def count_response(self, route: str, status: int) -> None:
        self._responses[route, status] += 1

    def render(self) -> bytes:
        return generate_latest(self._registry)

    def collect(self) -> Iterator[Metric]:
        launcher = self._launcher_stats()
        yield CounterMetricFamily("flipserve_restarts", "Restarts of the ranks.", launcher.restarts)
        yield CounterMetricFamily(
            "flipserve_dropped_frames",
            "Strangers' connections and malformed frames at the control sockets.",
            launcher.dropped_frames,
        )
        yield GaugeMetricFamily("flipserve_ready", "1 while /health answers 200.", launcher.healthy)
        yield GaugeMetricFamily("flipserve_paused", "1 during a pause.", self.stats.paused)
        yield from _draft_families(self.stats)
        yield from store_families(launcher.store)
        yield from self._flip_families(self.stats)
        yield from self._memory_families(self.stats)
        yield from self._request_families(self.stats, self.stats.waiting + launcher.held_requests)

    def _flip_families(self, stats: SchedulerStats) -> Iterator[Metric]:
        running: dict[str, int] = {phase: int(phase == stats.phase) for phase in _PHASES}
        yield _gauge("flipserve_phase", "1 for the layout that runs.", "phase", running)
        flips = {name: sum(durations.counts) for name, durations in self._flips.items()}
        yield _counter("flipserve_flips", "Completed flips.", "direction", flips)
        yield _histogram(
            "flipserve_flip_seconds",
            "From the start of the drain until the first step's moves are done.",
            "direction",
            self._flips,
        )
        yield _counter(
            "flipserve_flip_bytes",
            "Bytes that flips sent between ranks, or refilled.",
            "kind",
            self._flip_bytes,
        )
        yield _counter(
            "flipserve_flips_declined",
            "Times that work stayed in a layout that is slower for it.",
            "reason",
            {reason: stats.flips_declined.get(reason, 0) for reason in get_args(DeclineReason)},
        )
        yield CounterMetricFamily(
            "flipserve_decode_stall_overruns",
            "Gaps between a stream's tokens that were longer than --max-decode-stall.",
            stats.stall_overruns,
        )
        steps = SummaryMetricFamily(
            "flipserve_step_seconds", "A rank's forward passes.", labels=["rank"]
        )
        for rank in range(len(self.ranks)):
            steps.add_metric([str(rank)], stats.steps, stats.step_seconds.get(rank, 0.0))
        yield steps
        moved = {cause: sum(stats.moved_bytes.get(cause, {}).values()) for cause in _CAUSES}
        yield _counter("flipserve_move_bytes", "Bytes that moves sent.", "cause", moved)
        seconds = {cause: stats.move_seconds.get(cause, 0.0) for cause in _CAUSES}
        yield _counter("flipserve_move_seconds", "Time spent in moves.", "cause", seconds)
        computed = CounterMetricFamily(
            "flipserve_computed_tokens", "Tokens run through the model.", labels=["phase", "kind"]
        )
        for phase in _PHASES:
            for kind in ("prefill", "decode"):
                computed.add_metric(
                    [phase, kind], stats.computed_tokens.get(phase, {}).get(kind, 0)
                )
        yield computed

    def _memory_families(self, stats: SchedulerStats) -> Iterator[Metric]:
        memory = {str(rank.rank): rank.weight_bytes + rank.pool_bytes for rank in self.ranks}
        yield _gauge("flipserve_memory_bytes", "A rank's weights and pools.", "rank", memory)
        slots = GaugeMetricFamily(
            "flipserve_pool_slots", "KV pages and state slots.", labels=["pool", "state"]
        )
        pools = dict.fromkeys([*POOLS, *stats.pools])  # anchors may have one of their own
        for pool in pools:
            counts = stats.pools.get(pool, (0, 0, 0))
            for state, count in zip(("free", "cached", "active"), counts, strict=True):
                slots.add_metric([pool, state], count)
        yield slots
        pages = stats.pools.get("kv", (0, 0, 0))
        yield GaugeMetricFamily(
            "vllm:kv_cache_usage_perc",
            "The share of KV pages that requests hold, from 0 to 1.",
            pages[2] / max(sum(pages), 1),
        )
        evictions: dict[str, int] = {pool: stats.evictions.get(pool, 0) for pool in pools}
        yield _counter("flipserve_evictions", "Pages and anchors evicted.", "pool", evictions)
        yield _counter(
            "flipserve_cached_tokens",
            "Prompt tokens found in the cache.",
            "tier",
            {tier: stats.cached_tokens.get(tier, 0) for tier in get_args(Tier)},
        )
        yield CounterMetricFamily(
            "flipserve_anchor_miss_tokens",
            "Tokens whose KV matched, but which were recomputed for lack of an anchor.",
            stats.anchor_miss_tokens,
        )
        yield _counter(
            "flipserve_resume_refusals",
            "Stamps that a ledger refused.",
            "reason",
            {reason: stats.refusals.get(reason, 0) for reason in get_args(RefusalReason)},
        )

    def _request_families(self, stats: SchedulerStats, waiting: int) -> Iterator[Metric]:
        for prefix in ("flipserve_requests", "vllm:num_requests"):
            yield GaugeMetricFamily(f"{prefix}_running", "Requests admitted.", stats.running)
            yield GaugeMetricFamily(f"{prefix}_waiting", "Requests in the queue.", waiting)
        yield _counter(
            "flipserve_requests_finished", "Requests that ended.", "reason", self._finished
        )
        responses = CounterMetricFamily(
            "flipserve_http_requests", "Responses that began.", labels=["route", "status"]
        )
        for (route, status), count in self._responses.items():
            responses.add_metric([route, str(status)], count)
        yield responses
        yield CounterMetricFamily(
            "flipserve_preemptions", "Requests sent back to the queue.", stats.preemptions
        )
        for name, text, durations in (
            ("time_to_first_token", "From arrival to the first token.", self.time_to_first_token),
            ("inter_token_latency", "From one token to the next.", self.inter_token_latency),
            ("e2e_request_latency", "From arrival to the end.", self.request_latency),
        ):
            yield HistogramMetricFamily(
                f"flipserve_{name}_seconds", text, _buckets(durations), durations.seconds
            )


def _draft_families(stats: SchedulerStats) -> Iterator[Metric]:
    for name, text, count in (
        ("spec_draft_tokens", "Drafted tokens that were verified.", stats.draft_tokens),
        ("spec_accepted_tokens", "Drafted tokens that were accepted.", stats.accepted_tokens),
        ("skimmed_tokens", "Tokens that sparse prefill's draft model read.", stats.scored_tokens),
        ("skipped_tokens", "Prompt tokens that sparse prefill left out.", stats.skipped_tokens),
    ):
        yield CounterMetricFamily(f"flipserve_{name}", text, count)


def _gauge(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = GaugeMetricFamily(name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _counter(name: str, text: str, label: str, values: Mapping[str, float]) -> Metric:
    family = CounterMetricFamily(name, text, labels=[label])
    for key, value in values.items():
        family.add_metric([key], value)
    return family


def _histogram(name: str, text: str, label: str, values: Mapping[str, Durations]) -> Metric:
    family = HistogramMetricFamily(name, text, labels=[label])
    for key, durations in values.items():
        family.add_metric([key], _buckets(durations), durations.seconds)
    return family


def _buckets(durations: Durations) -> Sequence[tuple[str, float]]:
    edges = [*map(str, _SECONDS), "+Inf"]
    return list(zip(edges, accumulate(durations.counts), strict=True))
