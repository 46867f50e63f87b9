"""The mask server's bounds on processes and memory, none of which changes a mask."""

import select
import socket
import subprocess
import sys
from contextlib import contextmanager
from random import Random

import psutil
import pytest
from llguidance import LLMatcher

from devtools.rigs.server import running, wait_until
from runtime.children import child_environment
from runtime.grammar import load_vocabulary
from runtime.masks.channel import SocketChannel
from runtime.masks.matchers import GrammarMatchers
from runtime.protocol.masks import GrammarSpec, MaskRelease, MaskReply, MaskRequest

SIZE = 259
regex = LLMatcher.grammar_from_regex
# Each token takes the lexer to states that it has not seen.
GROWING = regex("[ab]*a[ab]{600}c")
# Cheap for three tokens, and then a mask takes seconds.
COSTLY = regex("000" + ".?" * 20_000 + "1")
PROGRAM = """
import sys
from runtime.masks import server
server.CALL_BYTES, server._MIN_TOTAL_BYTES, server._BYTES_PER_WORKER = {}, {}, 0
server.main({}, 259, {}, sys.argv[1])
"""


class Client:
    def __init__(self, end, process):
        self.channel, self.process = SocketChannel(end, MaskReply), process
        self.pids = set()  # of all the workers seen
        self._replies = {}

    def ask(self, key, tokens=(), grammar=None, drafts=()):
        self.channel.send(MaskRequest(key, grammar, list(tokens), list(drafts)))

    def reply(self, key):
        while key not in self._replies:
            assert select.select([self.channel.socket], [], [], 60)[0]
            self._replies |= {each.key: each for each in self.channel.receive()}
        self.pids |= {each.pid for each in self.process.children()}
        return self._replies.pop(key)


@contextmanager
def serving(model, call_bytes=128 << 20, total_bytes=256 << 20, workers=64):
    ours, theirs = socket.socketpair()
    program = PROGRAM.format(call_bytes, total_bytes, theirs.fileno(), workers)
    command, env = [sys.executable, "-c", program, model], child_environment()
    with subprocess.Popen(command, pass_fds=[theirs.fileno()], env=env) as child, ours:
        theirs.close()
        yield Client(ours, psutil.Process(child.pid))
    assert child.returncode == 0


@pytest.fixture(scope="module")
def vocabulary(hybrid):
    return load_vocabulary(hybrid, SIZE)


@pytest.fixture(scope="module")
def ids(vocabulary):
    tokens = {vocabulary.decode_bytes([token]): token for token in range(256)}
    return lambda text: [tokens[letter.encode()] for letter in text]


@pytest.mark.parametrize(
    "bounds",
    [{"workers": 2}, {"call_bytes": 4 << 20}, {"call_bytes": 64 << 20, "total_bytes": 4 << 20}],
    ids=str,
)
def test_workers_that_are_evicted_and_made_anew_give_the_same_masks(
    bounds, hybrid, vocabulary, ids
):
    random, keys = Random(0), range(4)
    grammars = [GrammarSpec(GROWING, call, 60) for call in (0, 1, 2, 2)]
    alone = [GrammarMatchers(vocabulary, SIZE, lambda seconds: None) for _ in keys]
    with serving(hybrid, **bounds) as client:
        for step in range(100):
            requests = [
                MaskRequest(
                    key,
                    None if step else grammars[key],
                    ids(random.choices("ab", k=100)),
                    ids(random.choices("ab", k=2)),
                )
                for key in keys
            ]
            for request in requests:
                client.channel.send(request)
            for request in requests:
                masks, expected = (
                    client.reply(request.key).masks,
                    alone[request.key].answer(request),
                )
                assert masks and masks == expected.masks[: len(masks)]
            if len(client.pids) > 4:
                return
    pytest.fail("no worker was evicted")


def test_a_costly_mask_fails_its_request_and_holds_up_no_other_call(hybrid, ids):
    with serving(hybrid) as client:
        for key in range(4):
            client.ask(key, ids("00"), GrammarSpec(COSTLY, key, 0.3 if key == 0 else 60))
        assert all(client.reply(key).masks for key in range(4))
        for key in range(4):
            client.ask(key, ids("0"))
        client.ask(9, [], GrammarSpec(regex("a"), 9, 60))
        assert client.reply(9).masks
        assert "takes over 0.3 s" in client.reply(0).failure.cause
        workers = client.process.children()
        for key in 0, 1, 2, 9:
            client.channel.send(MaskRelease(key))
        wait_until(lambda: len(client.process.children()) <= 1, "the released work to end")
    assert not any(map(running, workers))


def test_a_draft_whose_mask_is_costly_is_dropped_and_fails_nothing(hybrid, ids):
    with serving(hybrid) as client:
        client.ask(0, ids("00"), GrammarSpec(COSTLY, 0, 0.3), drafts=ids("0"))
        assert len(client.reply(0).masks) == 1


def test_a_grammar_that_needs_too_much_memory_fails_alone(hybrid, ids):
    with serving(hybrid, call_bytes=4 << 20) as client:
        client.ask(0, ids(Random(0).choices("ab", k=50_000)), GrammarSpec(GROWING, 0, 60))
        client.ask(1, [], GrammarSpec(GROWING, 0, 60))
        assert "MiB of memory" in client.reply(0).failure.cause
        assert client.reply(1).masks
