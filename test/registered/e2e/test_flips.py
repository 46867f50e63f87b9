"""Flips, chunks and full pools change no answer, on a hybrid behind HTTP."""

import random
import re
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from devtools.rigs.load import ask_together, check_answers, random_prompts
from devtools.rigs.server import Server

CHUNK = 24
SMALL_CHUNKS = ("--dtype", "float32", "--chunked-prefill-size", str(CHUNK))
AROUND_A_CHUNK = [CHUNK - 1, CHUNK, CHUNK + 1, 7 * CHUNK + 5]


@pytest.fixture(scope="module")
def strict(hybrid):
    flags = "--pp 3 --flip-policy strict --disable-radix-cache --max-total-tokens 512"
    with Server(hybrid, *SMALL_CHUNKS, *flags.split()) as server:
        yield server
        assert server.metric("resume_refusals_total") == 0


@pytest.fixture(scope="module")
def manual(hybrid):
    with Server(hybrid, *SMALL_CHUNKS, "--pp", "3", "--flip-policy", "manual") as server:
        yield server
        assert server.metric("resume_refusals_total") == 0


def flip(server):
    direction = "pp_to_tp" if server.get("/phase")["phase"] == "pp" else "tp_to_pp"
    return server.post("/phase_flip", direction=direction)


def test_one_prompt_sent_three_times_is_right_each_time(strict, hybrid_oracle):
    (prompt,) = random_prompts("thrice", [50])
    for _ in range(3):
        before = strict.metric("flips_total", direction="pp_to_tp")
        check_answers(hybrid_oracle, [strict.generate(prompt, 20)])
        assert strict.metric("flips_total", direction="pp_to_tp") == before + 1
    line = r"\[flip\] pp_to_tp epoch=\d+ requests=1 kv_bytes=[1-9]\d* gdn_bytes=[1-9]\d* "
    assert len(re.findall(line + r"weight_bytes=0 ms=[\d.]+ reason=\w+\n", strict.log)) >= 3


def test_prompts_around_the_chunk_size_are_right_alone_and_together(strict, hybrid_oracle):
    prompts = random_prompts("chunks", AROUND_A_CHUNK)
    check_answers(hybrid_oracle, [strict.generate(prompt, 6) for prompt in prompts])
    check_answers(hybrid_oracle, ask_together(strict, prompts * 2, 6))


def test_short_prompts_and_short_last_chunks_are_right_in_a_used_slot(strict, hybrid_oracle):
    """One at a time, so that each takes the slot that the one before has just left."""
    lengths = [length for short in range(1, 9) for length in (CHUNK + short, short)]
    answers = [strict.generate(prompt, 4) for prompt in random_prompts("short", lengths)]
    check_answers(hybrid_oracle, answers)


def test_requests_that_outgrow_the_pool_are_preempted_and_still_right(strict, hybrid_oracle):
    before = strict.metric("preemptions_total")
    check_answers(hybrid_oracle, ask_together(strict, random_prompts("full", [20] * 8), 150))
    assert strict.metric("preemptions_total") > before
    strict.wait_until_idle()
    assert strict.metric("pool_slots", pool="kv", state="free") == 512 // 16


def test_a_requested_flip_is_answered_with_its_phase_although_strict_undoes_it(strict):
    body = {"prompt": [5, 6, 7], "max_tokens": 500, "ignore_eos": True, "stream": True}
    with strict.http.stream("POST", "/v1/completions", json=body) as stream:
        next(lines := stream.iter_lines())
        phases = [strict.post("/phase_flip", direction="tp_to_pp")["phase"] for _ in range(5)]
        lines.close()
    assert phases == ["pp"] * 5


def test_a_context_that_the_pool_limits_is_announced_and_names_the_pools_flag(strict):
    assert "WARNING the KV pool limits the context to 512" in strict.log
    refused = strict.http.post("/v1/completions", json={"prompt": [5] * 600})
    assert refused.status_code == 400
    assert "--max-total-tokens" in refused.text


def test_one_running_slot_serves_chunked_prompts_in_turn(hybrid, hybrid_oracle):
    flags = "--pp 2 --flip-policy strict --max-running-requests 1 --max-mamba-cache-size 1"
    with Server(hybrid, *SMALL_CHUNKS, *flags.split()) as server:
        prompts = random_prompts("chunks", AROUND_A_CHUNK)
        check_answers(hybrid_oracle, ask_together(server, prompts * 2, 6))


def test_200_flips_at_random_moments_change_no_answer_and_repeat_no_work(manual, hybrid_oracle):
    rng, flipping = random.Random(0), True

    def client(number):
        lengths, answers = random.Random(number), []
        for turn in count():
            (prompt,) = random_prompts((number, turn), [lengths.randint(1, 120)])
            answers.append(manual.generate(prompt, lengths.randint(10, 60)))
            if not flipping:
                return answers

    prefilled = manual.metric("computed_tokens_total", kind="prefill")
    epoch, logged = manual.get("/phase")["epoch"], len(manual.log)
    with ThreadPoolExecutor(5) as pool:
        clients = [pool.submit(client, number) for number in range(5)]
        try:
            for _ in range(200):
                time.sleep(rng.uniform(0, 0.02))
                last = flip(manual)
        finally:
            flipping = False
        answers = [answer for each in clients for answer in each.result()]

    assert last["epoch"] == epoch + 200
    assert len(re.findall(r"gdn_bytes=[1-9]", manual.log[logged:])) > 150
    check_answers(hybrid_oracle, answers)
    prefilled = manual.metric("computed_tokens_total", kind="prefill") - prefilled
    assert prefilled == sum(len(answer.prompt) for answer in answers)
    for phase in "pp", "tp":
        for kind in "prefill", "decode":
            assert manual.metric("computed_tokens_total", phase=phase, kind=kind) > 0


def test_a_flip_to_the_standing_layout_does_nothing(manual):
    now = flip(manual)
    direction = "pp_to_tp" if now["phase"] == "tp" else "tp_to_pp"
    assert manual.post("/phase_flip", direction=direction)["epoch"] == now["epoch"]


def test_a_seed_gives_the_same_tokens_in_either_layout_and_in_any_batch(manual):
    (prompt,) = random_prompts("seeded", [30])
    variants = [{"seed": 7}, {"seed": 7, "top_p": 0.8, "top_k": 30}, {"seed": 8}]

    def sample(variant):
        return manual.generate(prompt, 24, {"temperature": 1.0, **variant}).tokens

    alone = [sample(variant) for variant in variants]
    flip(manual)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(sample, variants)) == alone
    assert len({tuple(tokens) for tokens in alone}) == 3
