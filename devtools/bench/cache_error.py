"""How far int8 keys and values, and int8 anchors, move a hybrid's logprobs. Nothing is timed."""

import argparse
from collections.abc import Iterator, Sequence
from statistics import mean

from devtools.model_maker import cached_model
from devtools.rigs.load import ask_together, random_prompts
from devtools.rigs.server import Server

MODELS = ["tiny-hybrid", "hybrid-0.8b"]
FLAGS = "--dtype", "float32", "--context-length", "2048", "--max-running-requests", "16"
SCORED = 256
OPENING, TURN, TURNS, PROBES, PROBE = 128, 32, (1, 10), 32, 4

Logprobs = list[float]


def scored(server: Server, text: list[int]) -> Logprobs:
    reply = server.post(
        "/generate",
        input_ids=text,
        sampling_params={"max_new_tokens": 1},
        return_logprob=True,
        logprob_start_len=0,
    )
    return [entry[0] for entry in reply["meta_info"]["input_token_logprobs"][1:]]


def resumed(server: Server) -> Iterator[Logprobs]:
    """For each of `TURNS`, the best logprob a few tokens after the resume, where the anchor weighs
    most. Each turn's anchor is computed from the one before, so their errors can add up."""
    (chat,) = random_prompts("chat", [OPENING + TURN * max(TURNS)])
    for turn in range(1, max(TURNS) + 1):
        edge = OPENING + TURN * (turn - 1)
        assert server.generate(chat[: edge + 1], 1).cached_tokens == (edge - TURN) * (turn > 1)
        if turn in TURNS:
            tails = random_prompts(turn, [PROBE] * PROBES)
            answers = ask_together(server, [chat[:edge] + tail for tail in tails], 1)
            assert all(answer.cached_tokens == edge for answer in answers)
            yield [answer.logprobs[0] for answer in answers]


def compare(title: str, ours: Logprobs, exact: Logprobs) -> None:
    errors = [abs(a - b) for a, b in zip(ours, exact, strict=True)]
    print(f"{title:48}{mean(errors):9.5f}{max(errors):9.5f}", flush=True)


def report_model(name: str) -> None:
    """Its weights are random, and so is its text."""
    model, (text,) = cached_model(name), random_prompts("scored", [SCORED])
    with Server(model, *FLAGS) as server:
        exact_text, exact_turns = scored(server, text), list(resumed(server))
    with Server(model, *FLAGS, "--kv-cache-dtype", "int8") as server:
        compare(f"{name}, int8 KV", scored(server, text), exact_text)
    with Server(model, *FLAGS, "--anchor-dtype", "int8") as server:
        for turn, ours, exact in zip(TURNS, resumed(server), exact_turns, strict=True):
            compare(f"{name}, int8 anchors, after {turn} resume(s)", ours, exact)


def report(models: Sequence[str] = MODELS) -> None:
    print(f"{'Absolute error of logprobs, against float32':48}{'mean':>9}{'most':>9}")
    for name in models:
        report_model(name)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    report(parser.parse_args().models)
