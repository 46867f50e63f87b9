"""Calls in the XML form of Qwen3.5. Values are bare text, so the tool's schema types them.

<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
"""

import json
import re
from collections.abc import Callable
from typing import Any

from runtime.api.chat import json_reader
from runtime.api.chat.events import Arguments, CallStart, Event
from runtime.api.chat.scanner import MalformedText, Reading, Scanner, Sink
from runtime.api.chat.template import to_json
from runtime.api.chat.tools import NAME, Tool, ToolSet
from runtime.api.errors import bad_field
from runtime.api.grammar import schemas
from runtime.api.grammar.lark import LarkRules, literal, without
from runtime.api.grammar.schemas import Schema

_PARAMETER, _PARAMETER_END, _FUNCTION_END = "<parameter=", "</parameter>", "</function>"
_KEY = re.compile(r"[^<>\n]+")
_AFTER_VALUE = literal(f"\n{_PARAMETER_END}\n")
# Templates write the scalars of earlier calls as Python prints them, and models follow.
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_ROOT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


class XmlCallFormat:
    """Parses and constrains tool calls in the XML form of Qwen3.5."""

    def __init__(self, tool_set: ToolSet) -> None:
        self._tool_set = tool_set
        self._tools = {tool.name: tool for tool in tool_set.tools}

    def read(self, scanner: Scanner, emit: Callable[[Event], None]) -> Reading[str]:
        def sink(text: str) -> None:
            emit(Arguments(text))

        yield from scanner.expect("<function=")
        if not NAME.fullmatch(name := (yield from _key(scanner))):
            raise MalformedText
        emit(CallStart(name))
        sink("{")
        comma = ""
        yield from scanner.spaces()
        while not (yield from scanner.take(_FUNCTION_END)):
            yield from scanner.expect(_PARAMETER)
            key = yield from _key(scanner)
            sink(f"{comma}{to_json(key)}: ")
            yield from scanner.take("\n")
            yield from self._value(scanner, sink, self._tools.get(name), key)
            comma = ", "
        sink("}")
        return ""

    def rule(self, tool: Tool, rules: LarkRules) -> str:
        if self._tool_set.enforces(tool):
            parameters = _parameters(tool, rules)
        else:
            parameters = _any_parameters(rules)
        head = literal(f"<function={tool.name}>\n")
        return f"{head} {parameters} {literal(_FUNCTION_END)}"

    def _value(self, scanner: Scanner, sink: Sink, tool: Tool | None, key: str) -> Reading[None]:
        root = (tool.parameters if tool else None) or {}
        declared = _properties(root)
        schema = declared.get(key, root.get("additionalProperties"))
        types = schemas.types(schema, root)
        enforced = tool is not None and self._tool_set.enforces(tool) and key in declared
        if enforced and _bare_text(schema, root) is None:
            yield from json_reader.value(scanner, sink)
            yield from scanner.expect(f"\n{_PARAMETER_END}\n")
        elif types == {"string"}:
            sink('"')
            yield from _text(scanner, lambda text: sink(to_json(text)[1:-1]))
            sink('"')
        else:
            pieces: list[str] = []
            yield from _text(scanner, pieces.append)
            sink(_typed("".join(pieces), types))


def _key(scanner: Scanner) -> Reading[str]:
    key = yield from scanner.run(_KEY)
    yield from scanner.expect(">")
    return key


