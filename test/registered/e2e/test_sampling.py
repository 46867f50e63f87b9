"""Choices, logprobs and sampling fields on a real server, through the official client."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import openai
import pytest

from devtools.models.oracle import TOLERANCE
from devtools.rigs.server import wait_until

# The client marks `completions.create` as deprecated.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

COUNTING = "one, two, three, four,"
STORY = (
    "The lighthouse keeper climbed the stairs every evening, lit the lamp, and wrote down the "
    "names of the ships that passed. One night in November a ship came that he had never"
)


def complete(client, prompt=COUNTING, extra=None, **options):
    options = {"temperature": 0, "max_tokens": 6} | options
    return client.completions.create(model="any", prompt=prompt, extra_body=extra, **options)


def test_n_choices_compute_and_count_their_prompt_once(client, smollm):
    length = smollm.post("/tokenize", prompt=STORY)["count"]
    before = smollm.metric("computed_tokens_total", kind="prefill")
    options = {"temperature": 1.5, "seed": 3, "extra": {"cache_salt": "n", "ignore_eos": True}}
    cold = complete(client, STORY, n=4, **options)
    computed = smollm.metric("computed_tokens_total", kind="prefill") - before
    shared = (length - 1) // 16 * 16
    assert (shared, computed) == (32, length + 3 * (length - shared))
    assert len({choice.text for choice in cold.choices}) == 4
    assert (cold.usage.prompt_tokens, cold.usage.completion_tokens) == (length, 4 * 6)
    assert cold.usage.prompt_tokens_details.cached_tokens == 0

    usage = {"include_usage": True}
    *chunks, last = complete(client, STORY, n=4, stream=True, stream_options=usage, **options)
    texts = [""] * 4
    for chunk in chunks:
        texts[chunk.choices[0].index] += chunk.choices[0].text
    assert texts == [choice.text for choice in cold.choices]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (length, 4 * 6)
    assert last.usage.prompt_tokens_details.cached_tokens == shared


def test_echo_scores_each_prompt_token_as_transformers_does(client, smollm, smollm_oracle):
    ids = smollm.post("/tokenize", prompt=STORY)["tokens"]
    rows = smollm_oracle.logprobs(ids[:1], ids[1:])
    expected = rows[range(len(rows)), ids[1:]].tolist()
    salt = {"cache_salt": "echo"}
    cold = complete(client, STORY, salt, echo=True, logprobs=1, max_tokens=0)
    assert complete(client, STORY, salt, max_tokens=1).usage.prompt_tokens_details.cached_tokens
    warm = complete(client, ids, salt, echo=True, logprobs=1, max_tokens=2)
    for reply, more in (cold, 0), (warm, 2):
        choice, logprobs = reply.choices[0], reply.choices[0].logprobs
        assert (len(logprobs.tokens), reply.usage.completion_tokens) == (len(ids) + more, more)
        assert (logprobs.token_logprobs[0], logprobs.top_logprobs[0]) == (None, None)
        assert logprobs.token_logprobs[1 : len(ids)] == pytest.approx(expected, abs=TOLERANCE)
        best = [max(top.values()) for top in logprobs.top_logprobs[1 : len(ids)]]
        assert best == pytest.approx(rows.max(-1).values.tolist(), abs=TOLERANCE)
        assert choice.text.startswith(STORY)
        assert [choice.text[:at] for at in logprobs.text_offset] == [
            "".join(logprobs.tokens[:at]) for at in range(len(ids) + more)
        ]
    assert cold.choices[0].text == STORY


def test_characters_that_span_tokens_stream_whole(client):
    text = "龘🙂"
    stream = client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "Hi"}],
        temperature=0,
        logprobs=True,
        stream=True,
        extra_body={"regex": text},
    )
    choices = [chunk.choices[0] for chunk in stream]
    entries = [entry for each in choices if each.logprobs for entry in each.logprobs.content]
    assert "".join(choice.delta.content or "" for choice in choices) == text
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == text
    assert any(entry.token.startswith("bytes:") for entry in entries)


def test_nothing_stops_a_reply_before_min_tokens(client, smollm):
    reply = complete(client, stop=",", extra={"min_tokens": 2})
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (" five, six", "stop")
    (end,) = smollm.post("/tokenize", prompt="<|im_end|>")["tokens"]
    reply = complete(client, logit_bias={str(end): 100}, extra={"min_tokens": 3})
    assert (reply.choices[0].text, reply.usage.completion_tokens) == (" five, six", 4)


def test_a_requests_fields_change_its_own_reply_and_no_other(client, smollm, smollm_oracle):
    (paris,) = smollm.post("/tokenize", prompt=" Paris")["tokens"]
    seeded = {"temperature": 1.2, "seed": 11, "presence_penalty": 0.5, "top_p": 0.95}
    variants = [
        seeded,
        {"logit_bias": {str(paris): 100}},
        {"extra": {"repetition_penalty": 50}},
        {"temperature": 5, "extra": {"min_p": 1}},
        {"extra": {"regex": " [A-Z]{3}"}},
    ]
    alone = complete(client, **seeded).choices[0].text
    ids = smollm.post("/tokenize", prompt=COUNTING)["tokens"]
    flips = smollm.metric("flips_total")
    with ThreadPoolExecutor(6) as pool:
        replies = [pool.submit(complete, client, **variant) for variant in variants]
        greedy = smollm.generate(ids, 6)
    together, biased, penalized, narrowed, shaped = (r.result().choices[0].text for r in replies)
    assert smollm.metric("flips_total") > flips
    smollm_oracle.check(ids, greedy.tokens, greedy.logprobs)
    assert narrowed == smollm.post("/detokenize", tokens=greedy.tokens)["text"]
    assert (together, biased) == (alone, " Paris" * 6)
    assert "," in narrowed and "," not in penalized.replace(", and", "")
    assert len(shaped) == 4 and shaped.isupper()


def test_a_huge_n_is_refused_while_a_stream_goes_on(client, smollm):
    with complete(client, stream=True, max_tokens=4000, extra={"ignore_eos": True}) as stream:
        text = next(stream).choices[0].text
        with pytest.raises(openai.BadRequestError) as caught:
            complete(client, n=10**9)
        assert caught.value.param == "n"
        assert smollm.metric("requests_running") == 1
        text += "".join(next(stream).choices[0].text for _ in range(8))
    assert text.startswith(" five, six, seven,")
    smollm.wait_until_idle()


def test_a_departed_clients_choices_all_end(client, smollm):
    options = {"n": 3, "max_tokens": 4000, "extra": {"ignore_eos": True}}
    before = smollm.metric("computed_tokens_total", kind="decode")
    with complete(client, stream=True, **options) as stream:
        next(stream)
    smollm.wait_until_idle()
    assert smollm.metric("computed_tokens_total", kind="decode") - before < 300


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_leaves_during_the_prefill_ends_it(smollm, stream):
    """Not the official client, which cannot hang up while it waits for a whole reply."""
    body = {"prompt": list(range(100, 2100)), "stream": stream, "cache_salt": f"leaves {stream}"}
    smollm.wait_until_idle()
    before = smollm.metric("computed_tokens_total", kind="prefill")
    with closing(HTTPConnection(smollm.url.removeprefix("http://"))) as http:
        http.request(
            "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
        )
        wait_until(lambda: smollm.metric("pool_slots", state="active"), "the prefill to begin")
    smollm.wait_until_idle()
    assert smollm.metric("computed_tokens_total", kind="prefill") - before < 1500


def test_the_model_is_found_by_its_name(client, smollm):
    assert client.models.retrieve(smollm.model) == client.models.list().data[0]
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("another")
