"""Calls of several prompts and choices, with the test as the leader."""

import asyncio
import json

import pytest

from runtime.protocol.messages import AbortRequest, RequestOutput
from runtime.protocol.plan import Sample
from runtime.protocol.token_table import TokenTable

pytestmark = pytest.mark.anyio

COMPLETE, NATIVE = "/v1/completions", "/generate"


async def hear(rig, count):
    return [await rig.hear() for _ in range(count)]


def first_token(submit, token=100, finish="length"):
    """With the prompt's logprobs if they were asked for: token `t` has the logprob `-t`."""
    rest, top = submit.prompt[1:], submit.sampling.top_logprobs
    tops = [[(9, -0.25)] for _ in rest] if top else None
    scores = TokenTable() if submit.wants_prompt_logprobs else None
    if submit.wants_prompt_logprobs:
        scores.extend(Sample(rest, [-float(each) for each in rest], tops))
    sample = Sample([token], [-0.5], [[(token, -0.5)]] if top else None)
    return RequestOutput(submit.key, sample, 1, finish, prompt_logprobs=scores)


async def test_choices_keep_their_order_and_each_prompt_counts_once(rig, tokenizer):
    reply = rig.post(COMPLETE, prompt=[[5, 6, 7], [8]], n=2, seed=7)
    submits = await hear(rig, 4)
    assert [submit.prompt for submit in submits] == [[5, 6, 7], [5, 6, 7], [8], [8]]
    seeds = [submit.sampling.seed for submit in submits]
    assert seeds[:2] == seeds[2:]
    assert seeds[0] == 7
    assert seeds[1] not in (7, 8)
    for index in (2, 0, 3, 1):
        rig.emit(submits[index], [100 + index] * (1 + index), "length")
    body = (await reply).json()
    assert [(choice["index"], choice["text"]) for choice in body["choices"]] == [
        (index, tokenizer.decode([100 + index] * (1 + index))) for index in range(4)
    ]
    assert body["usage"] == {
        "prompt_tokens": 4,
        "completion_tokens": 10,
        "total_tokens": 14,
        "prompt_tokens_details": {"cached_tokens": 2, "skipped_tokens": 0},
    }


async def test_all_choices_are_admitted_or_none(rig):
    reply = rig.post(COMPLETE, prompt="Hi", n=3)
    submits = await hear(rig, 3)
    refused = await asyncio.wait_for(rig.post(COMPLETE, prompt="Hi", n=3), 10)
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert rig.scheduler.open_requests == 3
    fitting = rig.post(COMPLETE, prompt="Hi", n=2)
    for submit in submits + await hear(rig, 2):
        rig.emit(submit, [100], "length")
    assert [each.status_code for each in await asyncio.gather(reply, fitting)] == [200, 200]


async def test_a_call_that_no_retry_could_admit_is_a_400(rig, monkeypatch):
    monkeypatch.setattr("runtime.api.frontend.MAX_CALL_SIZE", 100)
    for fields, param in [
        ({"prompt": "Hi", "n": 6}, "n"),
        ({"prompt": ["Hi"] * 6}, "prompt"),
        ({"prompt": [5] * 51, "n": 2}, "n"),
        ({"prompt": [[5] * 5] * 2, "echo": True, "logprobs": 20}, "prompt"),
    ]:
        reply = await asyncio.wait_for(rig.post(COMPLETE, **fields), 10)
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    await rig.submitted(COMPLETE, prompt=[5] * 101)


async def test_one_failed_choice_fails_the_call_and_frees_the_others(rig):
    reply = rig.post(COMPLETE, prompt="Hi", n=2)
    first, second = await hear(rig, 2)
    rig.emit(second, [], "error", "the grammar gave up")
    assert (await reply).status_code == 500
    assert await rig.hear() == AbortRequest(first.key)


@pytest.mark.parametrize("retryable", [False, True])
@pytest.mark.parametrize("route", ["/v1/chat/completions", "/v1/messages"])
async def test_the_sdks_are_told_not_to_repeat_a_request_that_caused_its_failure(
    rig, route, retryable
):
    reply = rig.post(route, model="any", messages=[{"role": "user", "content": "Hi"}], max_tokens=5)
    rig.tell([RequestOutput((await rig.hear()).key, None, 0, "error", "why", retryable=retryable)])
    assert (await reply).status_code == 500
    assert (await reply).headers.get("x-should-retry") == (None if retryable else "false")


