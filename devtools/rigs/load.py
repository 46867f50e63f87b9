"""Prompts and concurrent requests, for tests and benchmarks."""

import random
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from devtools.models.oracle import Oracle
from devtools.rigs.server import Answer, Server


def random_prompts(seed: object, lengths: Iterable[int]) -> list[list[int]]:
    """Of ids that are ordinary tokens in every test model."""
    rng = random.Random(str(seed))
    return [[rng.randrange(20, 256) for _ in range(length)] for length in lengths]


def ask_together(server: Server, prompts: list[list[int]], count: int) -> list[Answer]:
    with ThreadPoolExecutor(min(len(prompts), 32)) as pool:
        return list(pool.map(lambda prompt: server.generate(prompt, count), prompts))


def check_answers(oracle: Oracle, answers: Iterable[Answer]) -> None:
    for answer in answers:
        oracle.check(answer.prompt, answer.tokens, answer.logprobs)


def mean_errors(answers: Iterable[Answer], exact: Oracle, rounded: Oracle) -> tuple[float, float]:
    """How far the answers' logprobs, and those of a 16-bit oracle, are from the exact ones."""
    ours, theirs = [], []
    for answer in answers:
        chosen = list(range(len(answer.tokens))), answer.tokens
        truth = exact.logprobs(answer.prompt, answer.tokens)[chosen]
        ours.append(torch.tensor(answer.logprobs) - truth)
        theirs.append(rounded.logprobs(answer.prompt, answer.tokens)[chosen] - truth)
    return torch.cat(ours).abs().mean().item(), torch.cat(theirs).abs().mean().item()
