"""What the routes make of sparse prefill, and of samples that bring several tokens."""

import json
import re

import pytest
from msgspec import structs

from runtime.protocol.messages import RequestOutput
from runtime.protocol.plan import Sample

pytestmark = pytest.mark.anyio

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
TEXT = "A long story. " * 4
USER = {"role": "user", "content": TEXT}
FUNCTION = {"name": "weather", "parameters": {"type": "object"}}
BODIES = {
    "/generate": {"text": TEXT},
    COMPLETE: {"prompt": TEXT},
    CHAT: {"messages": [USER]},
    RESPONSES: {"input": TEXT},
    MESSAGES: {"messages": [USER]},
}
SKIPPED = {
    "/generate": ("meta_info", "skipped_tokens"),
    COMPLETE: ("usage", "prompt_tokens_details", "skipped_tokens"),
    CHAT: ("usage", "prompt_tokens_details", "skipped_tokens"),
    RESPONSES: ("usage", "input_tokens_details", "skipped_tokens"),
    MESSAGES: ("usage", "skipped_input_tokens"),
}


async def test_every_route_can_opt_out_and_says_what_was_skipped(puppet):
    rig = (await puppet("hermes", sparse_threshold=50)).rig
    for route, body in BODIES.items():
        assert (await rig.submitted(route, **body, sparse_prefill=False)).sparse_after is None
        reply = rig.post(route, **body)
        submit = await rig.hear()
        assert submit.sparse_after is not None
        rig.tell([RequestOutput(submit.key, Sample([5], [-1.0]), 0, "length", skipped_tokens=32)])
        value = (await reply).json()
        for key in SKIPPED[route]:
            value = value[key]
        assert value == 32
        assert (await rig.post(route, **body, sparse_prefill="no")).status_code == 400


async def test_short_scored_and_opted_out_prompts_stay_dense(puppet):
    rig = (await puppet("hermes", sparse_threshold=len(TEXT))).rig
    assert (await rig.submitted("/generate", text=TEXT)).sparse_after == 0
    for body in (
        {"text": TEXT[1:]},
        {"text": TEXT, "return_logprob": True, "logprob_start_len": 0},
        {"text": TEXT, "sampling_params": {"sparse_prefill": False}},
    ):
        assert (await rig.submitted("/generate", **body)).sparse_after is None
    reply = rig.post("/generate", text=[TEXT, TEXT], sparse_prefill=[False, True])
    submits = [await rig.hear(), await rig.hear()]
    assert [submit.sparse_after for submit in submits] == [None, 0]
    for submit in submits:
        rig.emit(submit, [5], "length")
    await reply


async def test_several_choices_share_one_dense_prefill(puppet):
    rig = (await puppet("hermes", sparse_threshold=50)).rig
    reply = rig.post(COMPLETE, prompt=TEXT, n=2)
    for _ in range(2):
        submit = await rig.hear()
        assert submit.sparse_after is None
        rig.emit(submit, [5], "length")
    await reply


async def test_a_chat_that_does_not_begin_like_the_templates_preamble_is_dense(puppet):
    rig = (await puppet("hermes", sparse_threshold=50)).rig
    messages = [{"role": "assistant", "content": "Hello"}, USER]
    assert (await rig.submitted(CHAT, messages=messages)).sparse_after is None


async def test_a_server_without_a_draft_model_takes_the_field_and_stays_dense(rig):
    assert (await rig.submitted(COMPLETE, prompt=TEXT, sparse_prefill=True)).sparse_after is None


@pytest.mark.parametrize("systems", [[], ["Be brief."], ["Be brief.", "Be kind."]])
async def test_all_before_the_users_first_words_is_kept(puppet, systems):
    puppet = await puppet("hermes", sparse_threshold=50)
    messages = [*({"role": "system", "content": each} for each in systems), USER]
    messages += [{"role": "assistant", "content": "Yes"}]
    for tools in [], [{"type": "function", "function": FUNCTION}]:
        submit = await puppet.rig.submitted(
            CHAT, messages=messages, tools=tools, continue_final_message=bool(tools)
        )
        rest = puppet.model.tokenizer.decode(submit.prompt[submit.sparse_after :], False)
        assert rest.startswith(TEXT)