async def test_one_choice_scores_the_prompt_for_all_even_if_it_is_the_last(rig):
    reply = rig.post(COMPLETE, prompt=[50, 60, 70], n=2, echo=True, logprobs=1, stream=True)
    first, second = await hear(rig, 2)
    assert (first.wants_prompt_logprobs, second.wants_prompt_logprobs) == (True, False)
    rig.tell([first_token(second)])
    await rig.settle()
    rig.tell([first_token(first)])
    *events, _ = (await reply).text.strip().split("\n\n")
    choices = [json.loads(event.removeprefix("data: "))["choices"][0] for event in events]
    assert sorted(choice["index"] for choice in choices) == [0, 1]
    for choice in choices:
        logprobs = choice["logprobs"]
        assert logprobs["token_logprobs"] == [None, -60, -70, -0.5]
        assert [top and len(top) for top in logprobs["top_logprobs"]] == [None, 2, 2, 1]
        assert "".join(logprobs["tokens"]) == choice["text"]


async def test_the_prompts_scores_outlive_a_crash(rig):
    reply = rig.post(COMPLETE, prompt=[50, 60], echo=True, logprobs=0, max_tokens=2)
    rig.tell([first_token(await rig.hear(), finish=None)])
    await rig.crash()
    await rig.announce()
    rig.emit(await rig.hear(), [101], "length")
    logprobs = (await reply).json()["choices"][0]["logprobs"]
    assert logprobs["token_logprobs"] == [None, -60, -0.5, -0.5]


async def test_a_prompt_that_was_never_scored_has_nulls(rig):
    reply = rig.post(COMPLETE, prompt=[50, 60], n=2, echo=True, logprobs=0)
    for submit in await hear(rig, 2):
        rig.emit(submit, [], "abort")
    choices = (await reply).json()["choices"]
    assert [choice["logprobs"]["token_logprobs"] for choice in choices] == [[None, None]] * 2


async def test_no_tokens_means_none_even_if_the_one_drawn_is_a_stop(rig):
    text = "né<|im_end|>🙂 a"
    reply = rig.post(COMPLETE, prompt=text, echo=True, logprobs=0, max_tokens=0)
    submit = await rig.hear()
    assert submit.max_new_tokens == 1
    rig.tell([first_token(submit, 2, "stop")])
    body = (await reply).json()
    choice, offsets = body["choices"][0], body["choices"][0]["logprobs"]["text_offset"]
    assert (choice["text"], choice["finish_reason"]) == (text, "length")
    assert (len(offsets), text[offsets[-1] :]) == (len(submit.prompt), " a")
    assert body["usage"]["completion_tokens"] == 0


async def test_generate_takes_one_value_for_a_batch_or_one_for_each_prompt(rig):
    reply = rig.post(
        NATIVE,
        input_ids=[[50, 60, 70], [80, 90]],
        sampling_params=[{"n": 2, "min_new_tokens": 1}, {"temperature": 0}],
        return_logprob=True,
        logprob_start_len=[1, -1],
        top_logprobs_num=[1, 0],
        rid="r",
    )
    submits = await hear(rig, 3)
    assert [(each.sampling.min_tokens, each.sampling.temperature) for each in submits] == [
        (1, 1),
        (1, 1),
        (0, 0),
    ]
    rig.tell([first_token(submit, 100 + index) for index, submit in enumerate(submits)])
    answers = (await reply).json()
    metas = [answer["meta_info"] for answer in answers]
    assert [answer["output_ids"] for answer in answers] == [[100], [101], [102]]
    assert [meta["id"] for meta in metas] == ["r_0", "r_0", "r_1"]
    for meta in metas[:2]:
        assert meta["input_token_logprobs"] == [[None, 60, None], [-70, 70, None]]
        assert meta["input_top_logprobs"] == [None, [[-0.25, 9, None]]]
    assert "input_token_logprobs" not in metas[2]


async def test_generate_streams_a_batch_by_index(rig):
    reply = rig.post(NATIVE, text=["a", "b"], stream=True)
    first, second = await hear(rig, 2)
    assert first.rid != second.rid
    rig.emit(second, [101], "length")
    rig.emit(first, [100], "length")
    *lines, _ = (await reply).text.strip().split("\n\n")
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    assert {event["index"]: event["output_ids"] for event in events} == {0: [100], 1: [101]}
