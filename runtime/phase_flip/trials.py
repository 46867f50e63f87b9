"""When to run a few steps in the layout that seems slower, to see whether it is.

Only a layout that runs corrects its costs. A trial is made once its predicted loss is a small share
of the time that such work has run since the layout was last timed. The share is larger the likelier
the layout is to win after all.
"""

from math import log

from runtime.phase_flip.costs import CHUNK_UNIT
from runtime.phase_flip.policy_types import TRIAL_STEPS
from runtime.phase_flip.pricing import Option, WorkPrices
from runtime.protocol.plan import Phase, other_phase

_MIN_SHARE = 0.002  # even for a hopeless layout, as the probe may have been far off
_USUAL_SHARE = 0.01  # the most, unless the estimate is in great doubt
_MAX_SHARE = 0.05
# A trial that would add more than this share to the known work's time, or move what a prompt has
# computed, waits so many times as long, in the hope of work that suits it better.
_USUAL_DELAY, _PATIENCE = 0.5, 3
_CHUNKS_IN_LARGEST = 8
_UNTRIED_DOUBT = 0.4


def trial_chunk(prices: WorkPrices, phase: Phase) -> int:
    """Return the most prompt tokens in a step of a trial: as many as lose a decode step's time."""
    work = prices.work
    tokens = work.max_chunk / _CHUNKS_IN_LARGEST
    if (slower := prices.prefilling[phase] - prices.prefilling[other_phase(phase)]) > 0:
        step = work.costs.layouts[phase].latency(1)
        tokens = min(tokens, work.unplanned_tokens * step / slower)
    return CHUNK_UNIT * max(1, int(tokens / CHUNK_UNIT))


def is_worth_trying(prices: WorkPrices, rival: Option, best: Option) -> bool:
    """Whether to begin an option whose next step runs in the other layout than the best one's."""
    work, phase = prices.work, rival.prefill
    seconds = prices.prefilling if work.prefills else prices.decoding
    if rival.overrun > 0 or min(seconds.values()) <= 0:
        return False
    if not work.prefills and work.reply_tokens < TRIAL_STEPS:
        return False
    age, doubt, tried = work.evidence(phase, "prefill" if work.prefills else "decode")
    slower = log(seconds[phase] / seconds[best.prefill])
    share = min(max(_hoped_share(slower, doubt), _MIN_SHARE), max(_USUAL_SHARE, doubt**2 / 5))
    # No prediction includes what a change of layout does to the caches and to planning ahead.
    unsettling = 2 * work.costs.layouts[phase].latency(1)
    # What later requests would gain does not pay for a trial, as they can still flip themselves.
    later = max(0.0, work.outlook[best.decode] - work.outlook[rival.decode])
    finished = rival.seconds - best.seconds + later
    loss = min(finished, _abandoned_seconds(prices, rival, seconds[phase]))
    if loss > _USUAL_DELAY * best.seconds or work.prompt_bytes[other_phase(phase)]:
        share /= _PATIENCE
    # A first trial of a decode may also spend what it hopes to gain on the replies at hand.
    first = not (tried or work.prefills)
    at_hand = first * _hoped_share(slower, _UNTRIED_DOUBT) * seconds[best.prefill]
    return max(0.0, loss) + unsettling <= max(min(share, _MAX_SHARE) * age, at_hand)


def _hoped_share(slower: float, doubt: float) -> float:
    """Return the share of its time that work is expected to gain by knowing which layout is faster.
    That is as for a normal distribution, but with long tails: 0.4 of the doubt for a tie."""
    return 0.4 * doubt / (1 + (slower / max(doubt, 1e-3)) ** 2) ** 1.5


def _abandoned_seconds(prices: WorkPrices, rival: Option, seconds: float) -> float:
    """Predict the loss of a trial after which the work goes to the other layout."""
    work, costs, phase = prices.work, prices.work.costs, rival.prefill
    away = other_phase(phase)
    if work.prefills:
        chunk = min(trial_chunk(prices, phase), prices.chunks[phase])
        part = TRIAL_STEPS * chunk / work.unplanned_tokens
        slower = seconds - prices.prefilling[away]
        moving = work.prompt_bytes[away] + work.state_bytes
    else:
        part = TRIAL_STEPS / costs.layouts[phase].stages / work.reply_tokens
        slower = seconds - prices.decoding[away]
        moving = 2 * work.stream_bytes[away]
    flips = 2 * costs.flip_seconds + prices.bubble_seconds() if phase != prices.state.phase else 0.0
    return min(1.0, part) * slower + flips + moving * costs.seconds_per_byte
