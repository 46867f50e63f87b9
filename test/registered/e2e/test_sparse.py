"""Sparse prefill in a real server, with a draft of another family."""

import pytest

from devtools.emulator.collectives import await_no_deadlock
from devtools.model_maker import cached_model
from devtools.models.sparse_oracle import DraftOracle, check_sparse
from devtools.rigs.load import ask_together, random_prompts
from devtools.rigs.server import Server
from launcher import Engine
from runtime.scheduler.sparse.selection import choose

FLAGS = "--dtype float32 --flip-policy strict --context-length 512 --sparse-prefill-threshold 200"


def serving(model, *flags, **options):
    draft = "--sparse-prefill-draft", str(cached_model("tiny-llama"))
    return Server(model, *FLAGS.split(), *draft, *flags, **options)


def check_sparse_answers(oracle, answers):
    """Returns the tokens skipped."""
    draft, skipped = DraftOracle(cached_model("tiny-llama")), 0
    for answer in answers:
        kept = list(range(len(answer.prompt)))
        if len(kept) >= 200:
            runs = choose(draft.relevance(answer.prompt).tolist(), 0.3, 0)
            kept = [at for run in runs for at in run]
        check_sparse(oracle, answer.prompt, kept, answer.tokens, answer.logprobs)
        skipped += len(answer.prompt) - len(kept)
    return skipped


def test_a_server_skips_what_it_says_unless_the_request_opts_out(hybrid, hybrid_oracle):
    prompts = random_prompts("sparse", [400, 199, 301])
    with serving(hybrid, "--pp", "2") as server:
        skipped = check_sparse_answers(hybrid_oracle, ask_together(server, prompts, 8))
        dense = server.generate(prompts[0], 8, sparse_prefill=False)
        hybrid_oracle.check(dense.prompt, dense.tokens, dense.logprobs)
        assert server.metric("skipped_tokens_total") == skipped > 0
        assert server.metric("skimmed_tokens_total") == 400 + 301

        system = {"role": "system", "content": "Be brief. " * 10}
        messages = [system, {"role": "user", "content": "Sum this up. " * 26}]
        usage = server.post("/v1/chat/completions", messages=messages, max_tokens=2)["usage"]
        said = usage["prompt_tokens_details"]["skipped_tokens"]
        assert server.metric("skipped_tokens_total") - skipped == said
        assert 0 < said < 0.7 * (usage["prompt_tokens"] - 100 - 64)


@pytest.mark.soak
@pytest.mark.parametrize(("cards", "pp", "tp"), [(3, 3, 1), (4, 2, 2), (1, 2, 1)])
def test_on_the_gpu_path_token_scoring_changes_no_answer_and_cannot_deadlock(
    cards, pp, tp, hybrid, hybrid_oracle, tmp_path
):
    env = {"EMULATOR_CARDS": str(cards), "EMULATOR_RECORDS": str(tmp_path)}
    flags = f"--pp {pp} --tp {tp} --chunked-prefill-size 72 --max-running-requests 4".split()
    with serving(hybrid, *flags, env=env, module="devtools.emulator") as server:
        answers = ask_together(server, random_prompts("emulated", [400, 30, 301, 150, 350]), 12)
        assert (
            server.metric("skipped_tokens_total")
            == check_sparse_answers(hybrid_oracle, answers)
            > 0
        )
        if cards > 1:
            await_no_deadlock(tmp_path, cards)


@pytest.mark.soak
def test_an_engine_takes_the_flags_and_the_field(hybrid):
    (prompt,), draft = random_prompts("engine", [300]), cached_model("tiny-llama")
    with Engine(hybrid, sparse_prefill_draft=draft, sparse_prefill_threshold=200) as engine:
        answers = engine.generate(
            input_ids=[prompt, prompt[::-1]],
            sampling_params={"max_new_tokens": 1},
            sparse_prefill=[True, False],
        )
    assert [bool(each["meta_info"]["skipped_tokens"]) for each in answers] == [True, False]
