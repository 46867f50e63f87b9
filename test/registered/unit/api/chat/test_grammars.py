import json
import random
import re
from types import SimpleNamespace

import jsonschema
import pytest

from devtools.models.random_reply import random_reply
from runtime.api.body import parse
from runtime.api.chat.events import Arguments, CallEnd, CallStart, Text
from runtime.api.protocols.openai.chat_body import ChatBody
from runtime.grammar import matcher_error, new_matcher

NODE = {"type": "object", "properties": {"next": {"$ref": "#/$defs/node"}}}
SCHEMA = {
    "type": "object",
    "properties": {
        "text": {"type": "string"},
        "short": {"type": "string", "minLength": 2, "maxLength": 500},
        "unit": {"enum": ["1", 'a "b"']},
        "code": {"type": "string", "pattern": "^[A-Z]{2}$"},
        "count": {"type": "integer", "minimum": 3, "maximum": 40},
        "maybe": {"anyOf": [{"type": "string", "minLength": 1}, {"type": "null"}]},
        "either": {"type": ["string", "integer"], "maxLength": 2, "minimum": 100},
        "node": {"$ref": "#/$defs/node"},
        "counts": {"type": "array", "items": {"$ref": "#/properties/count"}, "maxItems": 2},
    },
    "required": ["text", "count", "either"],
    "$defs": {"node": NODE | {"additionalProperties": False}},
}
TOOLS = [
    {"type": "function", "function": {"name": "f", "parameters": SCHEMA}},
    {"type": "function", "function": {"name": "f_2"}},
]
STRICT = [tool | {"function": tool["function"] | {"strict": True}} for tool in TOOLS]
JSON = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}
EMPTY = {
    "hermes": '<tool_call>\n{"name": "f_2", "arguments": {}}\n</tool_call>',
    "xml": "<tool_call>\n<function=f_2>\n</function>\n</tool_call>",
}
# What a writer at random needs to get anywhere, and to try to confuse the parser.
PHRASES = ["\n</parameter>\n", "</function>", "<think>", "</think>", "<tool_call>", "</tool_call>"]
PHRASES += [*'"}]', "null", "\n", "\n\n"]

forms = pytest.mark.parametrize("form", ["hermes", "xml"])
tags = pytest.mark.parametrize("tags", ["added", "plain"])


class Asked:
    def __init__(self, model, **fields):
        fields["messages"] = [{"role": "user", "content": "Hi"}]
        body = parse(json.dumps(fields).encode(), ChatBody)
        flags = SimpleNamespace(
            tool_call_parser="auto", reasoning_parser="auto", template_defaults={}
        )
        (self.request,) = body.requests(SimpleNamespace(tokenizer=model.tokenizer, facts=flags))
        self.model, self.grammar = model, self.request.grammar
        first = new_matcher(self.grammar, model.vocabulary)
        first.compute_bitmask()
        assert matcher_error(first) is None

    def allows(self, text):
        matcher = new_matcher(self.grammar, self.model.vocabulary)
        return matcher.consume_tokens(self.model.encode(text)) and matcher.is_accepting()

    def random_reply(self, rng):
        """The events of a reply that a model without any sense could write."""
        matcher = new_matcher(self.grammar, self.model.vocabulary)
        phrases, end = [*map(self.model.encode, PHRASES)], self.model.vocabulary.eos_token
        tokens = random_reply(matcher, phrases, end, rng, stop=0.1, stray=0.3)
        text = self.model.tokenizer.decode(tokens, False)
        return self.request.new_parser().finish(text, cut=False)


def checked_calls(events):
    assert CallEnd(whole=False) not in events
    names = [each.name for each in events if isinstance(each, CallStart)]
    arguments = [json.loads(each.text) for each in events if isinstance(each, Arguments)]
    for name, value in zip(names, arguments, strict=True):
        jsonschema.Draft202012Validator({"f": SCHEMA, "f_2": {"const": {}}}[name]).validate(value)
    return names


def text_of(events):
    return "".join(each.text for each in events if isinstance(each, Text))


