"""The mask server: it gives each call a worker of its own, and keeps them all within bounds.

It remembers every reply's grammar and tokens, so any worker can be ended and made anew. A request
fails only if it fails as the first work of a new worker, without drafts. So its outcome does not
depend on what ran before it or beside it.
"""

import resource
import selectors
import socket
import sys
import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from llguidance import LLTokenizer
from msgspec import structs

from runtime.grammar import GrammarError, load_vocabulary
from runtime.masks.channel import SocketChannel
from runtime.masks.worker import MaskWorker, explain
from runtime.protocol.masks import (
    GrammarSpec,
    MaskFailure,
    MaskRelease,
    MaskReply,
    MaskRequest,
    ToMaskServer,
)

CALL_BYTES = 128 << 20  # that one worker may gain
_MIN_TOTAL_BYTES = 256 << 20  # that all may gain together,
_BYTES_PER_WORKER = 4 << 20  # unless this for each that is allowed comes to more
_MEASURE_SECONDS = 0.02

_TOO_LARGE = MaskFailure("grammar", f"it takes over {CALL_BYTES >> 20} MiB of memory")


@dataclass(slots=True, eq=False)
class _ReplyState:
    """What the mask server remembers of one reply, so that a new worker can take it over."""

    key: int
    grammar: GrammarSpec
    tokens: list[int] = field(default_factory=list)
    told: int = 0  # of those, to the worker that follows it
    drafts: list[int] = field(default_factory=list)
    may_draft: bool = True
    asked: float = 0.0  # when


@dataclass(slots=True, eq=False)
class _CallState:
    """One API call's replies in the mask server, their queue for masks, and their worker."""

    replies: set[int] = field(default_factory=set)
    queue: deque[_ReplyState] = field(default_factory=deque)  # that wait for a mask
    running: _ReplyState | None = None  # its worker has one request at a time
    worker: MaskWorker | None = None
    measured: bool = True  # since its worker last did anything
    # It was evicted in mid-work. Such calls take turns and are not evicted again, so each gets on.
    throttled: bool = False


