"""Rejects a bad grammar before its request is admitted."""

import asyncio
from collections.abc import Mapping
from hashlib import sha256

from runtime.api.errors import ApiError, bad_field, busy
from runtime.api.facts import ServerFacts
from runtime.api.grammar.trial import GrammarTrial
from runtime.protocol.masks import MaskFailure

_QUICK_SECONDS, _SLOW_SECONDS = 0.1, 1.0  # of processor time
_QUICK_TRIALS, _SLOW_TRIALS = 4, 1  # at once
MAX_SLOW_WAITING = 32
_MAX_WAITING_BYTES = 64 << 20  # in each lane
_MAX_REMEMBERED = 4096


class _TrialQueue:
    """A bounded queue of grammars that are to be compiled on trial under one time limit."""

    def __init__(self, trial: GrammarTrial, seconds: float, at_once: int, max_waiting: int) -> None:
        self._trial = trial
        self._seconds = seconds
        self._slots = asyncio.Semaphore(at_once)
        self._max_waiting = max_waiting
        self._waiting = self._bytes = 0

    async def run(self, grammar: str) -> MaskFailure | None:
        if self._waiting >= self._max_waiting or self._bytes + len(grammar) > _MAX_WAITING_BYTES:
            raise busy("too many grammars are waiting to be checked; retry later")
        self._waiting, self._bytes = self._waiting + 1, self._bytes + len(grammar)
        try:
            async with self._slots:
                return await self._trial.run(grammar, self._seconds)
        finally:
            self._waiting, self._bytes = self._waiting - 1, self._bytes - len(grammar)


class GrammarChecker:
    """Compiles a call's grammars on trial, and raises a 400 for one that cannot be enforced.

    They queue one at a time, and one that proves slow moves to a second queue. So one call holds
    up another's grammar for one trial at most.
    """

    def __init__(self, facts: ServerFacts) -> None:
        trial = GrammarTrial(facts.model_folder, facts.vocabulary, _QUICK_TRIALS + _SLOW_TRIALS)
        self._quick = _TrialQueue(trial, _QUICK_SECONDS, _QUICK_TRIALS, facts.max_open_requests)
        self._slow = _TrialQueue(trial, _SLOW_SECONDS, _SLOW_TRIALS, MAX_SLOW_WAITING)
        self._passed: dict[bytes, None] = {}  # digests, the least recently used first

    async def __call__(self, fields: Mapping[str, str]) -> None:
        """Check one call's grammars, each given with its field. Cancelling this ends the trial."""
        for grammar, field in fields.items():
            digest = sha256(grammar.encode(errors="surrogatepass")).digest()
            if digest not in self._passed:
                await self._check(grammar, field)
            self._passed[digest] = self._passed.pop(digest, None)
            if len(self._passed) > _MAX_REMEMBERED:
                del self._passed[next(iter(self._passed))]

    async def _check(self, grammar: str, field: str) -> None:
        failure = await self._quick.run(grammar)
        if failure is not None and failure.kind == "time":
            failure = await self._slow.run(grammar)
        if failure is None:
            return
        if failure.kind == "tokenizer":
            raise ApiError(failure.cause, field)
        raise bad_field(field, f"cannot be enforced ({failure.cause}); correct or simplify it")
