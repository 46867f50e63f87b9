import asyncio
from itertools import count
from pathlib import Path

from runtime.api.errors import unavailable
from runtime.grammar import MAX_GRAMMAR_CHARACTERS
from runtime.masks.process import MaskProcess
from runtime.protocol.masks import GrammarSpec, MaskFailure, MaskRelease, MaskRequest


class GrammarTrial:
    """Compiles a grammar and computes its first mask, in a mask server that the front end owns.

    Each trial has a process to itself. The server starts on first use, and after a death.
    """

    def __init__(self, folder: str | Path, size: int, at_once: int) -> None:
        """`size` is the model's vocabulary."""
        self._arguments = folder, size, at_once
        self._server: MaskProcess | None = None
        self._keys = count()
        self._pending: dict[int, asyncio.Future[MaskFailure | None]] = {}

    async def run(self, grammar: str, seconds: float) -> MaskFailure | None:
        """Return why the grammar cannot be used, if that shows before the first token."""
        if len(grammar) > (limit := MAX_GRAMMAR_CHARACTERS):
            cause = f"it has {len(grammar):,} characters, over the limit of {limit:,}"
            return MaskFailure("grammar", cause)
        if self._server is not None and not self._pending:
            self._poll()  # notices a death while it was idle
        server = self._server = self._server or MaskProcess(*self._arguments)
        key = next(self._keys)
        server.channel.send(MaskRequest(key, GrammarSpec(grammar, key, seconds), [], []))
        outcome = self._pending[key] = asyncio.get_running_loop().create_future()
        self._watch(server)
        try:
            return await outcome
        finally:
            if self._server is server:
                del self._pending[key]
                server.channel.send(MaskRelease(key))
                self._watch(server)

    def _poll(self) -> None:
        server = self._server
        assert server is not None
        server.channel.flush()
        try:
            replies = server.channel.receive()
        except EOFError:
            self._lose(server)
            return
        for reply in replies:
            if (outcome := self._pending.get(reply.key)) is not None and not outcome.done():
                outcome.set_result(reply.failure)
        self._watch(server)

    def _lose(self, server: MaskProcess) -> None:
        pending, self._pending, self._server = self._pending, {}, None
        server.channel.unsent.clear()
        self._watch(server)
        server.close()
        for outcome in pending.values():
            if not outcome.done():
                outcome.set_exception(unavailable("the process that checks grammars died; retry"))

    def _watch(self, server: MaskProcess) -> None:
        """Watch the socket only while something is due, so that the loop does not keep it alive."""
        loop, end = asyncio.get_running_loop(), server.channel.socket
        loop.remove_reader(end)
        loop.remove_writer(end)
        if self._pending:
            loop.add_reader(end, self._poll)
        if server.channel.unsent:
            loop.add_writer(end, self._poll)
