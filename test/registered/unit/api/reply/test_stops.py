import asyncio
import json
import re
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from runtime.api.errors import ApiError
from runtime.api.reply.detokenizer import IncrementalDetokenizer
from runtime.api.reply.stops import MAX_MATCH_LENGTH, StopMatcher, StopPatterns
from runtime.protocol.messages import RequestOutput
from runtime.protocol.plan import Sample

seeded = settings(derandomize=True, deadline=None, max_examples=400, database=None)


CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
USER = {"role": "user", "content": "Hi"}


def stream(chunks, stops=(), keep_stop=False, min_tokens=0, patterns=()):
    pool, text, pieces = StopPatterns(), IncrementalDetokenizer(), []
    for pattern in patterns:
        pool.add(pattern)
    reply = StopMatcher(stops, keep_stop, patterns, pool)
    for at, chunk in enumerate(chunks):
        pieces.append(reply.push(text.push(chunk), at >= min_tokens))
        if reply.matched is not None:
            return [*pieces, ""], reply.matched
    return [*pieces, reply.push(text.flush()) + reply.flush()], reply.matched


def cut(data, points):
    edges = [0, *sorted(points), len(data)]
    return [data[edges[i] : edges[i + 1]] for i in range(len(edges) - 1)]


def by_definition(text, stops, keep_stop, immune):
    for end in range(immune + 1, len(text) + 1):
        if ended := [stop for stop in stops if text[:end].endswith(stop)]:
            stop = max(ended, key=len)
            return text[: end if keep_stop else end - len(stop)], stop
    return text, None


@seeded
@given(
    text=st.text("abé🙂", max_size=16),
    stops=st.lists(st.text("abé🙂", min_size=1, max_size=4), max_size=3),
    points=st.lists(st.integers(0, 40)),
    keep_stop=st.booleans(),
    least=st.integers(0, 3),
)
def test_text_ends_at_the_first_stop_after_min_tokens_however_its_bytes_are_cut(
    text, stops, points, keep_stop, least
):
    chunks = cut(text.encode(), points)
    pieces, matched = stream(chunks, stops, keep_stop, least)
    immune = len(b"".join(chunks[:least]).decode(errors="ignore"))
    assert ("".join(pieces), matched) == by_definition(text, stops, keep_stop, immune)


def test_a_stop_that_came_too_early_stays_text_while_it_is_held_for_another():
    assert stream([b"ab", b"x", b"b"], ["b", "abc"], min_tokens=1) == (["", "abx", "", ""], "b")


@seeded
@given(data=st.binary(max_size=12), points=st.lists(st.integers(0, 12)))
def test_invalid_bytes_are_replaced_as_in_one_piece(data, points):
    assert "".join(stream(cut(data, points))[0]) == data.decode(errors="replace")


def test_only_what_may_begin_a_stop_is_held_and_only_while_it_may():
    pieces, _ = stream([b"one <e", b"n", b"t> two <"], ["<end>"])
    assert pieces == ["one ", "", "<ent> two ", "<"]


def test_a_long_reply_that_always_nearly_stops_takes_linear_time():
    def seconds(tokens):
        start = time.process_time()
        stream([b"aaaa"] * tokens, ["a" * 255 + "b"])
        return time.process_time() - start

    assert seconds(40_000) < 30 * seconds(4_000)


PATTERNS = [r"ab+c", r"a.*c", r"b{2,}", r"[.!]\s*$", r"^b", r"(?m)^c", r"a(?=bc)", r"(?<=a.)c"]
PATTERNS += [r"\bab\b", r"abc|b\.", r"(a|b)\1", r"(?i)A\s+?B", r"a[^b]*\n"]


@seeded
@given(
    tokens=st.lists(st.text("abc. \n", min_size=1, max_size=3), max_size=10),
    pattern=st.sampled_from(PATTERNS),
    keep_stop=st.booleans(),
)
def test_a_pattern_ends_the_text_at_the_first_token_with_which_re_finds_it(
    tokens, pattern, keep_stop
):
    pieces, matched = stream(map(str.encode, tokens), keep_stop=keep_stop, patterns=[pattern])
    texts = ["".join(tokens[: at + 1]) for at in range(len(tokens))]
    found = next(filter(None, (re.search(pattern, text) for text in texts)), None)
    expected = found.string[: found.span()[keep_stop]] if found else "".join(tokens)
    assert ("".join(pieces), matched) == (expected, found and pattern)


def test_a_pattern_holds_back_only_what_may_match_and_no_more_than_its_bound():
    assert stream([b"a 1", b"2 b"], patterns=[r"\d+%"])[0] == ["a ", "12 b", ""]
    assert len(stream([b"<", b"a" * 5000], patterns=["<.*>"])[0][-1]) == MAX_MATCH_LENGTH
    assert stream([b"1", b"a", b"2"], min_tokens=1, patterns=[r"\d"]) == (["1", "a", "", ""], r"\d")


@pytest.mark.parametrize(
    "pattern", ["a(", "a{99999999}", "(a{99}){99}", "(" * 30 + "a" + ")+" * 30, "(?x)(a) {9 9}"]
)
def test_a_pattern_that_is_broken_or_would_compile_to_much_is_refused(pattern):
    with pytest.raises(ApiError, match="stop_regex"):
        StopPatterns().add(pattern)


