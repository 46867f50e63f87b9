"""One request's grammar harms no later request, and none beside it."""

import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from devtools.rigs.server import SMOLLM, Server, wait_until

# Each mask of these adds hundreds of states to the lexer.
PATTERN = {"type": "string", "pattern": "e.{40}$"}
LONG_STRING = {"type": "string", "minLength": 19_000, "maxLength": 20_000}
DIGITS = {"regex": "[0-9]{4000}"}


def ask(server, seed, count, **constraint):
    params = {"max_new_tokens": count, "temperature": 2, "seed": seed, **constraint}
    reply = server.post("/generate", text="A story:", sampling_params=params)
    return reply["output_ids"]


def costly_call(server, first=0, prompts=32):
    """Its masks are cheap for three tokens."""
    regexes = ["000" + ".?" * 8000 + str(first + at) for at in range(prompts)]
    params = [{"max_new_tokens": 8, "regex": regex} for regex in regexes]
    return server.http.post("/generate", json={"text": ["a"] * prompts, "sampling_params": params})


def mebibytes(server):
    """Of all the server's processes. A page that several share counts once, and mapped files not
    at all, since their share depends on what else the machine runs."""
    launcher, total = psutil.Process(server.process.pid), 0
    for process in launcher, *launcher.children(recursive=True):
        with suppress(FileNotFoundError, ProcessLookupError):
            rollup = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            total += sum(map(int, re.findall(r"Pss_(?:Anon|Shmem): +(\d+)", rollup)))
    return total / 1024


def test_a_schema_works_however_often_it_has_been_used(smollm):
    schema = json.dumps(PATTERN)
    with ThreadPoolExecutor(12) as pool:
        replies = list(pool.map(lambda seed: ask(smollm, seed, 30, json_schema=schema), range(12)))
    assert sum(map(len, replies)) > 300
    assert ask(smollm, 0, 5, json_schema=schema)


def test_others_are_served_while_a_calls_masks_are_computed(smollm):
    smollm.wait_until_idle()
    decoded = partial(smollm.metric, "computed_tokens_total", kind="decode")
    before = decoded()
    with ThreadPoolExecutor(1) as pool:
        costly = pool.submit(costly_call, smollm, prompts=8)
        wait_until(lambda: decoded() > before or costly.done(), "the call's tokens", every=0.05)
        assert len(ask(smollm, 0, 3, ignore_eos=True)) == len(ask(smollm, 0, 3, **DIGITS)) == 3
        assert not costly.done()
        smollm.post("/abort_request", abort_all=True)
    smollm.wait_until_idle()


@pytest.mark.soak
def test_one_schema_is_used_5000_times_in_flat_memory(hybrid):
    schema, sizes, firsts = json.dumps(PATTERN), [], []
    flags = "--pp", "2", "--max-total-tokens", "4096"  # pools take memory as the cache fills them
    with Server(hybrid, *flags) as server, ThreadPoolExecutor(8) as pool:
        began = time.monotonic()
        for start in range(0, 5000, 500):
            firsts.append(ask(server, 0, 30, json_schema=schema))
            seeds = range(start, start + 500)
            assert all(pool.map(lambda seed: ask(server, seed, 30, json_schema=schema), seeds))
            server.wait_until_idle()
            sizes.append(round(mebibytes(server)))
    print(f"5,000 uses in {time.monotonic() - began:.0f} s; MiB after each 500: {sizes}")
    assert firsts == [firsts[0]] * 10
    assert max(sizes[2:]) - sizes[1] < 20


@pytest.mark.soak
@pytest.mark.parametrize(
    "drafts", [(), ("--speculative-algorithm", "NGRAM")], ids=["plain", "drafts"]
)
@pytest.mark.parametrize(("calls", "prompts"), [(1, 32), (32, 1)])
def test_streams_go_on_beside_costly_grammars(calls, prompts, drafts, hybrid):
    def gaps(sampling):
        longest = 0.0
        while not all(each.done() for each in costly):
            times = [time.monotonic()]
            times += (time.monotonic() for _ in server.stream([1, 2, 3], 200, sampling))
            longest = max(longest, *(after - before for before, after in pairwise(times)))
        return longest

    with Server(hybrid, "--pp", "2", *drafts) as server, ThreadPoolExecutor(calls + 2) as pool:
        ask(server, 0, 30, **DIGITS)
        peak = before = mebibytes(server)
        costly = [pool.submit(costly_call, server, at, prompts) for at in range(calls)]
        streams = [pool.submit(gaps, sampling) for sampling in ({}, DIGITS)]
        while not all(each.done() for each in streams):
            peak = max(peak, mebibytes(server))
            time.sleep(0.2)
        plain, constrained = (each.result() for each in streams)
    outcomes = {each.result().text[:130] for each in costly if each.result().is_error}
    print(
        f"waits of {plain:.2f} s and {constrained:.2f} s; {peak - before:.0f} MiB more; {outcomes}"
    )
    assert all("simplify" in each.result().text for each in costly if each.result().is_error)
    assert max(plain, constrained) < 1 and peak - before < 600


@pytest.mark.soak
def test_long_replies_under_a_length_limit_all_finish():
    schema = json.dumps(LONG_STRING)
    with Server(SMOLLM) as server, ThreadPoolExecutor(16) as pool:
        replies = pool.map(lambda seed: ask(server, seed, 1000, json_schema=schema), range(16))
        assert {len(reply) for reply in replies} == {1000}


@pytest.mark.soak
def test_a_reply_outlives_its_worker_and_its_mask_server(hybrid):
    with Server(hybrid, "--pp", "2", "--dtype", "float32") as server:
        expected, victims = server.generate([1, 2], 1500, DIGITS).tokens, ["server", "worker"]
        leader = psutil.Process(server.pids()[0])
        for answer in server.stream([1, 2], 1500, DIGITS):
            if victims and len(answer.tokens) > 100 * (3 - len(victims)):
                [masks] = leader.children()
                for each in masks.children() if victims.pop() == "worker" else [masks]:
                    each.kill()
        assert answer.tokens == expected and server.pids()[0] != leader.pid
