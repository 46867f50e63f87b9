"""A sliding window is served exactly when no request can be longer than it."""

import json

import pytest

from devtools.model_maker import cached_model
from devtools.models.oracle import Oracle
from devtools.rigs.load import ask_together, check_answers, random_prompts
from devtools.rigs.server import Server
from launcher.config.parser import parse_config
from launcher.job.planner.model import planned_job
from launcher.job.resolve import find_job
from launcher.tools.plan.command import main
from runtime.errors import BootError

ON = {"use_sliding_window": True, "sliding_window": 64}
WINDOWS = [
    ("tiny-llama", {"sliding_window": 64}),
    ("tiny-llama", {"attention_chunk_size": 64}),
    ("tiny-qwen2", ON | {"layer_types": None, "max_window_layers": 1}),
    ("tiny-qwen3", ON | {"layer_types": ["full_attention", "sliding_attention"] * 2}),
    ("tiny-qwen3-moe", ON),
    ("tiny-mistral", {"sliding_window": 64}),
    ("tiny-mistral", {"sliding_window": 64, "use_sliding_window": False}),
]


def config_of(folder, flags):
    return parse_config(["--model", str(folder), *flags.split()])


@pytest.mark.parametrize("find", [find_job, planned_job])
@pytest.mark.parametrize(("name", "fields"), WINDOWS)
def test_a_window_is_served_up_to_its_width(model_with, name, fields, find):
    folder = model_with(name, **fields)
    for flags in "--context-length 64", "--context-length 9", "--max-total-tokens 64":
        assert find(config_of(folder, flags)).checkpoint.spec.window == 64
    for flags in "", "--context-length 65", "--max-total-tokens 64 --page-size 48":
        with pytest.raises(BootError, match=r"sliding window.*; give --context-length 64$"):
            find(config_of(folder, flags))


@pytest.mark.parametrize("off", [None, 0, False])
def test_an_attention_chunk_that_is_off_is_no_window(model_with, off):
    folder = model_with("tiny-llama", attention_chunk_size=off)
    assert find_job(config_of(folder, "")).checkpoint.spec.window is None


@pytest.mark.parametrize("name", ["tiny-qwen3-moe", "tiny-mistral"])
def test_a_window_that_is_on_has_transformers_default_width(model_with, name):
    folder = model_with(name, use_sliding_window=True, max_position_embeddings=8192)
    config = json.loads((folder / "config.json").read_text())
    del config["sliding_window"]
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(BootError, match=r"--context-length 4096$"):
        find_job(config_of(folder, ""))


@pytest.mark.parametrize("find", [find_job, planned_job])
def test_a_draft_model_scores_no_prompt_beyond_its_window(model_with, find):
    draft = model_with("tiny-llama", sliding_window=64)
    job = find(config_of(cached_model("tiny-llama"), f"--sparse-prefill-draft {draft}"))
    assert job.max_scored_tokens == 64


@pytest.mark.parametrize(
    ("flags", "lengths"),
    [("", (3584, 512)), ("--prompt-tokens 4000", (4000, 96)), ("--cached-tokens 4000", (48, 48))],
)
def test_the_planner_s_default_request_fits_the_context(model_with, capsys, flags, lengths):
    folder = model_with("tiny-llama", sliding_window=4096, max_position_embeddings=32768)
    main(f"--model {folder} --card l4 --context-length 4096 --json {flags}".split())
    workload = json.loads(capsys.readouterr().out)["workload"]
    assert (workload["prompt"], workload["output"]) == lengths


@pytest.mark.soak
def test_a_request_that_fills_the_window_has_transformers_answer(model_with):
    folder = model_with(WINDOWS[3][0], **WINDOWS[3][1])
    with Server(folder, "--context-length", "64", "--dtype", "float32") as server:
        check_answers(Oracle(folder), ask_together(server, random_prompts("window", [48]), 16))
