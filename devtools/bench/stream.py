"""One stream on the 0.8B hybrid: flipping against a static pipeline, and against transformers.

Each round measures everything once, so a ratio compares figures taken seconds apart.
"""

import time
from collections import defaultdict

import torch
import transformers

from devtools.bench.figures import print_spreads
from devtools.bench.machine import Bandwidth
from devtools.bench.quiet import idle_load
from devtools.bench.timing import time_stream
from devtools.model_maker import cached_model
from devtools.models.oracle import Oracle
from devtools.rigs.load import random_prompts
from devtools.rigs.server import Server
from launcher.worker.cores import processor_name

ROUNDS = 5


def transformers_decode_rate(oracle: Oracle, prompt: list[int], count: int = 12) -> float:
    with torch.no_grad():
        output = oracle.model(torch.tensor([prompt]), use_cache=True, logits_to_keep=1)
        began = time.perf_counter()
        for _ in range(count):
            token = output.logits[:, -1].argmax(-1, keepdim=True)
            output = oracle.model(token, past_key_values=output.past_key_values, use_cache=True)
    return count / (time.perf_counter() - began)


def report() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, bandwidth = cached_model("hybrid-0.8b"), Bandwidth(2)
    peers = [Oracle(model, dtype) for dtype in (torch.float32, torch.bfloat16)]
    figures: dict[str, list[float]] = defaultdict(list)
    with (
        Server(model, "--pp", "2", "--flip-policy", "strict") as strict,
        Server(model, "--pp", "2", "--flip-policy", "off") as static,
    ):
        for number in range(ROUNDS):
            short, long = random_prompts(number, [16, 1024])
            one, two = bandwidth.measure(1), bandwidth.measure(2)
            flipping = time_stream(strict, short, 96).decode_rate
            pipeline = time_stream(static, short, 96).decode_rate
            flip = -strict.metric("flip_seconds_sum", direction="pp_to_tp")
            after_long = time_stream(strict, long, 24)
            flip += strict.metric("flip_seconds_sum", direction="pp_to_tp")
            peer = max(transformers_decode_rate(each, short) for each in peers)
            for name, value in {
                "memory bandwidth, one core (GB/s)": one / 1e9,
                "memory bandwidth, two cores (GB/s)": two / 1e9,
                "decode, strict (tokens/s)": flipping,
                "decode, off (tokens/s)": pipeline,
                "decode, transformers at its better dtype (tokens/s)": peer,
                "prefill of 1,024 tokens, strict (tokens/s)": len(long) / after_long.first,
                "flip after 1,024 tokens (ms)": flip * 1e3,
                "strict / transformers": flipping / peer,
                "strict / off": flipping / pipeline,
                "two cores' bandwidth / one core's": two / one,
                "(strict / off) / (two cores / one)": flipping / pipeline / (two / one),
                "flip / decode step": flip * after_long.decode_rate,
            }.items():
                figures[name].append(value)
        time.sleep(2)
        figures["idle server (% of a core)"].append(100 * idle_load(strict, 10))

    caption = f"One stream, 0.8B hybrid, --pp 2, on {processor_name()}; {ROUNDS} rounds"
    print_spreads(caption, figures)
