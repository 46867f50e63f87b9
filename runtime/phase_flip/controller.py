from collections import Counter
from collections.abc import Callable
from typing import NamedTuple

from runtime.phase_flip.policy_types import TRIAL_STEPS, FlipDecision, PolicyInput, WorkForecast
from runtime.protocol.messages import DeclineReason
from runtime.protocol.plan import Phase

# On a CPU rank 0 plans and computes on one thread, so each pricing of the work delays a step.
_STANDING_STEPS = 8


class PlannedFlip(NamedTuple):
    """A flip that the controller has decided on, as a step's plan carries it."""

    phase: Phase
    epoch: int
    reason: str
    drain_seconds: float


class FlipController:
    """Holds the running phase and its history, and asks the flip policy before each step."""

    def __init__(
        self, policy: Callable[[PolicyInput], FlipDecision], phase: Phase, max_stall: float
    ) -> None:
        self.phase = phase
        self.epoch = 0
        self.reason = "boot"
        self.declined: Counter[str] = Counter()
        self.declining: DeclineReason | None = None  # in the latest decision
        self.parked = False  # whether the other layout is
        self._policy = policy
        self._max_stall = max_stall
        self._steps = 0
        self._trial: tuple[Phase | None, int] = None, 0  # the layout, and the steps it has left
        self._tries_prefill = False
        self._flipped_at = 0.0
        self._stall = self._last_stall = 0.0
        self._idle = True
        # A running mean over work that found the server idle.
        self._pp_favour = float(phase == "pp")
        self._draining_since: float | None = None
        self._standing: tuple[FlipDecision, int, int] | None = None  # with its decodes and step

    def standing(self, decodes: int) -> FlipDecision | None:
        """Return a recent decision to stay that holds for a step in which these only decode."""
        if self._standing is None:
            return None
        decision, then, step = self._standing
        return decision if decodes == then and self._steps < step + _STANDING_STEPS else None

    def decide(
        self, prefill_tokens: int, decodes: int, stall: float, work: WorkForecast | None, now: float
    ) -> FlipDecision:
        self._stall = stall
        if bool(prefill_tokens) != self._tries_prefill:  # a trial times one kind of work
            self._trial = None, 0
        decision = self._policy(
            PolicyInput(
                self.phase,
                prefill_tokens,
                decodes,
                self._steps,
                now - self._flipped_at,
                stall,
                self._last_stall,
                self._max_stall,
                "pp" if self._pp_favour > 0.5 else "tp",
                work,
                self.parked,
                self._trial[0] == self.phase and self._trial[1] > 0,
            )
        )
        if decision.trial:
            self._trial, self._tries_prefill = (decision.phase, TRIAL_STEPS), bool(prefill_tokens)
        elif decision.phase != self._trial[0] or not (prefill_tokens or decodes):
            self._trial = None, 0
        if self._idle and decision.favours is not None:
            self._pp_favour += ((decision.favours == "pp") - self._pp_favour) / 4
        self._idle = not (prefill_tokens or decodes)
        if not self._idle:
            self.reason = decision.reason
        # The policy is asked at every step, but a flip is declined once.
        if decision.declined is not None and decision.declined != self.declining:
            self.declined[decision.declined] += 1
        self.declining = decision.declined
        stays = decodes and not prefill_tokens and decision.reason.startswith("stay")
        self._standing = (decision, decodes, self._steps) if stays else None
        self.want(decision.phase, now)
        return decision

    def want(self, phase: Phase, now: float) -> None:
        """Note which phase is wanted. A flip's drain is timed from the first wish for the other."""
        if phase == self.phase:
            self._draining_since = None
        elif self._draining_since is None:
            self._draining_since = now

    def flip(self, phase: Phase, reason: str, now: float) -> PlannedFlip:
        drain = 0.0 if self._draining_since is None else now - self._draining_since
        self.phase, self.reason = phase, reason
        self.epoch += 1
        self._steps, self._flipped_at, self._last_stall = 0, now, self._stall
        self._draining_since = self._standing = None
        return PlannedFlip(phase, self.epoch, reason, drain)

    def count_step(self) -> None:
        self._steps += 1
        self._trial = self._trial[0], self._trial[1] - 1
