"""The HTTP routes of a real server, through the official client where it can send the request."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest

from devtools.rigs.server import wait_until

# The client marks `completions.create` as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
COUNTING = "one, two, three, four,"
# So much work that a request which is not aborted outlasts every wait here.
ENDLESS = {"text": COUNTING, "sampling_params": {"max_new_tokens": 4000, "ignore_eos": True}}


@pytest.fixture
def http(smollm):
    with httpx.Client(base_url=smollm.url, timeout=60) as client:
        yield client


def wait_for_requests(server, count):
    wait_until(
        lambda: server.metric("requests_running") + server.metric("requests_waiting") == count,
        f"{count} open requests",
        seconds=15,
    )


@contextmanager
def paused(http, mode):
    http.post("/pause_generation", json={"mode": mode}).raise_for_status()
    try:
        yield
    finally:
        http.post("/continue_generation").raise_for_status()


def complete(client, prompt=COUNTING, **options):
    options = {"temperature": 0, "max_tokens": 8} | options
    return client.completions.create(model="any", prompt=prompt, **options)


def test_the_capital_of_france_streams_across_a_flip(client, smollm, http):
    epoch = http.get("/phase").json()["epoch"]
    stream = client.chat.completions.create(
        model=client.models.list().data[0].id,
        messages=FRANCE,
        temperature=0,
        max_completion_tokens=40,
        stream=True,
        stream_options={"include_usage": True},
    )
    *chunks, last = stream
    assert "Paris" in "".join(chunk.choices[0].delta.content for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "stop"
    assert stream.response.headers["x-request-id"] == last.id
    assert (
        last.usage.prompt_tokens
        == http.post("/tokenize", json={"messages": FRANCE}).json()["count"]
    )
    phase = http.get("/phase").json()
    assert phase["epoch"] > epoch
    assert phase["layouts"].keys() == {"pp", "tp"}
    assert smollm.metric("flips_total") == phase["epoch"]


def test_chat_logprobs_spell_the_reply(client):
    reply = client.chat.completions.create(
        model="any", messages=FRANCE, temperature=0, max_tokens=40, logprobs=True, top_logprobs=3
    )
    entries = reply.choices[0].logprobs.content
    assert len(entries) == reply.usage.completion_tokens
    spelled = b"".join(bytes(entry.bytes) for entry in entries).decode()
    assert spelled == reply.choices[0].message.content
    for entry in entries:
        assert len(entry.top_logprobs) == 3
        assert entry.logprob == pytest.approx(entry.top_logprobs[0].logprob, abs=1e-5)


def test_a_stop_string_cuts_streamed_and_plain_text_alike(client, smollm):
    assert complete(client).choices[0].text.startswith(" five, six, seven")
    plain = complete(client, stop="e, si", max_tokens=4000)
    assert (plain.choices[0].text, plain.choices[0].finish_reason) == (" fiv", "stop")
    assert plain.usage.completion_tokens == 3
    assert smollm.metric("requests_running") == 0
    chunks = complete(client, stop="e, si", stream=True)
    assert "".join(chunk.choices[0].text for chunk in chunks) == " fiv"
    held = complete(client, stop="e, si", stream=True, max_tokens=2)
    assert "".join(chunk.choices[0].text for chunk in held) == " five,"


def test_a_seed_fixes_the_sample(client):
    def sample(seed):
        return complete(client, "Once", temperature=1.5, seed=seed, max_tokens=4).choices[0].text

    assert sample(-(2**70)) == sample(-(2**70)) != sample(1)


def test_generate_streams_the_whole_reply_so_far(client, http):
    ids = http.post("/tokenize", json={"prompt": COUNTING}).json()["tokens"]
    body = {
        "input_ids": ids,
        "sampling_params": {"temperature": 0, "max_new_tokens": 6},
        "return_logprob": True,
        "stream": True,
    }
    *lines, done = http.post("/generate", json=body).text.strip().split("\n\n")
    events = [json.loads(line.removeprefix("data: ")) for line in lines]
    last, meta = events[-1], events[-1]["meta_info"]
    assert done == "data: [DONE]"
    assert all(last["text"].startswith(event["text"]) for event in events)
    assert meta["finish_reason"] == {"type": "length", "length": 6}
    assert [entry[1:] for entry in meta["output_token_logprobs"]] == [
        [token, None] for token in last["output_ids"]
    ]
    assert last["text"] == complete(client, ids, max_tokens=6).choices[0].text
    assert (
        http.post("/detokenize", json={"tokens": last["output_ids"]}).json()["text"] == last["text"]
    )


def test_the_cache_is_hit_under_one_salt_until_it_is_flushed(client, smollm, http):
    def cached(salt):
        reply = complete(client, COUNTING * 5, max_tokens=1, extra_body={"cache_salt": salt})
        return reply.usage.prompt_tokens_details.cached_tokens

    before = smollm.metric("cached_tokens_total", tier="device")
    assert [cached("a"), cached("a"), cached("b")] == [0, 32, 0]
    assert smollm.metric("cached_tokens_total", tier="device") == before + 32
    assert http.post("/flush_cache").json()["success"]
    assert cached("a") == 0


def test_an_overlong_prompt_is_refused_by_code(client, http):
    context = http.get("/v1/models").json()["data"][0]["max_model_len"]
    with pytest.raises(openai.BadRequestError) as caught:
        complete(client, [5] * context)
    assert (caught.value.code, caught.value.param) == ("context_length_exceeded", "prompt")


@pytest.mark.parametrize("stream", [False, True])
def test_a_departed_clients_request_ends_running_or_queued(smollm, http, stream):
    def leave():
        ended = smollm.metric("e2e_request_latency_seconds_count")
        if stream:
            with http.stream("POST", "/generate", json=ENDLESS | {"stream": True}):
                wait_for_requests(smollm, 1)
        else:
            with pytest.raises(httpx.ReadTimeout):
                http.post("/generate", json=ENDLESS, timeout=0.5)
        wait_for_requests(smollm, 0)
        assert smollm.metric("e2e_request_latency_seconds_count") == ended + 1

    leave()
    with paused(http, "in_place"):
        leave()
    assert smollm.metric("pool_slots", state="active") == 0


def test_abort_request_ends_only_the_request_that_it_names(smollm, http):
    with ThreadPoolExecutor() as pool:
        first, second = (
            pool.submit(http.post, "/generate", json=ENDLESS | {"rid": rid})
            for rid in ("r1", "r10")
        )
        try:
            wait_for_requests(smollm, 2)
            assert http.post("/abort_request", json={"rid": "r1"}).json() == {"aborted": 1}
            assert first.result().json()["meta_info"]["finish_reason"]["type"] == "abort"
            assert not second.done()
        finally:
            http.post("/abort_request", json={"abort_all": True})
        assert second.result().json()["meta_info"]["finish_reason"]["type"] == "abort"


def test_a_request_waits_out_a_pause(client, smollm, http):
    with ThreadPoolExecutor() as pool:
        with paused(http, "retract"):
            reply = pool.submit(complete, client, max_tokens=1)
            wait_for_requests(smollm, 1)
            assert http.get("/phase").json()["paused"]
            assert not reply.done()
        assert reply.result().choices[0].text == " five"


def test_server_info_lists_the_ranks(smollm, http):
    info = http.get("/server_info").json()
    assert len({rank["pid"] for rank in info["ranks"]}) == 2
    assert all(rank["host"] and rank["device"] for rank in info["ranks"])
    assert smollm.metric("memory_bytes", rank="1") > 0
    assert http.get("/health").status_code == 200
    assert "/phase_flip" in http.get("/openapi.json").json()["paths"]
    assert http.get("/nowhere").json()["error"]["type"] == "invalid_request_error"
