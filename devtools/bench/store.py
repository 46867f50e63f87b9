"""What the page store saves after a restart, and what writing to it costs a running stream."""

import argparse
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

from devtools.bench.figures import print_spreads, ratios
from devtools.model_maker import cached_model
from devtools.models.recipes import RECIPES
from devtools.rigs.load import random_prompts
from devtools.rigs.server import Server
from devtools.store_fixture import stored_entries
from launcher.worker.cores import processor_name

PREFIX, TAIL, PREFIXES = 2048, 8, 2
STREAM_TOKENS, VISITORS, VISITOR_PROMPT, VISITOR_REPLY = 64, 2, 72, 12
FLAGS = "--pp", "2", "--flip-policy", "strict", "--max-total-tokens", "16384"


def first_token_seconds(server: Server, prompt: list[int], cached: int) -> float:
    began = time.perf_counter()
    answer = server.generate(prompt, 1)
    seconds = time.perf_counter() - began
    assert answer.cached_tokens == cached, f"{answer.cached_tokens} tokens were cached"
    return seconds


def stream_seconds(server: Server, seed: object) -> float:
    """Of one stream after its first token, while new requests come one after another. Each
    leaves its pages and, on a hybrid, two anchors, which is as much as short requests can write."""
    own, *visitors = random_prompts(seed, [8, *[VISITOR_PROMPT] * VISITORS])
    stream = server.stream(own, STREAM_TOKENS)
    next(stream)
    began = time.perf_counter()
    with ThreadPoolExecutor(1) as visitor:
        visits = [visitor.submit(server.generate, each, VISITOR_REPLY) for each in visitors]
        for _ in stream:
            pass
        seconds = time.perf_counter() - began
        for visit in visits:
            visit.result()
    server.post("/flush_cache")  # so that no write runs into the other server's turn
    return seconds


def leave_memory(folder: Path) -> None:
    """Out of the system's page cache, so that the next read is from the disk."""
    for path in stored_entries(folder):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def report(name: str = "hybrid-0.8b", seconds: float = 70, parent: str | None = None) -> None:
    model, prefixes = cached_model(name), random_prompts("prefixes", [PREFIX] * PREFIXES)
    warm_up, tail, other_tail = random_prompts("others", [40, TAIL, TAIL])
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        storing = Server(model, *FLAGS, "--hicache-storage", folder)
        with storing:
            storing.generate(warm_up, 2)
            recomputed = [first_token_seconds(storing, each + tail, 0) for each in prefixes]
        leave_memory(Path(folder))
        with storing:
            storing.generate(warm_up[::-1], 2)
            loaded = [first_token_seconds(storing, each + other_tail, PREFIX) for each in prefixes]
            with Server(model, *FLAGS) as plain:
                for server in plain, storing:
                    stream_seconds(server, "warm")
                added, deadline = [], time.monotonic() + seconds
                written = -storing.metric("store_bytes", tier="storage")
                for number in count():
                    order = (plain, storing) if number % 2 else (storing, plain)
                    took = {server: stream_seconds(server, number) for server in order}
                    added.append(100 * (took[storing] / took[plain] - 1))
                    if number % 2 and time.monotonic() > deadline:
                        break
            written += storing.metric("store_bytes", tier="storage")

    print_spreads(
        f"The page store in a directory, {name}, --pp 2, on {processor_name()}",
        {
            f"first token after {PREFIX:,} + {TAIL} tokens, recomputed (s)": recomputed,
            "the same from disk, after a restart (s)": loaded,
            "recomputed / from disk": ratios(recomputed, loaded),
            f"a stream's added time with writes (%, {len(added)} rounds)": added,
        },
    )
    print(f"\nEach round wrote {written / len(added) / 1e6:.1f} MB.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=list(RECIPES), default="hybrid-0.8b")
    parser.add_argument("--seconds", type=float, default=70, help="for the rounds of streams")
    parser.add_argument("--folder", help="on the disk to measure; by default the temporary one")
    values = parser.parse_args()
    report(values.model, values.seconds, values.folder)
