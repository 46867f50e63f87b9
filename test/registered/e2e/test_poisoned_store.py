"""A store in which the first release kept Inf and NaN. Change the code, never the store.

That release, with `--kernel-backend reference`, answered the prefix's first 33 tokens and the
tenant's prompt. It then failed the prefix plus an overflowing token, and a longer such prompt was
aborted in its prefill. The entries beyond 96 tokens were removed.
"""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from devtools.models.oracle import Oracle
from devtools.models.overflow import OVERFLOWING, make_overflowing_model
from devtools.rigs.server import Server, wait_until
from launcher.tools.store import main

HERE = Path(__file__).parent
PROMPTS = json.loads((HERE / "store_v1_poisoned" / "requests.json").read_text())  # by salt


@pytest.fixture
def store(tmp_path):
    return str(shutil.copytree(HERE / "store_v1_poisoned" / "store", tmp_path / "store"))


def test_verify_reports_what_is_not_finite(store, capsys):
    assert main(["verify", store]) == 1
    report = capsys.readouterr().out
    assert report.count("is not finite") == 5 and "5 sound" in report


def test_sound_entries_hit_and_the_others_are_replaced(store, tmp_path, capsys):
    plain, matrix = HERE / "store_v1" / "model", "model.layers.1.self_attn.v_proj"
    model = make_overflowing_model(plain, tmp_path / "model", "float16", matrix)
    prefix, flags = PROMPTS[""], ["--dtype", "float16", "--hicache-storage", store]
    with Server(model, *flags, "--chunked-prefill-size", "2") as server:
        answers = [server.generate([*prefix, 1, 2, 3], 4)]
        answers.append(server.generate(PROMPTS["tenant"], 4, cache_salt="tenant"))
        overflowing = {"input_ids": [*prefix, OVERFLOWING, *[7] * 7000], "rid": "long"}
        short = {"input_ids": overflowing["input_ids"][:100]}
        failure = server.http.post("/generate", json=short)
        assert failure.status_code == 500 and "not finite" in failure.text

        before = server.metric("computed_tokens_total")
        with ThreadPoolExecutor(1) as pool:
            reply = pool.submit(server.post, "/generate", **overflowing)
            wait_until(lambda: server.metric("computed_tokens_total") > before + 32, "some prefill")
            server.post("/abort_request", rid="long")
            assert reply.result()["meta_info"]["finish_reason"] == {"type": "abort"}
        server.wait_until_idle()
        server.post("/flush_cache")
        answers.append(server.generate([*prefix, 4, 5], 4))
        assert [answer.cached_tokens for answer in answers] == [32, 16, 80]
        assert server.metric("cached_tokens_total", tier="storage") == 32 + 16 + 80
    oracle = Oracle(model)
    for answer in answers:
        oracle.check(answer.prompt, answer.tokens, answer.logprobs)
    main(["verify", store])
    # The page of the overflowing token itself leads to no anchor, so it waits for its eviction.
    assert "9 sound, 0 of an unknown version, 1 damaged" in capsys.readouterr().out
