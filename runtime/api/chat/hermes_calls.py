from collections.abc import Callable

from runtime.api.chat import json_reader
from runtime.api.chat.events import Arguments, CallStart, Event
from runtime.api.chat.scanner import MalformedText, Reading, Scanner
from runtime.api.chat.template import to_json
from runtime.api.chat.tools import NAME, Tool, ToolSet
from runtime.api.grammar import schemas
from runtime.api.grammar.lark import LarkRules, literal


class HermesCallFormat:
    """Parses and constrains Hermes tool calls: `{"name": ..., "arguments": {...}}`."""

    def __init__(self, tool_set: ToolSet) -> None:
        self._tool_set = tool_set

    def read(self, scanner: Scanner, emit: Callable[[Event], None]) -> Reading[str]:
        name = arguments = None
        yield from scanner.expect("{")
        while name is None or arguments is None:
            yield from scanner.spaces()
            key = yield from json_reader.string(scanner)
            yield from scanner.spaces()
            yield from scanner.expect(":")
            yield from scanner.spaces()
            if key == "name" and name is None:
                if not NAME.fullmatch(name := (yield from json_reader.string(scanner))):
                    raise MalformedText
            elif key not in ("arguments", "parameters") or arguments is not None:
                raise MalformedText
            elif name is not None and (yield from scanner.sees("{")):
                emit(CallStart(name))
                yield from json_reader.value(scanner, lambda text: emit(Arguments(text)))
                return "}"
            else:
                arguments = yield from _held_arguments(scanner)
            yield from scanner.spaces()
            if name is not None and arguments is None and (yield from scanner.sees("}")):
                arguments = "{}"
            elif name is None or arguments is None:
                yield from scanner.expect(",")
        emit(CallStart(name))
        emit(Arguments(arguments))
        return "}"

    def rule(self, tool: Tool, rules: LarkRules) -> str:
        enforced = self._tool_set.enforces(tool)
        schema = tool.arguments_schema() if enforced else {"type": "object"}
        arguments = rules.rule(schemas.to_lark(schema, lenient=not tool.strict))
        head = f'{{"name": {to_json(tool.name)}, "arguments": '
        return f'{literal(head)} {arguments} "}}"'


def _held_arguments(scanner: Scanner) -> Reading[str]:
    """Read arguments that come before the name, or as a string that holds their JSON."""
    if (yield from scanner.sees('"')):
        text = json_reader.whole((yield from json_reader.string(scanner)))
    else:
        pieces: list[str] = []
        yield from json_reader.value(scanner, pieces.append)
        text = "".join(pieces)
    if text is None or not text.startswith("{"):
        raise MalformedText
    return text
