"""Prices the known work: its prefill in either layout, and its decode in either."""

from math import inf
from typing import NamedTuple

from runtime.phase_flip.costs import CHUNK_UNIT, STALL_SHARE
from runtime.phase_flip.policy_types import PolicyInput, WorkForecast
from runtime.protocol.plan import Phase, other_phase


class Option(NamedTuple):
    """One choice of layouts for the prefill and the decode, with its predicted time."""

    overrun: float  # by how much its moves alone would exceed the longest stall allowed
    seconds: float  # with what later requests lose by where it ends
    prefill: Phase
    decode: Phase


class WorkPrices:
    """The predicted times of the known work, before one step."""

    def __init__(self, state: PolicyInput, work: WorkForecast) -> None:
        self.state, self.work = state, work
        self._bound = STALL_SHARE * state.max_stall
        self._streams = state.decodes + work.prefills
        layouts = work.costs.layouts
        self.chunk_limits = {phase: self._chunk_limit(phase) for phase in layouts}
        self.chunks = {phase: self._chunk(phase) for phase in layouts}
        self.prefilling = {phase: self._prefill_seconds(phase) for phase in layouts}
        self.decoding = {
            phase: work.reply_tokens * each.decode_seconds(self._streams, work.stream_context)
            for phase, each in layouts.items()
        }

    def option(self, prefill: Phase, decode: Phase) -> Option:
        state, work, costs = self.state, self.work, self.work.costs
        moving = work.prompt_bytes[other_phase(prefill)] + work.stream_bytes[other_phase(decode)]
        seconds = self.prefilling[prefill] + self.decoding[decode] + work.outlook[decode]
        seconds += moving * costs.seconds_per_byte
        if prefill != state.phase:
            seconds += costs.flip_seconds + self.bubble_seconds()
        if prefill != decode:
            seconds += costs.flip_seconds + self._handover_seconds(prefill)
            seconds += self._interruption_seconds(prefill)
        elif work.prefills and self._streams > 1:
            seconds -= self._riding_seconds(prefill)
        overrun = max(0.0, self._longest_wait(prefill, decode) - self._bound)
        return Option(overrun, seconds, prefill, decode)

    def bubble_seconds(self) -> float:
        """Return the time for which stages stand idle while what is in flight drains."""
        work = self.work
        each = work.costs.layouts[self.state.phase]
        context = work.prompt_context if work.prefills else work.stream_context
        return each.bubble_seconds(work.in_flight[-1], context) if work.in_flight else 0.0

    def stall_is_due(self) -> bool:
        """Whether one more chunk would leave too little time to get the streams their tokens."""
        state, work, costs = self.state, self.work, self.work.costs
        here, there = costs.layouts[state.phase], costs.layouts[other_phase(state.phase)]
        chunk = here.latency(self.chunks[state.phase], work.prompt_context)
        moving = costs.move_seconds(work.stream_bytes[state.phase] + work.joining_bytes)
        decoding = there.round_seconds(state.decodes, work.stream_context)
        return state.stall + self._in_flight_seconds() + chunk + moving + decoding > self._bound

    def need_token_first(self, decode: Phase) -> bool:
        """Whether the streams can move within the stall limit only straight after a token."""
        soonest, fresh = self._waits_before_moving(decode)
        held_up = self.work.chunks_in_flight or self.state.stall > fresh
        return held_up and soonest > max(fresh, self._bound - self._moving_seconds(decode))

    def _interruption_seconds(self, prefill: Phase) -> float:
        """Predict the loss of a prefill that drains each time the streams need the other layout."""
        if self._streams < 2:
            return 0.0
        costs, context = self.work.costs, self.work.prompt_context
        bubble = costs.layouts[prefill].bubble_seconds(self.chunks[prefill], context)
        if (lost := 2 * costs.flip_seconds + bubble) >= self._bound:
            return inf
        return lost * (self.prefilling[prefill] // (self._bound - lost))

    def _riding_seconds(self, phase: Phase) -> float:
        """Predict what the streams save by decoding in the steps of the prefill."""
        work, each, chunk = self.work, self.work.costs.layouts[phase], self.chunks[phase]
        rounds = work.unplanned_tokens / chunk / each.stages
        rounds = min(rounds, work.reply_tokens / (1 + each.accepted))
        riders = self.state.decodes + (work.prefills - 1) / 2
        return rounds * riders * each.riding_gain(chunk, self._streams, work.stream_context)

    def _handover_seconds(self, prefill: Phase) -> float:
        """Predict the move of the finished prefills, less what leaves behind them."""
        work, costs, chunk = self.work, self.work.costs, self.chunks[prefill]
        hidden = costs.hidden_seconds(prefill, work.unplanned_tokens, chunk, work.early_bytes)
        return max(
            0.0, work.prefilled_bytes[other_phase(prefill)] * costs.seconds_per_byte - hidden
        )

    def _longest_wait(self, prefill: Phase, decode: Phase) -> float:
        """Predict a stream's longest wait for flips and moves, which cannot be cut into chunks."""
        state, work, costs, waits = self.state, self.work, self.work.costs, [0.0]
        flip, streams = costs.flip_seconds, work.stream_bytes[other_phase(decode)]
        if not (work.prefills or streams or decode != state.phase):
            return 0.0
        decoding = costs.layouts[decode].round_seconds(max(1, state.decodes), work.stream_context)
        chunk = costs.layouts[prefill].latency(self.chunks[prefill], work.prompt_context)
        if state.decodes and (streams or decode != state.phase):
            waits.append(min(self._waits_before_moving(decode)) + self._moving_seconds(decode))
        if work.prefills and state.decodes:
            gathering = self._gathering_seconds(prefill)
            flips = 2 * flip if decode == state.phase != prefill else 0.0
            if gathering or flips:
                waits.append(flips + gathering + 2 * chunk + decoding)
        if prefill != decode:
            others = chunk if work.prefills > 1 else 0.0
            waits.append(others + flip + self._handover_seconds(prefill) / work.prefills + decoding)
        return max(waits)

    def _waits_before_moving(self, decode: Phase) -> tuple[float, float]:
        """Predict a stream's wait until its move begins: if that is as soon as possible, and if the
        streams first have the running layout to themselves, where they lie."""
        state, work = self.state, self.work
        soonest = state.stall + self._in_flight_seconds() + self.bubble_seconds()
        if decode == state.phase or work.stream_bytes[decode]:
            return soonest, inf
        here = work.costs.layouts[state.phase]
        return soonest, (here.stages + 1) * here.round_seconds(state.decodes, work.stream_context)

    def _moving_seconds(self, decode: Phase) -> float:
        """Predict the time from the start of the streams' move to the last one's next token."""
        work, costs, each = self.work, self.work.costs, self.work.costs.layouts[decode]
        # Each micro-batch of streams waits for an empty pipeline before its move.
        steps = each.stages * each.round_seconds(self.state.decodes, work.stream_context)
        flip = costs.flip_seconds if decode != self.state.phase else 0.0
        return flip + work.stream_bytes[other_phase(decode)] * costs.seconds_per_byte + steps

    def _gathering_seconds(self, phase: Phase) -> float:
        """Predict the move of the average prompt's hit into a layout."""
        work = self.work
        return work.prompt_bytes[other_phase(phase)] * work.costs.seconds_per_byte / work.prefills

    def _in_flight_seconds(self) -> float:
        slowest = self.work.costs.layouts[self.state.phase].slowest
        return sum(slowest(tokens, self.work.prompt_context) for tokens in self.work.in_flight)

    def _prefill_seconds(self, phase: Phase) -> float:
        work = self.work
        if not (tokens := work.unplanned_tokens):
            return 0.0
        each = work.costs.layouts[phase]
        seconds = each.prefill_seconds(tokens, self.chunks[phase], work.prompt_context)
        # A pipeline that is running need not be filled again.
        return max(0.0, seconds - self.bubble_seconds()) if phase == self.state.phase else seconds

    def _chunk(self, phase: Phase) -> int:
        work = self.work
        each, context = work.costs.layouts[phase], work.prompt_context
        usual = each.best_chunk(self.state.prefill_tokens, work.max_chunk, context)
        if (limit := self.chunk_limits[phase]) is None:
            return usual
        return min(usual, max(CHUNK_UNIT, int(limit / each.slowest.weight(context))))

    def _chunk_limit(self, phase: Phase) -> int | None:
        """Return the largest chunk that keeps the streams within the stall limit, in tokens that
        have no context. The batcher takes fewer of those that have one.

        A stream may wait for a full pipeline of chunks, one more queued, and its own step, so a
        stage gets 0.85 * max_stall / (2 * stages + 1): 0.34 s for a limit of 2 s and two stages.
        The move of a prompt's hit comes out of the same time.
        """
        if not self.work.prefills or self._streams < 2:
            return None
        each, decodes = self.work.costs.layouts[phase], self.state.decodes
        seconds = (self._bound - self._gathering_seconds(phase)) / (2 * each.stages + 1)
        seconds -= decodes / each.stages * each.slowest.row_seconds
        return max(CHUNK_UNIT, int(each.slowest.tokens_within(seconds)) - decodes)
