"""Which layout should run, and what may run in it: pure functions of the situation."""

from collections.abc import Callable
from typing import NamedTuple

from runtime.phase_flip.auto import auto
from runtime.phase_flip.policy_types import FlipDecision, PolicyInput, caught_up
from runtime.protocol.plan import Phase


def strict(now: PolicyInput) -> FlipDecision:
    """Prefill only in the prefill layout, and decode only in the decode layout."""
    phase, reason = _turn(now)
    return FlipDecision(phase, reason, prefill=phase == "pp", decode=phase == "tp")


def stay(now: PolicyInput) -> FlipDecision:
    """Run everything in the layout that stands."""
    return FlipDecision(now.phase, "fixed", prefill=True, decode=True)


def _turn(now: PolicyInput) -> tuple[Phase, str]:
    if not now.prefill_tokens:
        return ("tp", "decode_ready") if now.decodes else (now.phase, "idle")
    if not now.decodes:
        return "pp", "prefill_ready"
    if now.phase == "pp":
        overdue = now.steps > 0 and now.stall >= now.max_stall
        return ("tp", "decode_stalled") if overdue else ("pp", "prefill_ready")
    return ("pp", "prefill_ready") if caught_up(now) else ("tp", "decode_catching_up")


class FlipPolicy(NamedTuple):
    """The launcher and its tools go by these traits, and not by a policy's name."""

    decide: Callable[[PolicyInput], FlipDecision]
    weighs_costs: bool = False  # they are measured at boot, and the situation has an outlook
    separates: bool = False  # it prefills only in "pp" and decodes only in "tp"
    keeps_phase: bool = False  # only an operator flips, so a restart restores the layout
    one_layout: bool = False  # no decode layout is loaded


POLICIES = {
    "auto": FlipPolicy(auto, weighs_costs=True),
    "strict": FlipPolicy(strict, separates=True),
    "manual": FlipPolicy(stay, keeps_phase=True),
    "off": FlipPolicy(stay, one_layout=True),
}
