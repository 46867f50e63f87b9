"""What sparse prefill saves of the first token's time, and what it costs in answers."""

import argparse
import time
from collections.abc import Mapping
from statistics import mean
from typing import Any

from devtools.bench.figures import print_spreads, ratios
from devtools.bench.hidden_facts import Question, question
from devtools.model_maker import cached_model
from devtools.models.recipes import RECIPES
from devtools.rigs.load import random_prompts
from devtools.rigs.server import SMOLLM, Server
from launcher.worker.cores import processor_name
from runtime.api.chat.tokenizer import Tokenizer
from runtime.models.checkpoint.source import CheckpointSource

KEEP = 0.3
FLAGS = (
    *("--pp", "2", "--flip-policy", "strict", "--device", "cpu", "--disable-radix-cache"),
    *("--sparse-prefill-draft", SMOLLM, "--sparse-prefill-keep", str(KEEP)),
    *("--sparse-prefill-threshold", "128", "--context-length", "8192"),
)
_REPLY_TOKENS = 20


def _ask(server: Server, prompt: list[int], count: int, sparse: bool) -> Mapping[str, Any]:
    params = {"max_new_tokens": count, "temperature": 0}
    reply = server.post(
        "/generate", input_ids=prompt, sampling_params=params, sparse_prefill=sparse
    )
    assert bool(reply["meta_info"]["skipped_tokens"]) == sparse
    return reply


def _report_speed(name: str, length: int, rounds: int) -> None:
    seconds: dict[bool, list[float]] = {False: [], True: []}
    with Server(cached_model(name), *FLAGS) as server:
        warm_up, *prompts = random_prompts("first token", [256, *[length] * rounds])
        _ask(server, warm_up, 1, sparse=True)
        for number, prompt in enumerate(prompts):
            for sparse in (False, True) if number % 2 else (True, False):
                began = time.perf_counter()
                _ask(server, prompt, 1, sparse)
                seconds[sparse].append(time.perf_counter() - began)
    dense, sparse_seconds = seconds[False], seconds[True]
    print_spreads(
        f"First token after {length:,}, {name} with SmolLM2 drafting, keep {KEEP}, --pp 2\n"
        f"on {processor_name()}; {rounds} rounds",
        {
            "dense (s)": dense,
            "sparse (s)": sparse_seconds,
            "dense / sparse": ratios(dense, sparse_seconds),
        },
    )


def _grade(title: str, server: Server, questions: list[Question], sparse: bool) -> None:
    replies = [_ask(server, each.prompt, _REPLY_TOKENS, sparse) for each in questions]
    pairs = list(zip(questions, replies, strict=True))
    right = sum(asked.answer in reply["text"] for asked, reply in pairs)
    skipped = mean(reply["meta_info"]["skipped_tokens"] / len(it.prompt) for it, reply in pairs)
    print(f"| {title} | {right} of {len(questions)} | {skipped:.0%} |", flush=True)


def _report_retrieval(length: int, count: int) -> None:
    tokenizer = Tokenizer.load(CheckpointSource.find(SMOLLM).folder)
    questions = [question(tokenizer, f"judged {number}", length) for number in range(count)]
    tokens = mean(len(each.prompt) for each in questions)
    print(f"\nA fact in {tokens:,.0f} tokens, SmolLM2 drafting for itself, keep {KEEP}\n")
    print("| prefill | right answers | tokens skipped |\n|---|---|---|")
    with Server(SMOLLM, *FLAGS) as server:
        _grade("dense", server, questions, sparse=False)
        _grade("sparse", server, questions, sparse=True)
    with Server(SMOLLM, *FLAGS, module="devtools.bench.sparse_server") as server:
        _grade("random blocks", server, questions, sparse=True)


def report(
    model: str = "hybrid-0.8b",
    length: int = 2048,
    rounds: int = 3,
    story: int = 1024,
    questions: int = 30,
) -> None:
    if rounds:
        _report_speed(model, length, rounds)
    if questions:
        _report_retrieval(story, questions)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, argument_default=argparse.SUPPRESS)
    parser.add_argument("--model", choices=[name for name, it in RECIPES.items() if it.tokenizer])
    parser.add_argument("--length", type=int, help="of the timed prompts")
    parser.add_argument("--rounds", type=int, help="of timing; 0 for none")
    parser.add_argument("--story", type=int, help="tokens in which a fact is hidden")
    parser.add_argument("--questions", type=int, help="0 for none")
    report(**vars(parser.parse_args()))