async def test_a_replay_is_dense_and_usage_is_that_of_the_first_token(puppet):
    rig = (await puppet("hermes", sparse_threshold=50)).rig
    begun, unbegun = rig.post("/generate", text=TEXT), rig.post("/generate", text=TEXT)
    first, second = await rig.hear(), await rig.hear()
    rig.tell(
        [RequestOutput(first.key, Sample([5], [-1.0]), 0, skipped_tokens=32)], skipped_tokens=32
    )
    await rig.crash()
    await rig.announce()
    assert await rig.hear() == structs.replace(first, reply=(5,), sparse_after=None)
    assert await rig.hear() == structs.replace(second, sparse_after=None) != second
    for submit in first, second:
        rig.emit(submit, [6], "length", draft_tokens=7, accepted_tokens=3)
    metas = [(await reply).json()["meta_info"] for reply in (begun, unbegun)]
    assert [meta["skipped_tokens"] for meta in metas] == [32, 0]
    names = "skipped_tokens", "spec_draft_tokens", "spec_accepted_tokens"
    assert [await rig.metric(f"{name}_total") for name in names] == [32, 7, 3]


async def test_the_watchdog_takes_token_scoring_for_progress(rig):
    for scored, steps in (512, 1), (512, 1), (1024, 2):
        rig.tell(scored_tokens=scored)
        await rig.settle()
        assert (rig.scheduler.steps_seen, await rig.metric("skimmed_tokens_total")) == (
            steps,
            scored,
        )


CALL = '<tool_call>\n{"name": "weather", "arguments": {}}\n</tool_call>'
SAID = f"<think>\nHm\n</think>\n\nIt is né. {CALL}\n{CALL} More"
STOP = {"stop": "é. "}
TOOLS = {"tools": [{"type": "function", "function": FUNCTION}], "parallel_tool_calls": False}
CUTS = [
    ("/generate", {"sampling_params": STOP, "return_logprob": True, "top_logprobs_num": 1}),
    (COMPLETE, STOP | {"logprobs": 1, "max_tokens": 200}),
    (CHAT, STOP | {"logprobs": True}),
    (CHAT, TOOLS | {"logprobs": True}),
    (RESPONSES, STOP),
    (RESPONSES, TOOLS | {"tools": [{"type": "function", **FUNCTION}]}),
    (MESSAGES, {"stop_sequences": ["é. "]}),
    (
        MESSAGES,
        {"tools": [{"name": "weather"}], "tool_choice": {"disable_parallel_tool_use": True}},
    ),
]


async def answered(puppet, route, fields, run):
    """The body, without ids and times, when the tokens come `run` at a time."""
    rig, tokens = puppet.rig, puppet.model.encode(SAID)
    reply = rig.post(route, **BODIES[route], **fields)
    submit = await puppet._submit()
    outputs = []
    for start in range(0, len(tokens), run):
        places = range(len(tokens))[start : start + run]
        tops = [[(tokens[at], -at / 8)][: submit.sampling.top_logprobs] for at in places]
        sample = Sample([tokens[at] for at in places], [-at / 8 for at in places], tops)
        outputs.append(
            RequestOutput(submit.key, sample, 0, None if places.stop < len(tokens) else "length")
        )
    rig.tell(outputs)
    return re.sub(r'"(id|call_id|created|created_at)":[^,]*', "", (await reply).text)


async def test_an_end_inside_a_run_of_tokens_gives_what_single_tokens_do(puppet):
    puppet = await puppet("hermes")
    for route, fields in CUTS:
        single = await answered(puppet, route, fields, 1)
        assert "It is n" in single
        assert "More" not in single
        assert not re.search('"length"|"max_tokens"|"incomplete"', single)
        for run in 7, 999:
            assert await answered(puppet, route, fields, run) == single


async def test_a_streamed_run_ends_at_its_stop_and_each_token_has_a_latency(puppet):
    puppet = await puppet("hermes")
    fields = STOP | {"stream": True, "stream_options": {"include_usage": True}, "max_tokens": 200}
    reply = puppet.rig.post(COMPLETE, prompt=TEXT, **fields)
    text = (await puppet.answer(reply, SAID, step=7)).text
    *chunks, last = [json.loads(each) for each in re.findall(r"data: (\{.*)", text)]
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == SAID.partition("é. ")[0]
    assert last["usage"]["completion_tokens"] == len(puppet.model.encode(SAID.partition(CALL)[0]))
    gaps = await puppet.rig.metric("inter_token_latency_seconds_count")
    assert gaps == len(puppet.model.encode(SAID))  # the end token makes up for the first
