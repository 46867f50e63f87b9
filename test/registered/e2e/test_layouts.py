"""Every layout and model family gives the answer that transformers gives in one process."""

from pathlib import Path

import pytest
import torch
from transformers import PreTrainedTokenizerFast

from devtools.model_maker import cached_model
from devtools.models.oracle import Oracle
from devtools.rigs.load import ask_together, check_answers, mean_errors, random_prompts
from devtools.rigs.server import SMOLLM, Server
from launcher.cli import main

EXACT = ("--dtype", "float32", "--flip-policy", "strict")

TEXTS = [
    "The three primary colours are",
    "def fibonacci(n):\n    # Return the n-th Fibonacci number.\n",
    "A harbour town wakes early. The boats go out before dawn, the bakery opens at five, and by "
    "the time the first bus climbs the hill the gulls have already settled on the roof of the "
    "fish market. Visitors who arrive at noon therefore",
]


def in_soak(*values):
    return [pytest.param(value, marks=pytest.mark.soak) for value in values]


@pytest.fixture(scope="module")
def text_prompts():
    return PreTrainedTokenizerFast.from_pretrained(SMOLLM)(TEXTS).input_ids


def assert_right_and_flipped(server, oracle, prompts, count):
    check_answers(oracle, ask_together(server, prompts, count))
    phase = server.get("/phase")
    if len(phase["layouts"]) == 2:
        assert server.metric("flip_bytes_total", kind="kv") > 0
        assert server.metric("computed_tokens_total", phase="tp", kind="prefill") == 0
        assert server.metric("computed_tokens_total", phase="pp", kind="decode") == 0
    else:
        assert phase["epoch"] == 0
    assert server.metric("resume_refusals_total") == 0
    assert server.get("/server_info")["kernel_backend"] == "cpu"


@pytest.mark.parametrize("layout", in_soak("--pp 2 --tp 2", "--pp 1", "--pp 3", "--tp 3"))
def test_smollm_is_right_in_any_layout(layout, smollm_oracle, text_prompts):
    """Its embedding is tied, so the last stage has no tensor of its own for the head."""
    with Server(SMOLLM, *EXACT, *layout.split()) as server:
        assert_right_and_flipped(server, smollm_oracle, text_prompts, 12)


def test_smollm_is_right_on_two_stages(smollm, smollm_oracle, text_prompts):
    assert_right_and_flipped(smollm, smollm_oracle, text_prompts, 12)


@pytest.mark.parametrize(
    "layout",
    [
        "--pp 1",
        *in_soak("--pp 2", "--pp 3", "--pp 2 --tp 2", "--tp 3"),
        "--pp 3 --tp 4",
        "--pp 3 --tp 2 --decode-pp 2",
        *in_soak("--pp 2 --pp-layer-partition 1,7"),  # the first stage has no attention layer
    ],
)
def test_a_hybrid_whose_heads_divide_nothing_is_right_in_any_layout(layout, hybrid, hybrid_oracle):
    with Server(hybrid, *EXACT, *layout.split()) as server:
        prompts = random_prompts("layouts", [1, 7, 16, 33, 150])
        assert_right_and_flipped(server, hybrid_oracle, prompts, 24)
        if server.metric("flips_total"):
            assert server.metric("flip_bytes_total", kind="gdn") > 0


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        # The attention layers are 3 and 7, so each of these has a stage that lacks one kind.
        ("tiny-hybrid-tied", "--pp 3 --pp-layer-partition 3,1,4"),
        ("tiny-hybrid-published", "--pp 2 --pp-layer-partition 3,5"),
        ("tiny-llama", "--pp 2 --tp 3"),
        ("tiny-mistral", "--pp 2"),
        ("tiny-qwen2", "--pp 2 --page-size 1"),
        ("tiny-qwen3", "--pp 2 --page-size 5"),
    ],
)
def test_every_family_is_right_across_a_flip(name, layout):
    model = cached_model(name)
    with Server(model, *EXACT, *layout.split()) as server:
        prompts = random_prompts(name, [1, 3, 16, 40, 130])
        assert_right_and_flipped(server, Oracle(model), prompts, 20)
        assert server.metric("flips_total") >= 1


def test_flips_in_which_no_cell_changes_rank_are_right_and_pass_verify():
    model = Path(__file__).parent / "store_v1" / "model"  # two heads of each kind
    with Server(model, *EXACT, "--pp", "2", "--tp", "2") as server:
        check_answers(Oracle(model), ask_together(server, random_prompts("nest", [3, 40]), 12))
        assert main(["verify", server.url, "--input-tokens", "48", "--output-tokens", "4"]) == 0
        assert server.metric("flips_total") > 1
        assert server.metric("move_bytes_total") == 0


def test_the_reference_kernels_serve_a_pipeline_that_never_flips(hybrid, hybrid_oracle):
    flags = "--pp 2 --dtype float32 --kernel-backend reference --flip-policy off"
    with Server(hybrid, *flags.split()) as server:
        check_answers(hybrid_oracle, ask_together(server, random_prompts("off", [2, 20, 50]), 10))
        assert server.get("/server_info")["kernel_backend"] == "reference"
        assert server.metric("computed_tokens_total", phase="tp") == 0
        refused = server.http.post("/phase_flip", json={"direction": "pp_to_tp"})
        assert refused.status_code == 400
        assert "--flip-policy" in refused.text


@pytest.mark.parametrize("name", ["hybrid", *in_soak("smollm")])
def test_bfloat16_errs_no_more_than_transformers_does(name, request, text_prompts):
    exact = request.getfixturevalue(f"{name}_oracle")
    model = SMOLLM if name == "smollm" else request.getfixturevalue("hybrid")
    prompts = text_prompts if name == "smollm" else random_prompts("bf16", [5, 40, 130])
    with Server(model, "--pp", "2", "--flip-policy", "strict", "--dtype", "bfloat16") as server:
        answers = ask_together(server, prompts, 24)
    our_error, their_error = mean_errors(answers, exact, Oracle(model, torch.bfloat16))
    print(f"{name}: mean logprob error {our_error:.4f}, transformers {their_error:.4f}")
    assert 0 < our_error <= their_error
