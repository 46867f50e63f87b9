"""A published form of expert model behind a real server, on unequal ranks that swap weights."""

import pytest

from devtools.model_maker import cached_model
from devtools.models.oracle import Oracle
from devtools.rigs.load import ask_together, check_answers, random_prompts
from devtools.rigs.server import Server

FLAGS = "--pp 3 --rank-weights 3,2,1 --flip-weights swap --flip-policy strict --dtype float32"


@pytest.mark.soak
def test_experts_answer_alike_across_flips_and_hits():
    model, prompts = cached_model("tiny-hybrid-moe-published"), random_prompts(0, [1, 20, 150])
    oracle = Oracle(model)
    with Server(model, *FLAGS.split()) as server:
        cold, warm = (ask_together(server, prompts, 24) for _ in range(2))
        check_answers(oracle, cold + warm)
        assert [answer.cached_tokens for answer in warm] == [0, 16, 144]
        assert server.metric("flips_total") >= 3
        assert server.metric("flip_bytes_total", kind="weights") > 0
        assert server.metric("resume_refusals_total") == 0
