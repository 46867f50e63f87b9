import asyncio
import json
import logging
import time

import pytest
from prometheus_client.parser import text_string_to_metric_families

from runtime.protocol.messages import AbortRequest, CommandResult, FlipRecord, FlipTo, FlushCache

pytestmark = pytest.mark.anyio

COMPLETE, CHAT = "/v1/completions", "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


def events(reply):
    *data, done = [event.removeprefix("data: ") for event in reply.text.split("\n\n")[:-1]]
    assert done == "[DONE]"
    return [json.loads(event) for event in data]


async def scrape(rig):
    families = text_string_to_metric_families((await rig.http.get("/metrics")).text)
    return {
        (sample.name.removeprefix("flipserve_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


async def test_split_characters_stream_whole_and_logprob_bytes_join_to_them(rig, tokenizer):
    text = "né 🙂 龘"
    tokens = [*tokenizer.encode(text, 99), 49199, 2]
    reply = rig.post(CHAT, messages=HELLO, stream=True, logprobs=True, top_logprobs=2)
    submit = await rig.hear()
    for token in tokens:
        rig.emit(submit, [token], "stop" if token == 2 else None)
        await asyncio.sleep(0.005)
    choices = [event["choices"][0] for event in events(await reply)]
    entries = [entry for choice in choices for entry in choice["logprobs"]["content"]]
    assert "".join(choice["delta"]["content"] for choice in choices) == text
    assert bytes(byte for entry in entries for byte in entry["bytes"]).decode() == text
    assert len(entries) == len(tokens)
    assert any(entry["token"].startswith("bytes:") for entry in entries)
    assert choices[0]["delta"]["role"] == "assistant"
    assert [choice["finish_reason"] for choice in choices if choice["finish_reason"]] == ["stop"]


async def test_a_stop_string_aborts_and_later_tokens_do_not_count(rig, tokenizer):
    tokens = tokenizer.encode("one two three four five", 99)
    reply = rig.post(COMPLETE, prompt="Count", stop="o th", logprobs=0)
    submit = await rig.hear()
    rig.emit(submit, tokens[:4])
    assert await rig.hear() == AbortRequest(submit.key)
    rig.emit(submit, tokens[4:], "abort")
    body = (await reply).json()
    choice = body["choices"][0]
    assert (choice["text"], choice["finish_reason"]) == ("one tw", "stop")
    assert choice["logprobs"]["text_offset"] == [0, 3, 7]
    assert body["usage"] == {
        "prompt_tokens": 1,
        "completion_tokens": 3,
        "total_tokens": 4,
        "prompt_tokens_details": {"cached_tokens": 1, "skipped_tokens": 0},
    }


@pytest.mark.parametrize(("keep", "text"), [(False, "one"), (True, "one two")])
async def test_a_stop_token_is_counted_and_its_text_is_trimmed(rig, tokenizer, keep, text):
    tokens = tokenizer.encode("one two", 99)
    params = {"stop_token_ids": tokens[1:], "no_stop_trim": keep}
    reply = rig.post("/generate", text="Count", sampling_params=params)
    rig.emit(await rig.hear(), tokens, "stop")
    body = (await reply).json()
    assert (body["text"], body["output_ids"]) == (text, tokens)
    assert body["meta_info"]["finish_reason"] == {"type": "stop", "matched": tokens[1]}


async def test_a_burst_fills_the_running_places_and_the_queue_exactly(rig):
    replies = [rig.post(COMPLETE, prompt="Hi") for _ in range(12)]
    submits = [await rig.hear() for _ in range(5)]
    for submit in submits:
        rig.emit(submit, [100], "length")
    replies = await asyncio.wait_for(asyncio.gather(*replies), 10)
    assert sorted(reply.status_code for reply in replies) == [200] * 5 + [429] * 7
    assert all("retry-after" in reply.headers for reply in replies if reply.status_code == 429)
    await rig.submitted(COMPLETE, prompt="Hi")


async def test_a_paused_server_takes_only_what_its_queue_holds(rig):
    pause = rig.post("/pause_generation")
    rig.tell(receipts=[CommandResult((await rig.hear()).ticket)], paused=True)
    await pause
    replies = [rig.post(COMPLETE, prompt="Hi") for _ in range(5)]
    for submit in [await rig.hear() for _ in range(3)]:
        rig.emit(submit, [], "abort", paused=True)
    replies = await asyncio.wait_for(asyncio.gather(*replies), 10)
    assert sorted(reply.status_code for reply in replies) == [200] * 3 + [429] * 2


async def test_a_failure_ends_all_that_is_open_and_refuses_the_rest(rig):
    plain, streamed = (rig.post(COMPLETE, prompt="Hi", stream=stream) for stream in (False, True))
    flush = rig.post("/flush_cache")
    for _ in range(3):
        await rig.hear()
    assert (await rig.http.get("/health")).status_code == 200
    rig.scheduler.fail("rank 1 died")
    assert "rank 1 died" in events(await streamed)[-1]["error"]["message"]
    later = [rig.post(COMPLETE, prompt="Hi"), rig.post("/flush_cache"), rig.http.get("/health")]
    for reply in await asyncio.gather(plain, flush, *later):
        assert reply.status_code == 503
        assert "rank 1 died" in reply.json()["error"]["message"]


async def test_the_leaders_errors_and_rejections_reach_the_client(rig):
    reply = rig.post(COMPLETE, prompt="Hi", rid="doomed")
    rig.emit(await rig.hear(), [], "error", "refused three times")
    reply = await reply
    assert (reply.status_code, reply.headers["x-request-id"]) == (500, "doomed")
    assert reply.json()["error"]["message"] == "refused three times"

    reply = rig.post("/flush_cache")
    command = await rig.hear()
    assert command.action == FlushCache()
    rig.tell(receipts=[CommandResult(command.ticket, "requests are running")])
    reply = await reply
    assert (reply.status_code, reply.json()["error"]["message"]) == (400, "requests are running")


async def test_a_flip_is_logged_and_counted_before_it_is_answered(rig, caplog):
    caplog.set_level(logging.INFO)
    reply = rig.post("/phase_flip", direction="pp_to_tp")
    command = await rig.hear()
    assert command.action == FlipTo("tp")
    flip = FlipRecord("tp", 1, 2, 30, 40, 0, 0.0015, "manual")
    rig.tell(receipts=[CommandResult(command.ticket)], flips=[flip], phase="tp", epoch=1)
    assert (await reply).json().items() >= {"phase": "tp", "epoch": 1}.items()
    assert [line for line in caplog.messages if line.startswith("[flip]")] == [
        "[flip] pp_to_tp epoch=1 requests=2 kv_bytes=30 gdn_bytes=40 weight_bytes=0 ms=1.50 "
        "reason=manual"
    ]
    metrics = await scrape(rig)
    assert (metrics["flips_total", "pp_to_tp"], metrics["flips_total", "tp_to_pp"]) == (1, 0)
    assert (metrics["flip_bytes_total", "gdn"], metrics["phase", "tp"]) == (40, 1)


async def test_counters_start_at_zero_and_count_a_reply_at_once(rig):
    before = await scrape(rig)
    assert {value for key, value in before.items() if key[0].endswith(("_total", "_count"))} == {0}
    reply = rig.post(COMPLETE, prompt="Hi")
    submit = await rig.hear()
    rig.emit(submit, [100])
    rig.emit(submit, [100, 100], "length", refusals={"layout": 1}, pools={"kv": (4, 2, 2)})
    await reply
    after = await scrape(rig)
    assert after.keys() == before.keys()
    assert after["resume_refusals_total", "layout"] == 1
    assert after[("vllm:kv_cache_usage_perc",)] == 0.25
    latencies = ("time_to_first_token", "inter_token_latency", "e2e_request_latency")
    assert [after[(f"{name}_seconds_count",)] for name in latencies] == [1, 2, 1]


async def test_the_loop_runs_on_while_a_huge_text_is_tokenized(rig):
    reply = rig.post("/tokenize", prompt="word " * 200_000)
    ticks = [time.monotonic()]
    while not reply.done():
        await asyncio.sleep(0.001)
        ticks.append(time.monotonic())
    assert reply.result().json()["count"] == 200_001
    longest = max(ticks[i + 1] - ticks[i] for i in range(len(ticks) - 1))
    assert longest < (ticks[-1] - ticks[0]) / 3


async def test_a_get_cannot_empty_the_store(rig):
    reply = await rig.http.get("/flush_cache?tier=all")
    assert reply.status_code == 405 and "use POST" in reply.json()["error"]["message"]
