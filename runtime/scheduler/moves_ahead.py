from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from math import ceil

from runtime.mem_cache.allocator import Block
from runtime.phase_flip.controller import FlipController
from runtime.phase_flip.cost_model import MIN_MOVE_BYTES
from runtime.phase_flip.costs import STALL_SHARE
from runtime.phase_flip.policies import POLICIES
from runtime.phase_flip.policy_types import NextTurn
from runtime.phase_flip.turns import Turn
from runtime.protocol.plan import Phase, other_phase
from runtime.scheduler.component import LeaderComponent
from runtime.scheduler.forecast import Forecaster
from runtime.scheduler.moves import MovedBlock, Purpose
from runtime.scheduler.request import FinishedTurn
from runtime.scheduler.step import InFlightStep

# At idle a step sends this share of the staging buffer, which is all that a new request can have
# to wait for: 256 KiB on a CPU, or 26 ms at 40 Mbit each way.
_PIECES_PER_STAGING = 16
# Behind a prefill, pages leave at most this many times as fast as it fills them, so that a long hit
# catches up and the activations still get through.
_CATCH_UP = 2


@dataclass
class AheadMover(LeaderComponent):
    """Moves bytes before a step needs them: a prompt's pages to the decode layout while it
    prefills, and a finished turn to where the next one will run, while the server is idle."""

    forecaster: Forecaster | None

    def __post_init__(self) -> None:
        settings = self.settings
        self._moves, self._cache = self.cache_manager.moves, self.cache_manager.cache
        self._crossing = self._moves.crossing_bytes
        self._piece_bytes = max(1, settings.staging_bytes // _PIECES_PER_STAGING)
        self._next_layouts = POLICIES[settings.policy].next_layouts

    def behind_prefill(self, phase: Phase, chunk: int) -> None:
        """Send the pages of earlier steps to the other layout, beside this one. Call it before the
        plan gets its rows, with the tokens of the step before."""
        settings, moves, stages = self.settings, self._moves, self.settings.layouts[phase].pp
        # With one stage, the steps' all-reduces need the link.
        if not (settings.moves_overlap and stages > 1 and self._crossing["kv"]):
            return
        if not any(each.unplanned for each in self.requests.prefilling):
            return
        if (staged := moves.staged) is not None and staged.purpose == "behind":
            # Landing waits for the last stage, which begins a step so much later.
            if self.outbox.plan.step < staged.step + stages:
                return
            moves.land()
        limit = min(moves.batch["kv"], -(-_CATCH_UP * stages * chunk // settings.page_size))
        pages = self._unsent_pages(phase, limit)
        if pages := pages[: self._cache.twins.make_room("kv", len(pages))]:
            moves.stage(pages, other_phase(phase), 1, "behind")
            moves.send(1, "ahead")

    def link_sample(
        self, controller: FlipController, in_flight: Sequence[InFlightStep], stall: float
    ) -> list[MovedBlock]:
        """Pick pages to time the link by, if that is due and the streams, which have waited for
        `stall`, can wait for it."""
        phase, size, each_page = controller.phase, self.settings.page_size, self._crossing["kv"]
        if controller.parked or self.outbox.plan.moved or not (self.forecaster and each_page):
            return []
        model = self.forecaster.model
        if not (budget := model.link_budget(phase)):
            return []
        costs, rate = model.costs().layouts[phase], model.costs().seconds_per_byte
        least = ceil(MIN_MOVE_BYTES / each_page)
        seconds = max(costs.slowest(1), least * each_page * rate)
        draining = costs.bubble_seconds(in_flight[-1].plan.tokens) if in_flight else 0.0
        spare = STALL_SHARE * self.settings.max_decode_stall - stall
        if not rate or seconds + draining > min(spare, budget):
            return []
        limit = min(self._moves.batch["kv"], ceil(seconds / rate / each_page))
        found: dict[Block, MovedBlock] = {}
        for attempt in (*self.requests.decoding.values(), *self.requests.prefilling):
            full = attempt.computed // size if attempt.opened else 0
            for depth in range(full, max(0, full - limit + len(found)), -1):
                if (page := attempt.pages[depth - 1]).twin is None and page.layout == phase:
                    found[page] = MovedBlock(page, depth * size, attempt.chain.digest(depth * size))
        return list(found.values()) if len(found) >= least else []

    def time_link(self, pages: list[MovedBlock], phase: Phase) -> None:
        """Send these to the other layout, in a plan that finds the pipeline empty."""
        if (staged := self._moves.staged) is not None and staged.sent == staged.pieces:
            self._moves.land()  # it may still be under way, so the link is timed in the next plan
            return
        self._moves.stage(pages, other_phase(phase), 1, "twins")
        self._moves.send(1, "ahead")
        self._moves.land()
        self.outbox.plan.times_link = True

    def at_idle(self) -> None:
        """Add one piece of a move to the plan, if any is left to make."""
        moves, turns = self._moves, self.requests.finished
        staged = moves.staged
        if staged and staged.sent < staged.pieces and not moves.surviving():
            moves.staged = None
        while moves.staged is None and turns:
            if not self._prepare_next(turns[0]):
                turns.popleft()
        if (staged := moves.staged) is None:
            return
        if staged.sent < staged.pieces:
            moves.send(1, "ahead")
        if staged.sent == staged.pieces:
            moves.land({each.block for each in staged.contents if staged.purpose == "return"})

    def _unsent_pages(self, phase: Phase, limit: int) -> list[MovedBlock]:
        """Pick full pages that have no twin, of the requests that will go on to decode."""
        requests, size = self.requests, self.settings.page_size
        found: dict[Block, MovedBlock] = {}
        for attempt in (*requests.decoding.values(), *requests.prefilling):
            if not attempt.opened or attempt.request.submit.max_new_tokens == 1:
                continue
            # Drafts in flight may be rejected, but a prompt's tokens are certain.
            full = max(attempt.computed, min(attempt.planned, attempt.reply_start)) // size
            while attempt.pages_ahead < full and len(found) < limit:
                page = attempt.pages[attempt.pages_ahead]
                attempt.pages_ahead += 1
                if page.twin is None and page.layout == phase:
                    end = attempt.pages_ahead * size
                    found[page] = MovedBlock(page, end, attempt.chain.digest(end))
        return list(found.values())

    def _prepare_next(self, turn: FinishedTurn) -> bool:
        """Stage the next batch of what a next turn will read. Returns False if none is left."""
        later = islice(self.requests.finished, 1, None)
        if not (self._next_layouts and any(self._crossing.values())):
            return False
        hit, size = self._cache.match(turn.chain)[0], self.settings.page_size
        if not hit.pages or any(each.continues(turn) for each in later):
            return False
        prefill, decode = self._next_layouts(self._forecast(turn))
        pages = [(page, size * depth) for depth, page in enumerate(hit.pages, 1)]
        anchor = [(hit.anchor, size * len(pages))] if hit.anchor else []
        self._cache.twins.spare_from_eviction([block for block, _ in pages + anchor])

        def lying_away(ends: list[tuple[Block, int]], phase: Phase) -> list[MovedBlock]:
            return [
                MovedBlock(block, end, turn.chain.digest(end))
                for block, end in ends
                if block.layout != phase and self._crossing[block.pool]
            ]

        if lacking := self._moves.use_twins(lying_away(pages + anchor, prefill)):
            return self._stage(lacking, prefill, "return")
        # A context that has never flipped might otherwise always seem too dear to.
        lacking = lying_away([each for each in pages if each[0].twin is None], decode)
        count = min(len(lacking), self._moves.batch["kv"])
        return self._stage(lacking[: self._cache.twins.make_room("kv", count)], decode, "twins")

    def _stage(self, contents: list[MovedBlock], phase: Phase, purpose: Purpose) -> bool:
        if contents:
            pool = contents[0].block.pool
            batch = [it for it in contents[: self._moves.batch[pool]] if it.block.pool == pool]
            pieces = -(-len(batch) * self._crossing[pool] // self._piece_bytes)
            self._moves.stage(batch, phase, pieces, purpose)
        return bool(contents)

    def _forecast(self, turn: FinishedTurn) -> NextTurn:
        """Expect a next turn like this one."""
        chunk, length = self.settings.chunk_size, len(turn.chain.tokens)
        # A first prompt is mostly context, and says little of those that follow.
        tokens = min(turn.prefilled, chunk) if turn.prefilled == turn.prompt else turn.prefilled
        sizes = tokens, length - turn.prompt - 1, length
        if self.forecaster is None:
            return NextTurn(Turn(*sizes, chunk, handover_bytes=0), turn.phase)
        history, model = self.forecaster.history, self.forecaster.model
        expected = history.turn(*sizes, history.pause)
        doubt = model.evidence(other_phase(turn.phase), "decode").doubt
        return NextTurn(expected, turn.phase, model.costs(), model.margin, doubt)
