"""Ranks whose routers differ in the last bit still give every token its number of experts."""

import pytest

from devtools.model_maker import cached_model
from devtools.models.draft_head import make_drafting_model
from devtools.models.oracle import Oracle
from devtools.rigs.load import ask_together, check_answers, random_prompts
from devtools.rigs.server import Server
from devtools.rigs.unlike_ranks import MODULE, make_tied_model

FLAGS = "--flip-policy strict --dtype float32 --max-total-tokens 1024"


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("tiny-qwen3-moe", "--pp 3"),  # in each layer one rank has no router
        pytest.param(
            "tiny-hybrid-moe",
            "--pp 2 --tp 2 --flip-weights swap --speculative-algorithm NEXTN",
            marks=pytest.mark.soak,
        ),
    ],
)
def test_a_tie_gives_a_token_neither_more_experts_nor_fewer(name, flags, tmp_path):
    model = make_tied_model(cached_model(name), tmp_path / "tied")
    if "NEXTN" in flags:
        model = make_drafting_model(model, tmp_path / "drafting")
    with Server(model, *f"{FLAGS} {flags}".split(), module=MODULE) as server:
        check_answers(Oracle(model), ask_together(server, random_prompts("tied", [1, 40]), 12))
        assert server.metric("flips_total") > 0
        assert "share router logits" in server.log
