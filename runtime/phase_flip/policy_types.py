"""What a flip policy is told, and what it answers."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from runtime.phase_flip.costs import Costs, Evidence, WorkKind
from runtime.phase_flip.turns import Turn
from runtime.protocol.messages import DeclineReason
from runtime.protocol.plan import Phase


class WorkForecast(NamedTuple):
    """The admitted work in tokens and bytes, for a flip policy that weighs costs. Bytes are those
    that a move would send between ranks, so a shared page counts once, and one with a twin not
    at all."""

    costs: Costs
    prefills: int
    unplanned_tokens: int  # of their prompts
    reply_tokens: float  # that the average request is still expected to decode
    prompt_bytes: dict[Phase, int]  # hits and finished chunks of the prefills, by where they lie
    prefilled_bytes: dict[Phase, int]  # what a layout will lack of them, if they run in the other
    joining_bytes: int  # the part of that whose last chunk is in flight
    early_bytes: float  # of a prompt token, if its pages can leave behind the prefill
    stream_bytes: dict[Phase, int]  # of the decodes, by where they lie
    in_flight: tuple[int, ...]  # the tokens of each step
    chunks_in_flight: bool  # whether one of those does more than decode
    gathering: bool  # whether one of those moves a hit into the running layout
    max_chunk: int
    prompt_context: float  # the `mean_context` of the prompts
    stream_context: float  # the mean length of the prompts and streams
    state_bytes: int  # of one request
    outlook: Mapping[Phase, float]  # what later requests lose, if this work ends in a layout
    margin: float  # the share of a work's time within which two predictions count as equal
    evidence: Callable[[Phase, WorkKind], Evidence]  # how well a prediction is founded


class NextTurn(NamedTuple):
    """The turn that is expected to follow a finished request."""

    turn: Turn
    phase: Phase  # in which the request ended
    costs: Costs | None = None  # if the policy weighs them
    margin: float = 0.0
    doubt: float = 0.0  # of the decode in the other layout; see `Evidence`


class PolicyInput(NamedTuple):
    """What a flip policy is told before each step. Work counts only once it has its memory, so no
    flip is made for work that cannot run."""

    phase: Phase
    prefill_tokens: int  # not yet committed
    decodes: int
    steps: int  # run since the last flip
    seconds: float  # since the last flip
    stall: float  # the longest that a stream has been waiting for its next token
    last_stall: float  # the same, when the last flip came
    max_stall: float
    favoured: Phase  # the layout in which recent work would best have found the server
    forecast: WorkForecast | None  # if the server has measured its costs
    parked: bool = False  # the other layout cannot run; only a policy that `parks` is told so
    on_trial: bool = False  # the running layout is being timed, and has not had its steps yet


class FlipDecision(NamedTuple):
    """A flip policy's answer: the layout for the next step, and which kinds of work run in it."""

    phase: Phase
    reason: str  # a word, and perhaps numbers as key=value
    prefill: bool
    decode: bool
    chunk: int | None = None  # the most prompt tokens in a step, if fewer than usual
    declined: DeclineReason | None = None  # why work stays in a layout that is slower for it
    favours: Phase | None = None  # where this work would begin, were the flip there free
    decode_in: Phase | None = None  # where the prompts will decode, if the policy knows
    trial: bool = False  # the layout is chosen only to be timed


TRIAL_STEPS = 5  # the first may be cold, and the last are in flight when the trial is judged
_CATCH_UP = 0.25


def caught_up(state: PolicyInput) -> bool:
    """Whether the streams have had their turn: a step, so that nothing starves, and a quarter of
    their last stall. After a stall of 2 s they decode for 0.5 s."""
    return state.steps > 0 and state.seconds >= _CATCH_UP * min(state.last_stall, state.max_stall)
