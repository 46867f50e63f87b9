"""Tool calls and structured output from SmolLM2, whose template knows no tools."""

import json
from concurrent.futures import ThreadPoolExecutor

import anthropic
import jsonschema
import pytest

QUESTION = {"role": "user", "content": "What is the weather in Paris?"}
RESULT = "It is 17 degrees in Paris."
WEATHER = {
    "type": "object",
    "properties": {
        "city": {"type": "string", "maxLength": 20},
        "unit": {"enum": ["celsius", "fahrenheit"]},
    },
    "required": ["city", "unit"],
}
FUNCTION = {"name": "weather", "description": "The weather in a city", "parameters": WEATHER}
TOOL = {"type": "function", "function": FUNCTION}
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}


def test_a_streamed_call_and_its_result_through_chat_completions(client):
    def ask(messages, choice):
        fields = {"model": "any", "tools": [TOOL], "temperature": 0, "max_tokens": 80}
        with client.chat.completions.stream(
            messages=messages, tool_choice=choice, **fields
        ) as stream:
            kinds = [event.type for event in stream]
            return stream.current_completion_snapshot.choices[0], kinds

    choice, kinds = ask([QUESTION], {"type": "function", "function": {"name": "weather"}})
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert kinds.count("tool_calls.function.arguments.delta") > 1
    jsonschema.validate(json.loads(call.function.arguments), WEATHER)
    result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
    choice, _ = ask([QUESTION, choice.message.to_dict(), result], "none")
    assert "17" in choice.message.content


def test_a_streamed_call_and_its_result_through_responses(client):
    def ask(items, choice):
        fields = {"model": "any", "tools": [{"type": "function", **FUNCTION}], "temperature": 0}
        with client.responses.stream(
            input=items, tool_choice=choice, max_output_tokens=80, **fields
        ) as stream:
            return stream.get_final_response()

    (call,) = ask([QUESTION], {"type": "function", "name": "weather"}).output
    assert (call.type, call.name, call.status) == ("function_call", "weather", "completed")
    jsonschema.validate(json.loads(call.arguments), WEATHER)
    result = {"type": "function_call_output", "call_id": call.call_id, "output": RESULT}
    answer = ask([QUESTION, call, result], "none")
    assert "17" in answer.output_text
    assert answer.usage.input_tokens_details.cached_tokens > 0


def test_a_streamed_call_and_its_result_through_messages(smollm):
    tool = {"name": "weather", "description": FUNCTION["description"], "input_schema": WEATHER}
    fields = {"model": "any", "tools": [tool], "extra_body": {"temperature": 0}}
    with anthropic.Anthropic(base_url=smollm.url, api_key="none", max_retries=0) as client:

        def ask(messages, choice):
            with client.messages.stream(
                messages=messages, tool_choice=choice, max_tokens=80, **fields
            ) as stream:
                return stream.get_final_message()

        message = ask([QUESTION], {"type": "tool", "name": "weather"})
        (call,) = message.content
        assert (message.stop_reason, call.name) == ("tool_use", "weather")
        jsonschema.validate(call.input, WEATHER)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        history = [QUESTION, {"role": "assistant", "content": [call]}]
        history.append({"role": "user", "content": [result]})
        answer = ask(history, {"type": "none"})
        counted = client.messages.count_tokens(messages=history, **fields).input_tokens
    assert "17" in answer.content[0].text
    assert answer.usage.cache_read_input_tokens > 0
    assert answer.usage.cache_read_input_tokens + answer.usage.input_tokens == counted


def test_a_call_cut_by_max_tokens_finishes_with_length(client):
    fields = {"model": "any", "messages": [QUESTION], "tools": [TOOL], "temperature": 0}
    reply = client.chat.completions.create(tool_choice="required", max_tokens=22, **fields)
    (call,) = reply.choices[0].message.tool_calls
    assert reply.choices[0].finish_reason == "length"
    assert call.function.arguments.startswith("{") and not call.function.arguments.endswith("}")


@pytest.mark.soak
def test_required_calls_among_dozens_of_tools_validate(client):
    def schema(at):
        path = {"type": "string", "pattern": f"^/[a-z]{{1,{at + 1}}}$"}
        line = {"type": "integer", "minimum": at, "maximum": 1000 + at}
        place = {"properties": {"path": path, "line": line}, "required": ["path", "line"]}
        return [WEATHER, PERSON, {"type": "object", **place}][at % 3]

    schemas = {f"mcp__files__tool_{at}": schema(at) for at in range(36)}
    tools = [
        {"type": "function", "function": {"name": name, "parameters": each}}
        for name, each in schemas.items()
    ]
    fields = {"model": "any", "messages": [QUESTION], "tools": tools, "max_tokens": 200}
    fields |= {"tool_choice": "required", "parallel_tool_calls": False}
    reply = client.chat.completions.create(n=4, temperature=1, seed=0, **fields)
    assert [choice.finish_reason for choice in reply.choices] == ["tool_calls"] * 4
    for choice in reply.choices:
        (call,) = choice.message.tool_calls
        jsonschema.validate(json.loads(call.function.arguments), schemas[call.function.name])


@pytest.mark.parametrize("count", [2, pytest.param(50, marks=pytest.mark.soak)])
def test_sampled_forced_calls_and_schemas_always_validate(client, count):
    def sample(seed, **fields):
        fields |= {"model": "any", "temperature": 1, "seed": seed, "max_tokens": 200}
        return client.chat.completions.create(**fields).choices[0]

    def call(seed):
        forced = {"tools": [TOOL], "tool_choice": "required", "parallel_tool_calls": False}
        choice = sample(seed, messages=[QUESTION], **forced)
        assert choice.finish_reason == "tool_calls"
        return choice.message.tool_calls[0].function.arguments, WEATHER

    def person(seed):
        wanted = {"type": "json_schema", "json_schema": {"name": "person", "schema": PERSON}}
        question = {"role": "user", "content": "Invent a person."}
        choice = sample(seed, messages=[question], response_format=wanted)
        assert choice.finish_reason == "stop"
        return choice.message.content, PERSON

    with ThreadPoolExecutor(25) as pool:
        jobs = [pool.submit(ask, seed) for seed in range(count) for ask in (call, person)]
    answers = [job.result() for job in jobs]
    for text, schema in answers:
        jsonschema.validate(json.loads(text), schema)
    assert len({text for text, _ in answers}) > 2
