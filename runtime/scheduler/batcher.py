"""Chooses the rows of one step, from attempts that already have their memory."""

from math import ceil

from runtime.phase_flip.costs import chunk_tokens
from runtime.protocol.plan import FutureToken, Phase, Row, StateCapture
from runtime.scheduler.cache_manager import CacheManager
from runtime.scheduler.plan_builder import PlanBuilder
from runtime.scheduler.request_table import RequestTable
from runtime.scheduler.settings import SchedulerSettings
from runtime.scheduler.sparse.prefill import DensePrefill


class Batcher:
    def __init__(
        self,
        settings: SchedulerSettings,
        requests: RequestTable,
        cache_manager: CacheManager,
        sparse_prefill: DensePrefill,
    ) -> None:
        self._settings = settings
        self._requests = requests
        self._cache_manager = cache_manager
        self._sparse_prefill = sparse_prefill

    def add_decodes(self, plan: PlanBuilder, phase: Phase, epoch: int, look_ahead: bool) -> None:
        settings, requests, cache_manager = self._settings, self._requests, self._cache_manager
        size, stages = settings.page_size, settings.layouts[phase].pp
        room = -(-len(requests.decoding) // stages)  # an equal micro-batch for each stage
        step, rows, attempts = plan.step, plan.rows, plan.attempts
        in_flight = FutureToken(step - 1)  # with one stage, only the step before this one can be
        candidates = requests.decoding.values()
        for attempt in candidates if stages == 1 else sorted(candidates, key=lambda a: a.last_step):
            chain, submit, start = attempt.chain, attempt.request.submit, attempt.planned
            end = start + 1
            index = end - attempt.reply_start
            tokens: list[int] | FutureToken
            mask = None
            if submit.sampling.grammar is not None:
                if not attempt.request.masks or start >= len(chain.tokens):
                    continue
                mask = attempt.request.masks[0]
            if start < (known := len(chain.tokens)):
                tokens = [chain.tokens[start]]
            elif look_ahead and start == known and index < submit.max_new_tokens:
                tokens = in_flight
            else:
                continue
            if attempt.epoch != epoch:
                attempt.epoch = epoch
                cache_manager.bring(attempt, phase)
            captures: tuple[StateCapture, ...] = ()
            if end % size <= 1:  # the row fills a page, or begins one
                captures = cache_manager.write(attempt, end, phase)
                if end == len(attempt.pages) * size and index + 1 < submit.max_new_tokens:
                    requests.growing.append(attempt)
            digest = chain.digest(start)
            rows.append(Row(attempt.sequence, start, digest, tokens, index, captures, (), mask))
            attempts.append(attempt)
            attempt.planned, attempt.last_step = end, step
            if len(rows) == room:
                break
        plan.decodes = plan.tokens = len(rows)

    def add_prefills(self, plan: PlanBuilder, phase: Phase, epoch: int, limit: int | None) -> None:
        settings = self._settings
        backlog = sum(len(each.chain.tokens) - each.start for each in self._requests.prefilling)
        stages = settings.layouts[phase].pp
        budget = chunk_tokens(backlog, stages, settings.min_chunk, settings.chunk_size)
        budget = min(budget, limit or budget)
        # The last stage runs the output head for each such token, beside its share of the layers.
        geometry = settings.geometry
        scoring_weight = 1 + stages * geometry.head_layers / len(geometry.mixers)
        for attempt in self._requests.prefilling:
            if attempt.unskimmed:
                budget -= self._sparse_prefill.add(attempt, plan, budget)
                continue
            request, chain, start = attempt.request, attempt.chain, attempt.planned
            # A limit is the time that streams can wait, and a scored token takes more of it.
            weight = scoring_weight if limit and request.scoring else 1.0
            end = min(len(chain.tokens), start + ceil(budget / weight))
            if end == start:
                continue
            if attempt.epoch != epoch:
                attempt.epoch = epoch
                self._cache_manager.bring(attempt, phase)
            captures = self._cache_manager.write(attempt, end, phase)
            index = end - attempt.reply_start if end == len(chain.tokens) else None
            tokens = chain.tokens[start:end].tolist()
            targets = tuple(chain.tokens[start + 1 : end + 1]) if request.scoring else ()
            mask = request.masks[0] if request.masks and index is not None else None
            digest = chain.digest(start)
            plan.rows.append(
                Row(attempt.sequence, start, digest, tokens, index, captures, targets, mask)
            )
            plan.attempts.append(attempt)
            attempt.planned, attempt.last_step = end, plan.step
            budget = max(0, budget - ceil((end - start) * weight))
            plan.tokens += end - start