@forms
@tags
@pytest.mark.parametrize("effort", [None, "none", "high"])
def test_whatever_a_grammar_allows_is_read_as_valid_calls(model, form, tags, effort):
    rng, names = random.Random(0), []
    forced = Asked(model(form, tags), tools=TOOLS, tool_choice="required", reasoning_effort=effort)
    strict = Asked(model(form, tags), tools=STRICT, reasoning_effort=effort)
    for _ in range(6):
        events = forced.random_reply(rng)
        assert checked_calls(events) and not text_of(events)
        events = strict.random_reply(rng)
        names += checked_calls(events)
        assert "<tool_call>" not in text_of(events)
    assert "f" in names


@tags
@pytest.mark.parametrize("effort", [None, "none", "high"])
def test_an_answer_after_any_reasoning_matches_its_constraint(model, tags, effort):
    rng, chosen = random.Random(0), model("hermes", tags)
    schema = Asked(chosen, response_format=JSON, reasoning_effort=effort)
    regex = Asked(chosen, regex=r"\n\d/[a-c]+", reasoning_effort=effort)
    for _ in range(5):
        jsonschema.Draft202012Validator(SCHEMA).validate(
            json.loads(text_of(schema.random_reply(rng)))
        )
        assert re.fullmatch(r"\n[0-9]/[a-c]+", text_of(regex.random_reply(rng)))


@forms
@tags
def test_each_tool_choice_allows_what_it_says_and_no_more(model, form, tags):
    call, thought = EMPTY[form], "<think>\nHm <b>\n</think>\n\n"
    replies = {
        "text": "Hi <b>",
        "json": thought + '{"a": [1,2]}',
        "call": thought + call,
        "calls": f"{call}\n{call}",
        "both": f"Hi\n\n{call}",
    }

    def allowed(**fields):
        asked = Asked(model(form, tags), **{"tools": TOOLS} | fields)
        assert not asked.allows(call.replace("f_2", "g"))
        return " ".join(name for name, text in replies.items() if asked.allows(text))

    def only(mode, *tools):
        return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}

    assert allowed(tool_choice="required") == "call calls"
    assert allowed(tool_choice="required", parallel_tool_calls=False) == "call"
    assert allowed(tool_choice=TOOLS[1]) == "call"
    assert allowed(tool_choice=TOOLS[0]) == ""
    assert allowed(tool_choice="none") == "text json"
    assert allowed(tools=STRICT) == "text json call calls both"
    assert allowed(tool_choice=only("auto", TOOLS[1])) == "text json call calls both"
    assert allowed(tool_choice=only("auto", TOOLS[0])) == "text json"
    assert allowed(response_format={"type": "json_object"}) == "json call calls"


def test_a_forced_xml_call_is_written_as_the_template_writes_one(model):
    values = {"text": 'a "b"\n c', "unit": "1", "count": 7, "maybe": "é", "either": 100}
    call = {"function": {"name": "f", "arguments": values}}
    chosen = model("xml")
    text = chosen.tokenizer.render_chat(
        [{"role": "assistant", "content": "", "tool_calls": [call]}], {}
    )
    written = re.search("<tool_call>.*</tool_call>", text, re.DOTALL)[0]
    assert Asked(chosen, tools=TOOLS, tool_choice="required").allows(written)


@pytest.mark.parametrize(
    ("fields", "good", "bad"),
    [
        ({"response_format": {"type": "json_object"}}, '{"a": 1, "b":[]}', '{"a":  1}'),
        ({"response_format": {"type": "json_object", "schema": {"const": {}}}}, "{}", '{"a":1}'),
        ({"guided_json": '{"type": "array", "x-guidance": {"lenient": true}}'}, "[1]", "[\n1]"),
        ({"json_schema": '{"type": "boolean"}'}, "true", "1"),
        ({"guided_regex": "a/b|c\n"}, "c\n", "a"),
        ({"guided_choice": ['a"', "é|."]}, "é|.", "é"),
        ({"structured_outputs": {"choice": ["a", "ab"]}}, "ab", "b"),
        ({"structured_outputs": {"regex": r"\d+"}}, "12", "١"),  # noqa: RUF001
        ({"structured_outputs": {"json": {"const": 3}}}, "3", "4"),
        ({"structured_outputs": {"json_object": True}}, "{}", "[]"),
    ],
)
def test_every_spelling_of_a_constraint_constrains(model, fields, good, bad):
    asked = Asked(model("hermes"), **fields)
    assert asked.allows(good) and not asked.allows(bad)