@pytest.mark.anyio
async def test_a_pattern_that_backtracks_without_end_fails_only_its_own_call(puppet):
    puppet = await puppet("xml")
    text = "a" * 200 + "b. More"
    asking = puppet.rig.post("/v1/completions", prompt="Hi", stop_regex="^(a|aa)+c")
    reply = await puppet.answer(asking, text, step=300)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, "stop_regex")
    asking = puppet.rig.post("/generate", text="Hi", sampling_params={"stop_regex": [r"b\W"]})
    reply = (await puppet.answer(asking, text, step=300)).json()
    assert reply["text"] == "a" * 200
    assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": r"b\W"}


@pytest.mark.anyio
async def test_slow_searches_take_turns_and_let_other_calls_pass(puppet):
    rig = (puppet := await puppet("xml")).rig
    calls, submits, order = [], [], []
    for pattern in [*["^(a|aa)+c"] * 4, None]:
        calls.append(rig.post("/v1/completions", prompt="Hi", max_tokens=200, stop_regex=pattern))
        calls[-1].add_done_callback(lambda call: order.append(call.result().status_code))
        submits.append(await rig.hear())
    tokens = puppet.model.encode("a" * 200)
    sample = Sample(tokens, [-0.5] * len(tokens), [[]] * len(tokens))
    rig.tell([RequestOutput(each.key, sample, 1, "length", None) for each in submits])
    await asyncio.gather(*calls)
    assert sorted(order) == [200, *[400] * 4] and order.index(200) < 3


@pytest.mark.anyio
async def test_patterns_are_compiled_in_turns_too(puppet):
    rig = (await puppet("xml")).rig
    slow, order = [*(f"{at}{'(|)' * 40}" for at in range(31)), "("], []
    calls = [rig.post("/v1/completions", prompt="Hi", stop_regex=slow) for _ in range(4)]
    calls.append(rig.post("/tokenize", prompt="Hi"))
    for call in calls:
        call.add_done_callback(lambda call: order.append(call.result().status_code))
    await asyncio.gather(*calls)
    assert sorted(order) == [200, *[400] * 4] and order.index(200) < 3


CALL = "<tool_call>\n<function=f>\n<parameter=a>\n{}\n</parameter>\n</function>\n</tool_call>"


async def answered(puppet, text, **fields):
    """Reasoning, text, arguments and the stop, which a stream must agree with."""
    fields |= {"model": "", "messages": [USER], "tools": [{"function": {"name": "f"}}]}
    whole = await puppet.answer(puppet.rig.post(CHAT, **fields), text, step=50)
    (choice,) = whole.json()["choices"]
    message = choice["message"]
    streamed = await puppet.answer(puppet.rig.post(CHAT, **fields, stream=True), text)
    events = [json.loads(each)["choices"][0] for each in re.findall(r"\{.*\}", streamed.text)]
    assert "".join(each["delta"].get("content", "") for each in events) == (
        message["content"] or ""
    )
    calls = [json.loads(each["function"]["arguments"]) for each in message.get("tool_calls", ())]
    return message["reasoning_content"], message["content"], calls, choice["matched_stop"]


@pytest.mark.anyio
async def test_in_a_chat_stops_apply_to_the_answer_alone(puppet):
    puppet = await puppet("xml")
    end, opened = puppet.model.end, {"reasoning_effort": "low"}
    for text, fields, expected in [
        ("<think>a. b</think>c. d", {"stop": "."}, ("a. b", "c", [], ".")),
        ("a\n\nb\n</think>\n\nc\n\nd", {"stop": "\n\n"} | opened, ("a\n\nb", "c", [], "\n\n")),
        ("<think>1 a</think>b 23", {"stop_regex": r"\d"}, ("1 a", "b ", [], r"\d")),
        ("<think>EN</think>D", {"stop": ["END", "think", ">"]}, ("EN", "D", [], end)),
        ("a\n", {"stop": "\n"}, (None, "a", [], "\n")),
        (
            "So\n" + CALL.format("x;\ny"),
            {"stop": ["\n", ";", "So!"]},
            (None, "So", [{"a": "x;\ny"}], end),
        ),
        ("a;" + CALL.format("x"), {"stop": ";"}, (None, "a", [], ";")),
        (
            CALL.format("x") * 2,
            {"stop": "</tool_call>"},
            (None, None, [{"a": "x"}], "</tool_call>"),
        ),
    ]:
        assert await answered(puppet, text, **fields) == expected

    text = "<think>a STOP b</think>c STOP d"
    asking = puppet.rig.post(MESSAGES, messages=[USER], thinking=True, stop_sequences=["STOP"])
    reply = (await puppet.answer(asking, text)).json()
    assert [each[each["type"]] for each in reply["content"]] == ["a STOP b", "c "]
    assert reply["stop_sequence"] == "STOP"
    reply = (await puppet.answer(puppet.rig.post(RESPONSES, input="Hi", stop="STOP"), text)).json()
    assert [each["content"][0]["text"] for each in reply["output"]] == ["a STOP b", "c "]
