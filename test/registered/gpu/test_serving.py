"""Real flips on whatever cards there are: over NCCL if each rank has one, else through the host."""

import pytest
import torch

from devtools.model_maker import cached_model
from devtools.models.oracle import Oracle
from devtools.rigs.load import ask_together, check_answers, mean_errors, random_prompts
from devtools.rigs.server import Server

FLAGS = "--device cuda --flip-policy strict --chunked-prefill-size 48 --max-running-requests 8"
PROMPTS = random_prompts("gpu", [1, 7, 16, 33, 150])


@pytest.mark.parametrize(
    "layout", ["--pp 1", "--pp 2", "--pp 2 --tp 2 --canary", "--tp 2 --decode-pp 2"]
)
def test_a_hybrid_is_right_cold_and_cached(layout, hybrid, hybrid_oracle):
    with Server(hybrid, *f"{FLAGS} --dtype float32 {layout}".split()) as server:
        cold, warm = ask_together(server, PROMPTS, 24), ask_together(server, PROMPTS, 24)
        info = server.get("/server_info")
        assert server.metric("resume_refusals_total") == 0
        assert (server.metric("flip_bytes_total", kind="gdn") > 0) == (len(info["ranks"]) > 1)
    check_answers(hybrid_oracle, cold + warm)
    assert warm[-1].cached_tokens == 144
    assert info["kernel_backend"] == "triton"
    assert all(rank["device"].startswith("cuda") for rank in info["ranks"])


def test_bfloat16_errs_no_more_than_transformers_does(hybrid, hybrid_oracle):
    with Server(hybrid, *f"{FLAGS} --dtype bfloat16 --pp 2".split()) as server:
        answers = ask_together(server, PROMPTS, 48)
    ours, theirs = mean_errors(answers, hybrid_oracle, Oracle(hybrid, torch.bfloat16))
    print(f"mean logprob error {ours:.4f}, transformers {theirs:.4f}")
    assert 0 < ours <= theirs


def test_experts_are_right_across_flips():
    model = cached_model("tiny-hybrid-moe")
    with Server(model, *f"{FLAGS} --dtype float32 --pp 2".split()) as server:
        check_answers(Oracle(model), ask_together(server, PROMPTS, 24))
        assert server.metric("flip_bytes_total", kind="gdn") > 0
