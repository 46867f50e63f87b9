"""What a whole request takes in each pair of layouts. The controller and the planner share it."""

from math import ceil
from typing import NamedTuple

from runtime.phase_flip.costs import Costs
from runtime.protocol.plan import Phase


class Turn(NamedTuple):
    """A request as the cost model sees it. Bytes are those that a move sends between ranks."""

    prompt: int  # tokens to prefill
    reply: float  # tokens to decode
    context: int  # cached tokens before the prompt
    max_chunk: int
    handover_bytes: float  # that a flip between its prefill and its decode would move
    early_bytes: float = 0.0  # of a prompt token, if its pages can leave behind the prefill
    return_bytes: float = 0.0  # that the turn before it left only where it decoded
    pause: float = 0.0  # for which the server was idle before it
    streams: float = 1.0  # that decode together, itself included


class TurnPrices:
    """The server's time for one turn, by the layouts that it uses. Of a step that it shares with
    other streams, a turn bears its part."""

    def __init__(self, costs: Costs, turn: Turn, margin: float = 0.0) -> None:
        """A flip is charged `margin` of the least time of the work that it is made for."""
        self._costs, self._turn, self._margin = costs, turn, margin
        self.prefill: dict[Phase, float] = {}
        self.decode: dict[Phase, float] = {}
        self.handover: dict[Phase, float] = {}  # from the layout of the prefill
        self._shared: dict[Phase, float] = {}  # saved if the other streams run beside its chunks
        prompt, streams = turn.prompt, turn.streams
        middle, length = turn.context + prompt / 2, turn.context + prompt + turn.reply / 2
        for phase, each in costs.layouts.items():
            chunk = min(prompt, each.best_chunk(prompt, turn.max_chunk, middle))
            self.prefill[phase] = each.prefill_seconds(prompt, chunk, middle)
            self.decode[phase] = turn.reply * each.decode_seconds(streams, length) / streams
            hidden = costs.hidden_seconds(phase, prompt, chunk, turn.early_bytes)
            self.handover[phase] = costs.move_seconds(turn.handover_bytes) - hidden
            riders = ceil(prompt / chunk) / each.stages * (streams - 1)
            riders = min(riders, turn.reply / (1 + each.accepted))
            # The others fill the stages that its chunks leave idle, but only for a step each.
            step = each.round_seconds(streams - 1, length) * (1 - 1 / each.stages)
            filled = (1 - 1 / streams) * min(step, each.bubble_seconds(chunk, middle))
            self._shared[phase] = filled + riders * each.riding_gain(chunk, streams, length)

    @property
    def entry(self) -> float:
        """The wait for a flip to the layout of the prefill, less what the pause has covered."""
        return max(0.0, self._costs.move_seconds(self._turn.return_bytes) - self._turn.pause)

    def seconds(self, start: Phase, prefill: Phase, decode: Phase) -> float:
        """Price a turn that finds the server, and its own context, in the layout `start`."""
        seconds = self.prefill[prefill] + self.decode[decode]
        if prefill != start:
            seconds += self.entry + self._margin * min(self.prefill.values())
        if decode != prefill:
            return seconds + self.handover[prefill] + self._margin * min(self.decode.values())
        return seconds - self._shared[prefill]


class Outlook:
    """Predicts what later requests lose by finding the server in one layout and not the other.

    The future is taken to be the past, latest turn first, and served in the best way. So a small
    gain that every turn would have adds up, until it repays a move that no single turn would. The
    loss never exceeds the cost of changing sides.
    """

    def __init__(self) -> None:
        self.losses: dict[Phase, float] = {"pp": 0.0, "tp": 0.0}

    def add(self, prices: TurnPrices, settling_seconds: float) -> None:
        """Take in a turn that has ended. `settling_seconds` are those of the moves, beyond its own,
        that it would take to make the other layout the place where streams decode."""
        later = self.losses
        totals = {
            start: min(
                prices.seconds(start, prefill, decode)
                + (settling_seconds if decode != start else 0.0)
                + later[decode]
                for prefill in later
                for decode in later
            )
            for start in later
        }
        self.losses = {phase: total - min(totals.values()) for phase, total in totals.items()}

    def limit(self, seconds: float) -> None:
        self.losses = {phase: min(loss, seconds) for phase, loss in self.losses.items()}