def _text(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Read a bare value. It may hold the closing tag, if no other tag of the call follows."""
    while True:
        before = yield from scanner.until((_PARAMETER_END,), sink)
        yield from scanner.expect(_PARAMETER_END)
        start = scanner.position
        yield from scanner.spaces()
        last = yield from scanner.sees(_FUNCTION_END)
        if last or (yield from scanner.sees(_PARAMETER)):
            return sink(before.removesuffix("\n"))
        if scanner.exhausted:
            raise MalformedText
        scanner.rewind(start)
        sink(before + _PARAMETER_END)


def _typed(text: str, types: frozenset[str]) -> str:
    """Convert a bare value to JSON. One that misfits its type stays a string, for the client."""
    value = json_reader.whole(_PYTHON.get(text.strip(), text) if types else text)
    if value is None or value.startswith('"'):
        return to_json(text)
    # Only the kind matters here, and Python refuses to read very long integers.
    kind = schemas.type_of(json.loads(value, parse_int=lambda _: 0))
    fits = "string" not in types or kind in types or (kind == "integer" and "number" in types)
    return value if fits else to_json(text)


def _properties(root: Schema) -> dict[str, Any]:
    """Return a schema's properties, with those that are only named as required."""
    top = schemas.followed(root, root)
    properties, required = (
        (top.get("properties"), top.get("required")) if isinstance(top, dict) else ({}, [])
    )
    properties = dict(properties) if isinstance(properties, dict) else {}
    for name in required if isinstance(required, list) else []:
        properties.setdefault(str(name), top.get("additionalProperties", {}))
    return properties


def _parameters(tool: Tool, rules: LarkRules) -> str:
    root = schemas.checked(tool.parameters or {"properties": {}}, tool.field)
    top = schemas.followed(root, root)
    top = top if isinstance(top, dict) else {}
    if tool.strict and (others := schemas.keywords(top) - _ROOT_KEYWORDS):
        raise bad_field(
            tool.field,
            f"has {min(others)[:64]} at the top of its schema, which this model's "
            "form of calls cannot enforce; list the arguments under properties, or turn strict off",
        )
    properties, required = _properties(root), top.get("required")
    if not properties and "properties" not in top and not tool.strict:
        return _any_parameters(rules)
    parts = []
    for key, schema in properties.items():
        if not _KEY.fullmatch(key):
            raise bad_field(
                tool.field,
                "has a property whose name is empty or holds <, > or a line break, "
                "which this model's form of calls cannot spell; rename it",
            )
        if (text := _bare_text(schema, root)) is not None:
            value = rules.lexeme(f"({text}) {_AFTER_VALUE}")
        else:
            own = schemas.standalone(
                schema if isinstance(schema, dict) else {"allOf": [schema]}, root
            )
            value = f"{rules.rule(schemas.to_lark(own, lenient=not tool.strict))} {_AFTER_VALUE}"
        head = literal(f"{_PARAMETER}{key}>\n")
        needed = isinstance(required, list) and key in required
        parts.append(f"({head} {value})" + ("" if needed else "?"))
    return " ".join(parts)


def _any_parameters(rules: LarkRules) -> str:
    value = f"{without(_PARAMETER_END)} {_AFTER_VALUE}"
    return rules.lexeme(f'{literal(_PARAMETER)} /{_KEY.pattern}/ ">\\n" {value}') + "*"


def _bare_text(schema: Any, root: Schema) -> str | None:
    """Return the lexeme for a string without quotes, which may be optional.

    Under a grammar all other values are JSON, also the strings that no such lexeme can describe.
    """
    schema = schemas.followed(schema, root)
    if not isinstance(schema, dict):
        return None
    options = schema.get("anyOf")
    if schemas.keywords(schema) == {"anyOf"} and isinstance(options, list):
        others = [each for each in options if each != {"type": "null"}]
        if len(others) != 1:
            return None
        own = schemas.followed(others[0], root)
    else:
        own = schema
    types = schemas.types(schema, root)
    if not isinstance(own, dict) or types - {"null"} != {"string"}:
        return None
    narrowing = schemas.keywords(own) - {"type"}
    min_length, words = own.get("minLength", 0), own.get("enum")
    if narrowing == {"enum"} and isinstance(words, list) and words:
        if not all(isinstance(word, str) and word and _PARAMETER_END not in word for word in words):
            return None
        if "null" in types and (own is schema or {"null", "None"} & {w.strip() for w in words}):
            return None
        text = " | ".join(map(literal, words))
    elif narrowing <= {"minLength"} and min_length in (0, 1):
        # Counting characters while looking out for the tag takes more fuel than a mask may use.
        text = without(_PARAMETER_END, "/(?s:.+)/" if min_length else "/(?s:.*)/")
    else:
        return None
    return f'{text} | "null"' if "null" in types else text