class MaskServer:
    """Serves token masks from one worker process per call, and bounds their number and memory."""

    def __init__(
        self,
        client: SocketChannel[ToMaskServer],
        vocabulary: LLTokenizer,
        size: int,
        max_workers: int,
    ) -> None:
        self._client = client
        self._vocabulary = vocabulary
        self._size = size
        self._max_workers = max_workers
        self._max_bytes = max(_MIN_TOTAL_BYTES, _BYTES_PER_WORKER * max_workers)
        self._replies: dict[int, _ReplyState] = {}
        self._calls: dict[int, _CallState] = {}
        self._ready: dict[_CallState, None] = {}  # with a queue and nothing running, oldest first
        self._workers: dict[_CallState, MaskWorker] = {}  # the least recently used first
        self._dying: list[MaskWorker] = []
        self._turn: _CallState | None = None  # the throttled call that is running
        self._selector = selectors.PollSelector()  # a fork would share an epoll's state
        self._selector.register(client.socket, selectors.EVENT_READ)

    def run(self) -> None:
        """Serve until the client has gone, and then raise `EOFError`."""
        next_measure = 0.0
        try:
            while True:
                settled = not self._dying and all(call.measured for call in self._workers)
                for key, _ in self._selector.select(None if settled else _MEASURE_SECONDS):
                    if key.data is None:
                        self._read_client()
                    elif key.data.worker is not None:
                        self._read_worker(key.data)
                if (now := time.monotonic()) >= next_measure:
                    self._dying = [worker for worker in self._dying if not worker.gone()]
                    self._bound_memory()
                    next_measure = now + _MEASURE_SECONDS
                for call in list(self._ready):
                    self._dispatch(call)
                self._watch(self._client, None)
        finally:
            for call in list(self._workers):
                self._end_worker(call)
            for worker in self._dying:
                worker.wait()

    def _read_client(self) -> None:
        self._client.flush()
        for message in self._client.receive():
            if isinstance(message, MaskRelease):
                self._release(self._replies.pop(message.key))
                continue
            if message.grammar is not None:
                self._replies[message.key] = _ReplyState(message.key, message.grammar)
                self._calls.setdefault(message.grammar.call, _CallState()).replies.add(message.key)
            reply = self._replies[message.key]
            reply.tokens += message.tokens
            reply.asked = time.monotonic()
            reply.drafts = message.drafts if reply.may_draft else []
            call = self._calls[reply.grammar.call]
            call.queue.append(reply)
            self._update(call)

    def _release(self, reply: _ReplyState) -> None:
        call = self._calls[reply.grammar.call]
        call.replies.remove(reply.key)
        with suppress(ValueError):
            call.queue.remove(reply)
        if not call.replies:
            del self._calls[reply.grammar.call]
        if (worker := call.worker) is not None:
            if not call.replies:
                self._end_worker(call)
            elif reply.key in worker.keys:
                worker.keys.remove(reply.key)
                worker.channel.send(MaskRelease(reply.key))
                self._watch(worker.channel, call)
        self._update(call)

    def _dispatch(self, call: _CallState) -> None:
        if not call.queue or (call.throttled and self._turn is not None):
            return
        if call.worker is None and len(self._workers) >= self._max_workers:
            idle = next((each for each in self._workers if each.running is None), None)
            if idle is None:
                return
            self._end_worker(idle)
        if call.worker is None:
            call.worker = MaskWorker(self._vocabulary, self._size)
            self._selector.register(call.worker.channel.socket, selectors.EVENT_READ, call)
        self._workers.pop(call, None)
        worker = self._workers[call] = call.worker
        reply = call.running = call.queue.popleft()
        grammar, told = (None, reply.told) if reply.key in worker.keys else (reply.grammar, 0)
        worker.channel.send(MaskRequest(reply.key, grammar, reply.tokens[told:], reply.drafts))
        worker.keys.add(reply.key)
        reply.told, call.measured = len(reply.tokens), False
        self._turn = call if call.throttled else self._turn
        self._watch(worker.channel, call)
        self._update(call)

    def _read_worker(self, call: _CallState) -> None:
        worker, reply = self._workers[call], call.running
        worker.channel.flush()
        self._watch(worker.channel, call)
        try:
            answers = worker.channel.receive()
        except EOFError:
            self._fail(call, None)
            return
        for answer in answers:
            if answer.failure is not None:
                self._fail(call, answer.failure)
                return
            if reply is not None and reply.key in call.replies:
                self._client.send(structs.replace(answer, seconds=time.monotonic() - reply.asked))
            worker.answers += 1
            call.running, call.throttled = None, False
            self._update(call)

    def _fail(self, call: _CallState, failure: MaskFailure | None) -> None:
        """End a worker that can go no further. Without a `failure`, it has died."""
        reply, used = call.running, self._workers[call].answers > 0
        self._end_worker(call)
        if reply is None or reply.key not in call.replies:
            return
        if reply.drafts:
            reply.drafts, reply.may_draft = [], False
        elif not used:
            call.queue.remove(reply)
            failure = failure or explain(self._dying.pop().wait(), reply.grammar.seconds)
            self._client.send(MaskReply(reply.key, [], failure))
            self._update(call)

    def _bound_memory(self) -> None:
        for call, worker in list(self._workers.items()):
            if not call.measured:
                worker.measure()
                call.measured = call.running is None
                if worker.bytes > CALL_BYTES:
                    self._fail(call, _TOO_LARGE)
        workers = self._workers
        while sum(worker.bytes for worker in workers.values()) > self._max_bytes:
            others = (call for call in workers if call is not self._turn)
            largest = max(others, key=lambda call: workers[call].bytes)
            largest.throttled = largest.running is not None
            self._end_worker(largest)

    def _end_worker(self, call: _CallState) -> None:
        """Kill a call's worker, and put its request back at the head of the call's queue."""
        worker = self._workers.pop(call)
        self._selector.unregister(worker.channel.socket)
        if call.running is not None and call.running.key in call.replies:
            call.queue.appendleft(call.running)
        call.worker = call.running = None
        self._update(call)
        worker.kill()
        self._dying.append(worker)

    def _update(self, call: _CallState) -> None:
        """Note whether a call is ready, after a change to its queue or to what it runs."""
        if call.queue and call.running is None:
            self._ready.setdefault(call)
        else:
            self._ready.pop(call, None)
        if self._turn is call and call.running is None:
            self._turn = None

    def _watch(self, channel: SocketChannel[Any], call: _CallState | None) -> None:
        writing = selectors.EVENT_WRITE if channel.unsent else 0
        self._selector.modify(channel.socket, selectors.EVENT_READ | writing, call)


def _fail_all(client: SocketChannel[ToMaskServer], failure: MaskFailure) -> None:
    while True:
        for message in client.receive():
            if isinstance(message, MaskRequest):
                client.send(MaskReply(message.key, [], failure))


def main(descriptor: int, size: int, max_workers: int, folder: str) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    client = SocketChannel[ToMaskServer](socket.socket(fileno=descriptor), ToMaskServer)
    with suppress(EOFError):
        try:
            vocabulary = load_vocabulary(folder, size)
        except GrammarError as error:
            _fail_all(client, MaskFailure("tokenizer", str(error)))
        else:
            client.socket.setblocking(False)
            MaskServer(client, vocabulary, size, max_workers).run()


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]), sys.argv[4])
