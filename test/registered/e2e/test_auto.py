"""The default policy on real ranks, whatever it decides on this machine today."""

import re

from devtools.rigs.load import ask_together, check_answers, random_prompts
from devtools.rigs.server import Server


def test_the_probe_leaves_no_trace_and_decisions_come_with_numbers(hybrid, hybrid_oracle, tmp_path):
    flags = ["--pp", "2", "--dtype", "float32", "--max-mamba-cache-size", "3", "--canary"]
    env = {"XDG_CACHE_HOME": str(tmp_path)}
    with Server(hybrid, *flags, env=env) as server:
        assert server.get("/phase")["epoch"] == server.metric("computed_tokens_total") == 0
        check_answers(hybrid_oracle, ask_together(server, random_prompts("auto", [5, 90, 400]), 30))
        assert re.fullmatch(r"\w+ stay_ms=\w+ flip_ms=\w+", server.get("/phase")["reason"])
        assert server.metric("resume_refusals_total") == 0
        assert all(server.metric("step_seconds_sum", rank=rank) > 0 for rank in "01")
