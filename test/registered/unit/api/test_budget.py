"""No call takes the memory, the threads or the bandwidth that the others need."""

import asyncio
import json
import threading

import pytest

from runtime.protocol.messages import AbortRequest

pytestmark = pytest.mark.anyio


def events_of(response):
    return [json.loads(line[6:]) for line in response.text.splitlines() if line[:7] == "data: {"]


async def test_unfinished_bodies_share_one_budget_and_give_way_to_smaller_calls(rig):
    most, begun, go_on = b" " * (7 << 20), [], asyncio.Event()

    async def unfinished():
        begun.append(True)
        yield most
        await go_on.wait()
        raise asyncio.CancelledError

    hogs = [
        asyncio.create_task(rig.http.post("/tokenize", content=unfinished())) for _ in range(60)
    ]
    await rig.until(lambda: len(begun) == len(hogs))
    await asyncio.sleep(0.05)
    refused = [hog.result() for hog in hogs if hog.done()]
    assert (len(hogs) - len(refused)) * len(most) <= 320 << 20
    assert {(each.status_code, each.headers["retry-after"]) for each in refused} == {(429, "1")}
    padded = b'{"prompt": "a"}' + b" " * (6 << 20)
    assert (await rig.http.post("/tokenize", content=padded)).status_code == 200
    assert sum(hog.done() for hog in hogs) == len(refused) + 1
    go_on.set()
    await asyncio.gather(*hogs, return_exceptions=True)
    assert (await rig.http.post("/tokenize", content=padded + b" " * (1 << 20))).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
async def test_when_replies_outgrow_the_budget_only_the_largest_ends(rig, monkeypatch, stream):
    monkeypatch.setattr("runtime.api.budget.MAX_BYTES", 200_000)
    large = rig.post("/v1/completions", prompt="a", stream=stream)
    large_submit = await rig.hear()
    small = rig.post("/generate", text="b")
    small_submit = await rig.hear()
    rig.emit(large_submit, [100] * 5000)
    await rig.settle()
    rig.emit(small_submit, [100] * 2500, "length")
    assert (await small).json()["output_ids"] == [100] * 2500
    assert await rig.hear() == AbortRequest(large_submit.key)
    error = (events_of(await large)[-1] if stream else (await large).json())["error"]
    assert (error["code"], "the largest" in error["message"]) == ("queue_full", True)


async def test_what_a_waiting_call_keeps_of_its_body_is_charged(rig, monkeypatch):
    monkeypatch.setattr("runtime.api.budget.MAX_BYTES", 1 << 20)
    body = {"messages": [{"role": "user", "content": "a"}]}
    # 50 kB of JSON, and twenty times that as objects.
    swollen = rig.post("/v1/chat/completions", **body, chat_template_kwargs={"x": [[]] * 12_000})
    assert (await asyncio.wait_for(swollen, 20)).status_code == 429
    await rig.submitted("/v1/chat/completions", **body, chat_template_kwargs={"x": "a" * 50_000})


async def test_calls_leave_connections_for_operators(unbooted, tokenizer):
    await unbooted.boot(tokenizer, max_calls=1)
    first = unbooted.post("/generate", text="a", rid="first")
    submit = await unbooted.hear()
    refused = await unbooted.post("/generate", text="b")
    assert (refused.status_code, "open files" in refused.text) == (429, True)
    assert (await unbooted.post("/abort_request", rid="first")).json()["aborted"] == 1
    unbooted.emit(submit, [], "abort")
    await first
    assert (await unbooted.post("/tokenize", prompt="b")).status_code == 200


async def test_small_prompts_do_not_queue_behind_large_ones(rig, tokenizer, monkeypatch):
    sizes, go_on = [], threading.Event()

    def encode(text, *_):
        sizes.append(len(text))
        assert len(text) < 300_000 or go_on.wait(20)
        return [1]

    monkeypatch.setattr(tokenizer, "encode", encode)
    large = [rig.post("/tokenize", prompt="a" * size) for size in (900_000, 800_000, 300_000)]
    await rig.until(lambda: sizes)
    try:
        await asyncio.wait_for(rig.post("/tokenize", prompt="a" * 5000), 5)
    finally:
        go_on.set()
    await asyncio.gather(*large)
    assert sizes == [900_000, 5000, 300_000, 800_000]


@pytest.mark.parametrize("unit", ["word ", " "], ids=["words", "long tokens"])
async def test_a_text_that_cannot_fit_is_not_tokenized_whole(rig, tokenizer, monkeypatch, unit):
    sizes, encode = [], tokenizer._encode
    counted = lambda text, special: sizes.append(len(text)) or encode(text, special)  # noqa: E731
    monkeypatch.setattr(tokenizer, "_encode", counted)
    data = b'{"text": "%b"}' % (unit * (8_000_000 // len(unit))).encode()
    error = (await rig.http.post("/generate", content=data)).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", "text")
    refused = await rig.post("/tokenize", prompt=" " * 8_000_000)
    assert (refused.status_code, "characters" in refused.text) == (400, True)
    assert sum(sizes) < 100_000


@pytest.mark.parametrize("fields", [{}, {"return_logprob": True, "top_logprobs_num": 2}])
async def test_the_bytes_of_a_cumulative_stream_grow_linearly(rig, monkeypatch, fields):
    # Or the machine's speed would count.
    monkeypatch.setattr("runtime.api.protocols.admission._BYTES_PER_SECOND", 0)

    async def streamed(steps):
        reply = rig.post("/generate", text="a", stream=True, **fields)
        submit = await rig.hear()
        for _ in range(steps):
            rig.emit(submit, [100] * 4)
            await asyncio.sleep(0.001)
        rig.emit(submit, [], "length")
        lengths = [len(event["output_ids"]) for event in events_of(await reply)]
        assert lengths == sorted(lengths) and lengths[-1] == 4 * steps
        return len((await reply).content)

    assert await streamed(600) < 8 * await streamed(150)  # 16 if it were quadratic


async def test_a_request_is_counted_by_the_reason_that_its_client_sees(rig, tokenizer):
    stopped = rig.post("/v1/completions", prompt="a", stop="Paris")
    rig.emit(submit := await rig.hear(), tokenizer.encode(" Paris", 9))
    assert await rig.hear() == AbortRequest(submit.key)
    rig.emit(submit, [], "abort")
    assert (await stopped).json()["choices"][0]["finish_reason"] == "stop"
    failed = rig.post("/generate", text="a")
    rig.emit(await rig.hear(), [], "error", "no")
    assert (await failed).status_code == 500
    await rig.submitted("/generate", text="a")
    counts = {
        reason: await rig.metric(f'requests_finished_total{{reason="{reason}"}}')
        for reason in ("stop", "length", "abort", "error")
    }
    assert counts == {"stop": 1, "length": 1, "abort": 0, "error": 1}
