import math

import pytest
import torch

from devtools.model_maker import cached_model
from devtools.models.oracle import Oracle

PROMPT = [5, 80, 13, 200]


@pytest.fixture(scope="module")
def oracle():
    return Oracle(cached_model("tiny-qwen3"))


@pytest.fixture(scope="module")
def answer(oracle):
    """Greedy tokens and their logprobs, from transformers' own generation loop."""
    result = oracle.model.generate(
        torch.tensor([PROMPT]), max_new_tokens=6, output_logits=True, return_dict_in_generate=True
    )
    logprobs = [float(logits.log_softmax(-1).max()) for logits in result.logits]
    return result.sequences[0, len(PROMPT) :].tolist(), logprobs


def test_a_greedy_answer_passes_with_logprobs_inside_the_tolerance_or_none(oracle, answer):
    output, logprobs = answer
    oracle.check(PROMPT, output, [logprob + 1.5e-3 for logprob in logprobs])
    oracle.check(PROMPT, output, None)


@pytest.mark.parametrize("error", [2.5e-3, -2.5e-3, math.nan])
def test_the_first_wrong_logprob_is_named(oracle, answer, error):
    output, logprobs = answer
    wrong = logprobs[:3] + [logprob + error for logprob in logprobs[3:]]
    with pytest.raises(AssertionError, match=r"output token 3 .* came with logprob"):
        oracle.check(PROMPT, output, wrong)


def test_a_runner_up_fails_even_with_its_true_logprob(oracle, answer):
    output, logprobs = answer
    top = oracle.logprobs(PROMPT, output)[2].topk(2)
    output, logprobs = [*output[:2], int(top.indices[1])], [*logprobs[:2], float(top.values[1])]
    for given in (logprobs, None):
        with pytest.raises(AssertionError, match=r"output token 2 .* is not the best"):
            oracle.check(PROMPT, output, given)


def test_an_empty_answer_or_a_short_list_of_logprobs_fails(oracle, answer):
    output, logprobs = answer
    with pytest.raises(AssertionError, match="empty"):
        oracle.check(PROMPT, [], None)
    with pytest.raises(AssertionError, match="came with 5 logprobs"):
        oracle.check(PROMPT, output, logprobs[:-1])
