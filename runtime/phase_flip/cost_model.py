"""Keeps the boot probe's costs true to what steps and moves really take."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from itertools import accumulate
from math import hypot, log, sqrt
from typing import NamedTuple, get_args

from runtime.phase_flip.costs import (
    CHUNK_UNIT,
    Costs,
    Evidence,
    LayoutCosts,
    StepSize,
    TimeCurve,
    WorkKind,
)
from runtime.phase_flip.estimator import Cause, Estimator, covariance
from runtime.phase_flip.link_watch import LinkWatch
from runtime.phase_flip.policy_types import TRIAL_STEPS
from runtime.protocol.plan import Phase

# By how much, as a logarithm, each cause may have misled the probe. A step that is slower than
# predicted mostly means a busy machine, which would slow the other layout too.
_MACHINE, _LAYOUT, _LINK, _REGIME, _POINT, _TERM = 0.4, 0.15, 0.4, 0.15, 0.08, 0.4
_KERNELS = 0.3  # for a lone token or for many, in both layouts alike
# Time is counted in lone decode steps, so that the same rates suit a CPU and a GPU.
_MACHINE_DRIFT = 0.015  # in one step
_IDLE_STEPS = 1000  # after so long without a step, little is known of the machine's speed
_MEMORY_STEPS = 20_000  # after which little is left of what was known of the other causes
_PROBE_AGE = 200  # at boot. The probe's few steps count as old, so that cheap trials come at once
_CHANGE_STEPS = 16  # outliers that last this long, two at least, mean that something has changed
_NOISE, _MIN_NOISE, _MAX_NOISE, _NOISE_RATE = 0.12, 0.03, 0.4, 0.03  # of one step's time
_FEW_STEPS = 5  # one busy moment can slow all of a layout's first steps, so slow ones count less
_MOVE_NOISE = 0.15
MIN_MOVE_BYTES = 256 << 10  # a smaller move measures latency, not the link
_FASTER = 1.5  # no hiccup makes a move this much quicker, so one such shows that the link changed
_LINK_SHIFT = 0.2  # of a tensor group's steps, as a logarithm, that casts doubt on the link
_FLIP_RATE, _BALANCE_RATE, _DRAFT_RATE = 0.3, 0.1, 0.02  # of running means
_SETTLED_STEPS, _STRIDE = 8, 4  # in a longer run of decodes, only every fourth step is studied
_TERMS = 3  # that follow a curve's points: rows, reads and pairs


class _KnownLink(NamedTuple):
    """The estimates as they were when a timed move last agreed with them."""

    values: list[float]
    shares: dict[int, float]  # of each value, that follow the link's speed
    levels: dict[tuple[Phase, WorkKind], float]
    ran: set[Phase]  # since then


class CostModel:
    """Predicts the time of steps and moves, and knows how far to trust each prediction."""

    def __init__(self, seed: Costs) -> None:
        self._seed = seed
        self._unit = max(1e-6, min(each.latency(1) for each in seed.layouts.values()))
        values = [seed.seconds_per_byte]
        self._parts: dict[Phase, range] = {}  # of the values: the latency's points, and its terms
        for phase, each in seed.layouts.items():
            curve, start = each.latency, len(values)
            values += [*curve.seconds, curve.row_seconds, curve.read_seconds, curve.pair_seconds]
            self._parts[phase] = range(start, len(values))
        self._prior = covariance(len(values), self._causes(seed))
        self._drift = covariance(len(values), [(_MACHINE_DRIFT, _ones(range(1, len(values))))])
        self._estimator = Estimator(values, self._prior)
        self._flip_seconds = seed.flip_seconds
        self._noise = _NOISE
        self._drafts = self._accepted = 0.0
        # For small and large steps: each stage's time, and the link's, over the seed's slowest.
        self._balance = {
            (phase, large): [1.0] * (each.stages + 1)
            for phase, each in seed.layouts.items()
            for large in (False, True)
        }
        self._balanced: Counter[tuple[Phase, bool]] = Counter()  # steps
        pairs = [(phase, kind) for phase in seed.layouts for kind in get_args(WorkKind)]
        self._worked = dict.fromkeys(get_args(WorkKind), 0.0)  # seconds
        # When each last ran: the seconds worked, and the level of its curve.
        self._seen = {pair: (-_PROBE_AGE * self._unit, self._level(*pair)) for pair in pairs}
        largest = min(each.latency.tokens[-1] for each in seed.layouts.values())
        self._sizes = {"prefill": StepSize(largest), "decode": StepSize(1)}  # the latest
        self._outliers: dict[object, list[float]] = defaultdict(list)  # signed lengths, in a row
        self._run: tuple[object, int] = None, 0  # of like steps
        self._unstudied = 0.0  # seconds
        self._steps: Counter[tuple[Phase, WorkKind]] = Counter()  # that have run
        contended = any(each.contention > 1 for each in seed.layouts.values())
        self._costs: Costs | None = None if contended else seed
        self._doubts: dict[WorkKind, float] = {}
        self._watch = LinkWatch()
        self._settle_link()

    @property
    def phases(self) -> Collection[Phase]:
        """Those that were probed. Unless the flip policy weighs costs, they are only pipelines."""
        return self._parts.keys()

    @property
    def margin(self) -> float:
        """The share of a work's time within which two predictions count as equal."""
        return self._noise / 3

    def costs(self) -> Costs:
        if self._costs is None:
            layouts = {phase: self._layout(phase) for phase in self._parts}
            rate, overlap = self._estimator.values[0], self._seed.moves_overlap
            self._costs = Costs(layouts, rate, self._flip_seconds, overlap)
        return self._costs

    def evidence(self, phase: Phase, kind: WorkKind) -> Evidence:
        """An estimate that has shifted since it last ran is doubted by as much, since the cause
        may have been the other layout's alone."""
        if kind not in self._doubts:
            first, second = (
                self._estimator.shares(self._amounts(each, self._sizes[kind]))[1]
                for each in self._parts
            )
            difference = first | {at: -share for at, share in second.items()}
            self._doubts[kind] = self._estimator.deviation(difference)
        worked, level = self._seen[phase, kind]
        shift = self._level(phase, kind) - level
        tried = self._steps[phase, kind] >= TRIAL_STEPS
        return Evidence(self._worked[kind] - worked, hypot(self._doubts[kind], shift), tried)

    def link_budget(self, phase: Phase) -> float:
        """Return the seconds that it is worth now to time a move. A pipeline's steps would never
        show that the link has changed, and a group's do not tell that from a busy machine."""
        levels = self._link.levels.items()
        due = self._seed.layouts[phase].stages > 1 or any(
            abs(self._level(*it) - level) > _LINK_SHIFT for it, level in levels if it[0] == phase
        )
        return self._watch.budget(due)

    def wants_step(self, phase: Phase, kind: WorkKind, tokens: int, seconds: float) -> bool:
        """Count a step of about these seconds, and say whether to pass it to `observe_step`."""
        self._worked[kind] += seconds
        self._unstudied += seconds
        self._watch.age += seconds
        self._link.ran.add(phase)
        self._steps[phase, kind] += 1
        self._seen[phase, kind] = self._worked[kind], self._level(phase, kind)
        like = phase, kind, tokens
        self._run = like, self._run[1] + 1 if self._run[0] == like else 0
        return kind == "prefill" or self._run[1] < _SETTLED_STEPS or not self._run[1] % _STRIDE

    def observe_step(
        self,
        phase: Phase,
        kind: WorkKind,
        size: StepSize,
        rank_seconds: Sequence[float],
        alone: bool = True,
    ) -> None:
        """Learn from a step. `rank_seconds` are in rank order, so a stage's are together. Unless
        the step was `alone`, other stages worked beside it."""
        seed, estimator = self._seed.layouts[phase], self._estimator
        width = len(rank_seconds) // seed.stages
        stages = [max(rank_seconds[at : at + width]) for at in range(0, len(rank_seconds), width)]
        if not alone and seed.contention > 1:
            own = seed.slowest.of(size)
            stages = [each * own / _contended(seed, size.tokens, own) for each in stages]
        link = seed.link_seconds * size.tokens
        if (seconds := sum(stages) + (seed.stages - 1) * link) <= 0:
            return
        steps, self._unstudied = self._unstudied / self._unit, 0.0
        estimator.forget(min(1.0, steps / _MEMORY_STEPS), self._prior)
        estimator.drift(min(steps, _CHANGE_STEPS) * self._drift)
        amounts, noise = self._amounts(phase, size), self._noise
        if self._steps[phase, kind] <= _FEW_STEPS and seconds > estimator.shares(amounts)[0]:
            noise = _MAX_NOISE
        error = self._learn((phase, kind), amounts, seconds, noise, steps)
        noise = sqrt(self._noise**2 + _NOISE_RATE * (error**2 - self._noise**2))
        self._noise = min(max(noise, _MIN_NOISE), _MAX_NOISE)
        if seed.stages > 1:
            expected = seconds * seed.slowest.of(size) / seed.latency.of(size)
            balance = self._balance[key := (phase, size.tokens > CHUNK_UNIT)]
            self._balanced[key] += 1
            rate = max(_BALANCE_RATE, 1 / (1 + self._balanced[key]))  # the probe counts as one step
            for at, own in enumerate([*stages, link]):
                balance[at] += rate * (own / expected - balance[at])
        self._sizes[kind] = size
        self._seen[phase, kind] = self._worked[kind], self._level(phase, kind)

    def observe_idle(self, seconds: float) -> None:
        """The machine's speed drifts also while nothing runs. Without this, a change would be put
        down to the layout that runs next."""
        self._estimator.drift(min(seconds / self._unit, _IDLE_STEPS) * self._drift)

    def observe_drafts(self, rows: int, drafts: int, accepted: int) -> None:
        """Learn how many drafts a decode row carries, and how many of them count."""
        if drafts or self._drafts:
            self._drafts += _DRAFT_RATE * (drafts / rows - self._drafts)
            self._accepted += _DRAFT_RATE * (accepted / rows - self._accepted)
            self._costs = None

    def observe_move(self, size: int, seconds: float, awaited: int = 0) -> None:
        """Learn from a flip that sent `size` bytes, and waited for what was left of `awaited`
        more, which had set out earlier. Other moves find the pipeline busy, so include its wait."""
        rate, fixed = self._estimator.values[0], self._flip_seconds
        if rate > 0:  # as many of those count as fit the estimate
            size += round(min(max(0.0, (seconds - fixed) / rate - size), awaited))
        if size >= MIN_MOVE_BYTES and size * rate > fixed:
            self._learn_rate(size, max(seconds - fixed, seconds / 2))
        elif not size or size * rate <= fixed:
            self._flip_seconds += _FLIP_RATE * (max(0.0, seconds - size * rate) - fixed)
            self._costs = None

    def observe_link(self, size: int, seconds: float) -> None:
        """Learn from a move that was made to be timed. It is short, so its time only bounds the
        link's: up to half of it may be overhead, and all of it if it is under a quarter step."""
        predicted = size * self._estimator.values[0]
        least = max(seconds / 2, seconds - self._unit / 2) if seconds > self._unit / 4 else 0.0
        self._watch.note_agreement(predicted / _FASTER < seconds and least <= predicted)
        if not least <= predicted <= seconds:
            self._learn_rate(size, seconds if seconds < predicted else least)
        elif seconds < _FASTER * predicted:
            self._settle_link()
        else:
            self._watch.restart()

    def _learn_rate(self, size: int, seconds: float) -> None:
        estimator, levels = self._estimator, self._levels()
        if 0 < _FASTER * seconds < (predicted := size * estimator.values[0]):
            change = log(predicted / seconds), self._linked(self.costs())
            estimator.drift(covariance(len(estimator.values), [change]))
        self._learn("move", {0: size}, seconds, _MOVE_NOISE, _CHANGE_STEPS)
        known, rate = self._link.values, estimator.values[0]
        if known[0] and abs(log(rate / known[0])) > _LINK_SHIFT:
            self._follow_link(rate / known[0])
            for each, level in self._levels().items() if rate > known[0] else ():
                worked, seen = self._seen[each]  # a slower link gives the other layout no hope
                self._seen[each] = worked, seen + level - levels[each]
        if seconds > _FASTER * size * rate > 0:
            self._watch.restart(repeat=True)
        else:
            self._settle_link()

    def _follow_link(self, change: float) -> None:
        """Predict anew, from before the link changed, the layouts that have not run since. What
        the other one's steps seemed to say of the machine was the link's doing."""
        known = self._link
        for phase in self._parts.keys() - known.ran:
            for at in self._parts[phase]:
                share = known.shares.get(at, 0.0)
                self._estimator.values[at] = known.values[at] * (1 + share * (change - 1))
        self._level_curves()

    def _settle_link(self) -> None:
        values, shares = self._estimator.values.copy(), self._linked(self.costs())
        self._link = _KnownLink(values, shares, self._levels(), set())
        self._watch.restart()

    def _levels(self) -> dict[tuple[Phase, WorkKind], float]:
        return {each: self._level(*each) for each in self._seen}

    def _level_curves(self) -> None:
        """A curve never falls."""
        for parts in self._parts.values():
            points = slice(parts.start, parts.stop - _TERMS)
            self._estimator.values[points] = accumulate(self._estimator.values[points], max)

    def _learn(
        self, source: object, amounts: dict[int, float], seconds: float, noise: float, steps: float
    ) -> float:
        estimator, outliers = self._estimator, self._outliers[source]
        error, outlier = estimator.observe(amounts, seconds, noise)
        if not outlier or (outliers and outliers[0] * error < 0):
            outliers.clear()
        if outlier:
            outliers.append(steps if error > 0 else -steps)
        if len(outliers) > 1 and abs(sum(outliers)) >= _CHANGE_STEPS:
            outliers.clear()
            self._prior = covariance(len(estimator.values), self._causes(self.costs()))
            estimator.forget(0.5, self._prior)
            estimator.observe(amounts, seconds, noise)
        self._level_curves()
        self._costs = None
        self._doubts.clear()
        return error

    def _causes(self, costs: Costs) -> Iterator[Cause]:
        everything = [at for parts in self._parts.values() for at in parts]
        yield _MACHINE, _ones(everything)
        # Both layouts run the same kernels, so an error in one kind of work is partly the other's.
        layouts = self._parts.values()
        yield _KERNELS, _ones([parts[0] for parts in layouts])
        yield _KERNELS, _ones([at for parts in layouts for at in parts[1:-_TERMS]])
        for term in range(-_TERMS, 0):
            yield _TERM, _ones([parts[term] for parts in layouts])
        for parts in self._parts.values():
            yield _LAYOUT, _ones(parts)
            first, *rest = parts[:-_TERMS]
            yield _REGIME, {first: 1.0}  # a lone token reads the weights
            yield _REGIME, _ones(rest)  # and more tokens multiply by them
            # A point takes those above it along. On its own it would go the wrong way after a step
            # beyond the curve's end, in whose time it can count negatively.
            yield from ((_POINT, _ones(rest[at:])) for at in range(1, len(rest)))
            yield from ((_TERM, {at: 1.0}) for at in parts[-_TERMS:])
        yield _LINK, self._linked(costs)
        yield hypot(_LAYOUT, _REGIME), {0: 1.0}

    def _linked(self, costs: Costs) -> dict[int, float]:
        """Say how far each value follows the link's speed."""
        deepest = max(costs.layouts.values(), key=lambda each: each.stages)
        linked = {0: 1.0}
        for phase, parts in self._parts.items():
            if (each := costs.layouts[phase]).stages < deepest.stages:
                # A rank computes as much in either layout, so what it takes longer is the link's.
                for at, tokens in zip(parts, each.latency.tokens, strict=False):
                    computing = deepest.slowest(tokens) / max(each.slowest(tokens), 1e-9)
                    linked[at] = max(1 - computing, 0.1 if tokens <= CHUNK_UNIT else 0.3)
        return linked

    def _amounts(self, phase: Phase, size: StepSize) -> dict[int, float]:
        """Say how often each value counts in a step's latency."""
        parts, curve = self._parts[phase], self._seed.layouts[phase].latency
        low, part = curve.segment(size.tokens)
        row, read, pair = parts[-_TERMS:]
        terms = {row: size.rows - 1, read: size.reads, pair: size.pairs + curve.inner_pairs(size)}
        return {parts[low]: 1 - part, parts[low + 1]: part, **terms}

    def _level(self, phase: Phase, kind: WorkKind) -> float:
        at = self._parts[phase][0 if kind == "decode" else -_TERMS - 1]
        return log(max(self._estimator.values[at], 1e-9))

    def _layout(self, phase: Phase) -> LayoutCosts:
        seed, parts = self._seed.layouts[phase], self._parts[phase]
        *points, row, read, pair = self._estimator.values[parts.start : parts.stop]
        whole = slowest = TimeCurve(seed.latency.tokens, tuple(points), read, pair, row)
        if seed.stages > 1:
            small, large = (max(self._balance[phase, each]) for each in (False, True))
            one, every = seed.slowest, seed.latency
            beside = [_contended(seed, tokens, one(tokens)) for tokens in one.tokens]
            seconds = (
                point * min(1.0, (large if tokens > CHUNK_UNIT else small) * _ratio(own, total))
                for tokens, point, own, total in zip(
                    one.tokens, points, beside, every.seconds, strict=True
                )
            )
            slowest = TimeCurve(
                one.tokens,
                tuple(accumulate(seconds, max)),
                read * _ratio(one.read_seconds, every.read_seconds),
                pair * _ratio(one.pair_seconds, every.pair_seconds),
                row * _ratio(one.row_seconds, every.row_seconds),
            )
        drafting = self._drafts, self._accepted
        return LayoutCosts(seed.stages, slowest, whole, seed.link_seconds, *drafting)


def _contended(costs: LayoutCosts, tokens: float, seconds: float) -> float:
    """Return the time of a stage that takes `seconds` alone, while all stages work. Only reading
    its weights is slower, which a step of more tokens partly hides."""
    lone, plain = costs.slowest(1), costs.slowest(tokens)
    return seconds + hypot(plain, lone * sqrt(costs.contention**2 - 1)) - plain


def _ones(indices: Sequence[int]) -> dict[int, float]:
    return dict.fromkeys(indices, 1.0)


def _ratio(part: float, whole: float) -> float:
    return part / whole if whole else 0.0
