"""The `auto` policy: a pure function of the costs and the work.

There are four options to do the work that is known: its prefill in either layout, and its decode in
either. Each is priced with the moves it needs, and with what later requests lose by where it ends.
The cheapest is followed, unless the other layout is due for a trial.
"""

from itertools import product
from math import exp

from runtime.phase_flip.policy_types import FlipDecision, NextTurn, PolicyInput, caught_up
from runtime.phase_flip.pricing import Option, WorkPrices
from runtime.phase_flip.trials import is_worth_trying, trial_chunk
from runtime.phase_flip.turns import TurnPrices
from runtime.protocol.messages import DeclineReason
from runtime.protocol.plan import Phase, other_phase


def auto(state: PolicyInput) -> FlipDecision:
    work, here = state.forecast, state.phase
    there = other_phase(here)
    assert work is not None
    if not state.prefill_tokens and not state.decodes:
        # A flip that takes less than a step may as well wait until the next request is known.
        slow = work.costs.flip_seconds > work.costs.layouts[here].round_seconds(1)
        harmless = work.outlook[there] <= work.outlook[here]
        rest = state.favoured if slow and harmless and not state.parked else here
        return FlipDecision(rest, "resting", prefill=True, decode=True)

    prices, layouts = WorkPrices(state, work), list(work.costs.layouts)
    pairs = product(layouts, layouts) if state.prefill_tokens else [(x, x) for x in layouts]
    options = {pair: prices.option(*pair) for pair in pairs}
    stay = min(option for option in options.values() if option.prefill == here)
    leave = min(option for option in options.values() if option.prefill != here)
    # What a flip now is for: the prefill, or else the decode.
    seconds = prices.prefilling if state.prefill_tokens else prices.decoding
    # With the moves already paid, which a flip back would pay again, the margin keeps noise in the
    # costs from causing flips.
    dearer = leave._replace(seconds=leave.seconds + work.margin * seconds[here])
    ending = state.prefill_tokens and not work.unplanned_tokens  # the last chunks are in flight
    # Streams do not leave for the sake of later requests alone. That can wait until those come.
    early = not (work.prefills or work.stream_bytes[there]) and seconds[there] >= seconds[here]
    best = stay if ending or early or stay <= dearer else leave
    numbers = f"stay_ms={stay.seconds * 1e3:.0f} flip_ms={leave.seconds * 1e3:.0f}"
    favours = here if stay.seconds <= leave.seconds - work.costs.flip_seconds else there
    if state.parked:
        missed: DeclineReason | None = "parked" if there in (best.prefill, best.decode) else None
        prefill, chunk = not _streams_first(prices, here), prices.chunk_limits[here]
        return FlipDecision(here, f"parked {numbers}", prefill, True, chunk, missed, favours)

    def for_trial(option: Option) -> Option:
        """Streams stay where they are best off while a prompt tries the other layout."""
        return options.get((option.prefill, best.decode), option) if state.decodes else option

    if state.on_trial and not (tried := for_trial(stay)).overrun:
        return _follow(prices, tried, "trial", numbers, on_trial=True)._replace(favours=favours)
    if not ending and is_worth_trying(
        prices, rival := for_trial(leave if best is stay else stay), best
    ):
        decision = _follow(prices, rival, "trial", numbers, on_trial=True)
        return decision._replace(favours=favours, trial=decision.reason.startswith("trial"))
    if best is leave:
        purpose = "faster_prefill" if state.prefill_tokens else "faster_decode"
        return _follow(prices, leave, purpose, numbers)._replace(favours=favours)
    declined: DeclineReason | None = None
    if seconds[there] < (1 - work.margin) * seconds[here]:
        declined = "stall_bound" if leave.overrun > stay.overrun else "move_cost"
    return _follow(prices, stay, "stay", numbers)._replace(favours=favours, declined=declined)


def next_layouts(expected: NextTurn) -> tuple[Phase, Phase]:
    """Return the layout in which a next turn would prefill, and one in which it may decode. That
    is the other one if there is any doubt, since without twins even a trial there would be dear."""
    assert expected.costs is not None
    prices = TurnPrices(expected.costs, expected.turn, expected.margin)
    pairs = ((prefill, decode) for prefill in prices.prefill for decode in prices.decode)
    prefill, decode = min(pairs, key=lambda pair: prices.seconds(expected.phase, *pair))
    other = other_phase(prefill)
    hoped = prices.decode[other] * exp(-expected.doubt) + prices.handover[prefill]
    return prefill, other if hoped < prices.decode[prefill] else decode


def _follow(
    prices: WorkPrices, option: Option, reason: str, numbers: str, on_trial: bool = False
) -> FlipDecision:
    """Take an option's next step, unless the streams need a turn first."""
    state, phase = prices.state, option.prefill
    decode = option.decode == phase
    if state.decodes:
        left_behind = not decode and phase != state.phase and not caught_up(state)
        if left_behind or prices.need_token_first(option.decode):
            return FlipDecision(state.phase, f"decode_catching_up {numbers}", False, True)
        if not decode and phase == state.phase and state.steps and prices.stall_is_due():
            return FlipDecision(option.decode, f"decode_stalled {numbers}", False, True)
    prefill = not (decode and _streams_first(prices, phase))
    chunk = prices.chunk_limits[phase]
    if on_trial:
        chunk = min(chunk or prices.work.max_chunk, trial_chunk(prices, phase))
    reason = f"{reason} {numbers}"
    return FlipDecision(phase, reason, prefill, decode, chunk, decode_in=option.decode)


def _streams_first(prices: WorkPrices, phase: Phase) -> bool:
    """Whether the streams get a step alone: they must move, waited in the other layout, or would
    wait for the moves of two hits in a row."""
    state, work, away = prices.state, prices.work, other_phase(phase)
    waited = (phase != state.phase or not state.steps) and state.decodes > 0
    second_move = work.gathering and work.prompt_bytes[away] > 0
    return waited or second_move or work.stream_bytes[away] > 0
