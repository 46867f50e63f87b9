"""The `auto` policy: a pure function of the costs and the work.

There are four ways to do the work that is known: its prefill in either layout, and its decode in
either. Each is priced with the moves it needs, there and back, and the cheapest is followed.
"""

from itertools import product
from math import inf
from typing import NamedTuple

from runtime.phase_flip.costs import chunk_tokens
from runtime.phase_flip.policy_types import FlipDecision, PolicyInput, WorkForecast, caught_up
from runtime.protocol.messages import DeclineReason
from runtime.protocol.plan import Phase, other_phase

# A flip must save this share of the time of the work that it is made for. With the moves already
# paid, which a flip back would pay again, that keeps noise in the costs from causing flips.
_MARGIN = 0.04
_STALL_SHARE = 0.85  # of --max-decode-stall that predictions may use; the rest is for their error
_MIN_CHUNK = 8  # smaller ones hardly shorten a step


class _Way(NamedTuple):
    overrun: float  # by how much its moves alone would exceed the longest stall allowed
    seconds: float
    prefill: Phase
    decode: Phase


def auto(now: PolicyInput) -> FlipDecision:
    outlook, here = now.outlook, now.phase
    assert outlook is not None
    if not now.prefill_tokens and not now.decodes:
        # A flip that takes less than a step may as well wait until the next request is known.
        slow = outlook.costs.flip_seconds > outlook.costs.layouts[here].decode_seconds(1)
        return FlipDecision(now.favoured if slow else here, "resting", prefill=True, decode=True)

    layouts = list(outlook.costs.layouts)
    pairs = product(layouts, layouts) if now.prefill_tokens else zip(layouts, layouts, strict=True)
    ways = [_price(now, outlook, prefill, decode) for prefill, decode in pairs]
    stay = min(way for way in ways if way.prefill == here)
    leave = min(way for way in ways if way.prefill != here)
    # What a flip now is for: the prefill, or else the decode.
    seconds = {
        phase: _prefill_seconds(now, outlook, phase)
        if now.prefill_tokens
        else _decode_seconds(now, outlook, phase)
        for phase in layouts
    }
    best = min(stay, leave._replace(seconds=leave.seconds + _MARGIN * seconds[here]))
    if now.prefill_tokens and not outlook.unplanned_tokens:
        best = stay  # the last chunks are in flight
    numbers = f"stay_ms={stay.seconds * 1e3:.0f} flip_ms={leave.seconds * 1e3:.0f}"
    favours = (
        here if stay.seconds <= leave.seconds - outlook.costs.flip_seconds else other_phase(here)
    )
    chunk = _chunk_limit(now, outlook, here if best is stay else other_phase(here))

    if best is not stay:
        if now.decodes and best.decode == here and not caught_up(now):
            return FlipDecision(here, f"decode_catching_up {numbers}", prefill=False, decode=True)
        purpose = "prefill" if now.prefill_tokens else "decode"
        decode = best.decode == best.prefill
        prefill = not (decode and _streams_first(now, outlook, other_phase(here)))
        reason = f"faster_{purpose} {numbers}"
        return FlipDecision(other_phase(here), reason, prefill, decode, chunk, None, favours)
    if best.decode != here and now.decodes and now.steps and _stall_is_up(now, outlook):
        return FlipDecision(
            other_phase(here), f"decode_stalled {numbers}", prefill=False, decode=True
        )
    declined: DeclineReason | None = None
    if seconds[other_phase(here)] < (1 - _MARGIN) * seconds[here]:
        declined = "stall_bound" if leave.overrun > stay.overrun else "move_cost"
    decode = best.decode == here
    prefill = not (decode and _streams_first(now, outlook, here))
    return FlipDecision(here, f"stay {numbers}", prefill, decode, chunk, declined, favours)


