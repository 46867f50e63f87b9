"""The flip benchmark's loads. Every server gets the same prompts in a round of the same number."""

import asyncio
import random
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from itertools import count
from typing import Self

from devtools.bench.flip.results import CONTEXT, RPC
from devtools.rigs.server import Server
from launcher.tools.bench.client import BenchClient, TimedReply
from launcher.tools.bench.driver import BenchRun, drive
from launcher.tools.bench.loads import Body, chat_turn, completion

_FIELDS = {"temperature": 0, "ignore_eos": True}

# Twelve requests for eight clients, so that prompts also arrive while others decode.
_MIXED_IN = (16, 24, 160, 16, 32, 16, 24, 16, 96, 16, 32, 16)
_MIXED_OUT = (6, 24, 6, 10, 20, 4, 16, 24, 4, 12, 8, 8)
_SESSION_ROUNDS = 4  # then an agent starts again from the first context, which so cannot run away


@dataclass(frozen=True)
class FlipLoad:
    """The requests of one round of a load."""

    lengths: tuple[tuple[int, int], ...]  # in and out, of each request; of agents, of each turn
    clients: int = 1
    chat: bool = False  # if so, a round is one conversation, and lengths in are words
    context: int = 0  # if any, the clients are agents, and all begin with these many tokens
    pause: float = 0.0  # seconds after each reply

    def scaled(self, scale: float) -> Self:
        lengths = [(max(1, round(a * scale)), max(2, round(b * scale))) for a, b in self.lengths]
        context = self.context and max(round(self.context * scale), 2 * sum(lengths[0]))
        return replace(self, lengths=tuple(lengths), context=context, pause=self.pause * scale)

    @property
    def effort(self) -> float:
        """A round's rough time in prompt tokens, by which a time limit is shared out."""
        tokens = sum(a + 8 * b / self.clients**0.5 for a, b in self.lengths)
        return tokens * (self.clients if self.context else 1)


WARM_UP = FlipLoad(((16, 4),))


def load_for(name: str, link: str) -> FlipLoad:
    long = {"40mbit": (1024, 1024), "100mbit": (1024, 384)}.get(link, (512, 96))
    return {
        "chat": FlipLoad(((24, 20),), chat=True),
        "prompt": FlipLoad(((384, 8),)),
        "long": FlipLoad((long,)),
        "turns": FlipLoad(((80, 16),) * 4, chat=True),
        "mixed": FlipLoad(tuple(zip(_MIXED_IN, _MIXED_OUT, strict=True)), clients=8),
        "agent": FlipLoad(((256, 128),), context=4096, pause=2),
        "agents": FlipLoad(((64, 32),) * 2, clients=8, context=4096, pause=2),
        CONTEXT: FlipLoad(((256, 128),), context=16_384, pause=2),
        RPC: FlipLoad(((512, 64),)),
    }[name]


def send_requests(url: str, load: FlipLoad, rng: random.Random) -> BenchRun:
    """Run one round of a load that has no agents."""

    # With logprobs every token is an event, also one that a random model leaves without text.
    def turn(lengths: tuple[int, int]) -> Body:
        if load.chat:
            return {**chat_turn(rng, *lengths), "logprobs": True}
        return {**completion(rng, *lengths), "logprobs": 0}

    async def send() -> BenchRun:
        turns = list(map(turn, load.lengths))
        async with BenchClient(url, _FIELDS) as client:
            conversations = [turns] if load.chat else [[each] for each in turns]
            return await drive(client, conversations, load.clients)

    return asyncio.run(send())


def build_context(server: Server, load: FlipLoad, by_a_turn: bool) -> list[int]:
    """Have a server cache the agents' first context, and return it. It is always the same, so that
    a later cell finds it cached. With `by_a_turn` it ends in a reply, as in a running session."""
    tokens, (new, out) = _tokens(random.Random("context"), load.context), load.lengths[0]
    if not by_a_turn:
        server.generate(tokens[:-1], 1)  # a reply's last token is not cached either
        return tokens
    server.generate(tokens[: -new - out], 1)
    return tokens[:-out] + server.generate(tokens[:-out], out).tokens


def agents(
    server: Server, load: FlipLoad, context: list[int]
) -> Callable[[random.Random], BenchRun]:
    """Make the function that runs the agents' next round. Its time leaves their pauses out.

    They send token ids, since a random model's text would not be tokenized as it was written.
    """
    histories: list[list[int]] = []
    rounds = count()

    def take_turns(news: list[list[list[int]]], agent: int) -> list[TimedReply]:
        replies: list[TimedReply] = []
        for new, (_, out) in zip(news[agent], load.lengths, strict=True):
            time.sleep(load.pause if replies else load.pause * agent / load.clients)
            reply, histories[agent] = _turn(server, histories[agent] + new, out)
            replies.append(reply)
        return replies

    def play(rng: random.Random) -> BenchRun:
        if next(rounds) % _SESSION_ROUNDS == 0:
            if histories and load.clients > 1:  # their turns may have evicted its anchor
                server.generate(context, 1)
            histories[:] = [context] * load.clients
        news = [[_tokens(rng, new) for new, _ in load.lengths] for _ in histories]
        began = time.perf_counter()
        with ThreadPoolExecutor(load.clients) as threads:
            replies = list(threads.map(partial(take_turns, news), range(load.clients)))
        seconds = time.perf_counter() - began - load.pause * (len(load.lengths) - 1)
        return BenchRun([reply for each in replies for reply in each], seconds)

    return play


def _tokens(rng: random.Random, length: int) -> list[int]:
    return completion(rng, length, 1)["prompt"]


def _turn(server: Server, prompt: list[int], out: int) -> tuple[TimedReply, list[int]]:
    """Time one turn, and return the history after it."""
    reply, tokens = TimedReply(time.perf_counter(), prompt_tokens=len(prompt)), []
    for answer in server.stream(prompt, out):
        reply.arrivals.append(time.perf_counter())
        reply.cached_tokens, tokens = answer.cached_tokens, answer.tokens
    reply.ended, reply.output_tokens = time.perf_counter(), len(tokens)
    if len(tokens) != out:
        reply.error = f"it gave {len(tokens)} tokens of {out}"
    return reply, prompt + tokens