def _price(now: PolicyInput, outlook: WorkForecast, prefill: Phase, decode: Phase) -> _Way:
    costs = outlook.costs
    per_byte, bound = costs.seconds_per_byte, _STALL_SHARE * now.max_stall
    prefilling = _prefill_seconds(now, outlook, prefill)
    moving = outlook.prompt_bytes[other_phase(prefill)] + outlook.stream_bytes[other_phase(decode)]
    seconds = prefilling + moving * per_byte + _decode_seconds(now, outlook, decode)
    if prefill != now.phase:
        seconds += costs.flip_seconds + _bubble(outlook, now.phase)
    if prefill != decode:
        seconds += costs.flip_seconds + outlook.prefilled_bytes * per_byte
        if now.decodes or outlook.prefills > 1:
            # The prefill is interrupted for the streams, and its pipeline drains each time.
            chunk = _chunk(now, outlook, prefill)
            each = costs.layouts[prefill]
            lost = 2 * costs.flip_seconds + each.latency(chunk) - each.slowest(chunk)
            seconds += lost * (prefilling // (bound - lost)) if lost < bound else inf
    overrun = max(0.0, _longest_wait(now, outlook, prefill, decode) - bound)
    return _Way(overrun, seconds, prefill, decode)


def _longest_wait(now: PolicyInput, outlook: WorkForecast, prefill: Phase, decode: Phase) -> float:
    """Of any stream, for the flips and moves of this way. Unlike a prompt, they cannot be cut."""
    costs, waits = outlook.costs, [0.0]
    per_byte, flip = costs.seconds_per_byte, costs.flip_seconds
    decoding = costs.layouts[decode].decode_seconds(max(1, now.decodes))
    chunk = costs.layouts[prefill].latency(_chunk(now, outlook, prefill))
    streams = outlook.stream_bytes[other_phase(decode)] * per_byte
    if now.decodes and (streams or decode != now.phase):
        # Each micro-batch of streams waits for an empty pipeline before its move.
        steps = costs.layouts[decode].stages * decoding
        there = flip if decode != now.phase else 0.0
        waits.append(now.stall + _drain(now, outlook) + there + streams + steps)
    if outlook.prefills and now.decodes:
        gathering = outlook.prompt_bytes[other_phase(prefill)] * per_byte / outlook.prefills
        flips = 2 * flip if decode == now.phase != prefill else 0.0
        if gathering or flips:
            waits.append(flips + gathering + 2 * chunk + decoding)
    if prefill != decode:
        others = chunk if outlook.prefills > 1 else 0.0
        waits.append(
            others + flip + outlook.prefilled_bytes * per_byte / outlook.prefills + decoding
        )
    return max(waits)


def _streams_first(now: PolicyInput, outlook: WorkForecast, phase: Phase) -> bool:
    """Streams that have to move, or were kept waiting in the other layout, get a step alone."""
    waited = (phase != now.phase or not now.steps) and now.decodes > 0
    return waited or outlook.stream_bytes[other_phase(phase)] > 0


def _drain(now: PolicyInput, outlook: WorkForecast) -> float:
    slowest = outlook.costs.layouts[now.phase].slowest
    return sum(map(slowest, outlook.in_flight)) + _bubble(outlook, now.phase)


def _prefill_seconds(now: PolicyInput, outlook: WorkForecast, phase: Phase) -> float:
    each, tokens = outlook.costs.layouts[phase], outlook.unplanned_tokens
    seconds = each.prefill_seconds(tokens, _chunk(now, outlook, phase))
    # A pipeline that is running need not be filled again.
    return seconds - _bubble(outlook, phase) if tokens and phase == now.phase else seconds


def _decode_seconds(now: PolicyInput, outlook: WorkForecast, phase: Phase) -> float:
    streams = now.decodes + outlook.prefills
    return outlook.reply_tokens * outlook.costs.layouts[phase].decode_seconds(streams)


def _bubble(outlook: WorkForecast, phase: Phase) -> float:
    """The time for which stages stand idle while what is in flight drains."""
    if not outlook.in_flight:
        return 0.0
    each, tokens = outlook.costs.layouts[phase], outlook.in_flight[-1]
    return each.latency(tokens) - each.slowest(tokens)


def _chunk(now: PolicyInput, outlook: WorkForecast, phase: Phase) -> int:
    stages = outlook.costs.layouts[phase].stages
    usual = chunk_tokens(now.prefill_tokens, stages, outlook.min_chunk, outlook.max_chunk)
    return min(usual, _chunk_limit(now, outlook, phase) or usual)


def _chunk_limit(now: PolicyInput, outlook: WorkForecast, phase: Phase) -> int | None:
    """A stream may find the pipeline full of chunks, and one more queued, before its own step."""
    if not outlook.prefills or now.decodes + outlook.prefills < 2:
        return None
    each = outlook.costs.layouts[phase]
    seconds = _STALL_SHARE * now.max_stall / (2 * each.stages + 1)
    return max(_MIN_CHUNK, int(each.slowest.tokens_within(seconds)) - now.decodes)


def _stall_is_up(now: PolicyInput, outlook: WorkForecast) -> bool:
    """Whether one more chunk would leave too little time to get the streams their next token."""
    costs, there = outlook.costs, other_phase(now.phase)
    here, tokens = costs.layouts[now.phase], _chunk(now, outlook, now.phase)
    draining = sum(map(here.slowest, outlook.in_flight)) + here.latency(tokens)
    moving = (outlook.stream_bytes[now.phase] + outlook.joining_bytes) * costs.seconds_per_byte
    decoding = costs.layouts[there].decode_seconds(now.decodes)
    needed = draining + costs.flip_seconds + moving + decoding
    return now.stall + needed > _STALL_SHARE * now.max_stall
