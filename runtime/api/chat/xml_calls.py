"""Calls in the XML form of Qwen3.5. Values are bare text, so the tool's schema types them.

<tool_call>
<function=NAME>
<parameter=KEY>
VALUE
</parameter>
</function>
</tool_call>
"""

from collections.abc import Container

from runtime.api.chat import json_reader, xml_text
from runtime.api.chat.call_format import CallGrammar, Emit, ToolCallFormat, skip_closers
from runtime.api.chat.events import Arguments, CallEnd, CallStart
from runtime.api.chat.scanner import MalformedText, Reading, Scanner, Sink
from runtime.api.chat.template import CALL, CALL_END, to_json
from runtime.api.chat.tools import NAME, ToolSet
from runtime.api.chat.xml_grammar import XmlParameters, any_parameters
from runtime.api.chat.xml_text import FUNCTION, FUNCTION_END, PARAMETER, PARAMETER_END
from runtime.api.chat.xml_values import ArgumentTypes
from runtime.api.grammar.lark import LarkRules, literal


class XmlCallFormat(ToolCallFormat):
    """Parses and constrains tool calls in the XML form of Qwen3.5."""

    tags = (CALL, CALL_END)
    openers = (CALL, FUNCTION)

    def __init__(self, tool_set: ToolSet) -> None:
        super().__init__(tool_set)
        enforced = filter(tool_set.enforces, tool_set.callable)
        self._enforced = {tool.name: XmlParameters(tool) for tool in enforced}
        self._types: dict[str, ArgumentTypes] = {}

    def read(self, scanner: Scanner, emit: Emit) -> Reading[None]:
        tagged = yield from scanner.take(CALL)
        yield from scanner.spaces()
        yield from scanner.expect(FUNCTION)
        if not NAME.fullmatch(name := (yield from _key(scanner))):
            raise MalformedText
        yield from scanner.spaces()
        if not tagged and not (
            name in self.tools and (yield from scanner.sees_any((PARAMETER, FUNCTION_END)))
        ):
            raise MalformedText
        emit(CallStart(name))
        quoted = self._enforced[name].quoted if name in self._enforced else set()
        types = self._types_of(name)
        call = _Call(types, self.tools, quoted, self.mends, lambda text: emit(Arguments(text)))
        yield from call.read(scanner)
        emit(CallEnd(whole=True))
        yield from skip_closers(scanner, CALL_END)

    def grammar(self, rules: LarkRules, beside_text: bool) -> CallGrammar:
        options = []
        for tool in self.tool_set.callable:
            enforced = self._enforced.get(tool.name)
            parameters = enforced.rule(rules) if enforced else any_parameters(rules)
            options.append(f"{literal(tool.name + '>' + chr(10))} {parameters}")
        call = rules.rule(f'({" | ".join(options)}) "\\n" {rules.tag(CALL_END)}')
        opening = f'"\\n" {literal(FUNCTION)}'
        calls = rules.rule(self.repeated(call, f'"\\n" {rules.tag(CALL)} {opening}'))
        return CallGrammar(
            {CALL: f"{opening} {calls}"} | ({FUNCTION: calls} if beside_text else {})
        )

    def _types_of(self, name: str) -> ArgumentTypes:
        if name not in self.tools:
            return ArgumentTypes({})
        if name not in self._types:
            self._types[name] = ArgumentTypes(self.tools[name].parameters or {})
        return self._types[name]


class _Call:
    """Reads the parameters of one call, and passes them on as a JSON object."""

    def __init__(
        self, types: ArgumentTypes, tools: Container[str], quoted: set[str], mends: bool, sink: Sink
    ) -> None:
        """A grammar has the values of the `quoted` keys written as JSON."""
        self._types = types
        self._tools = tools
        self._quoted = quoted
        self._mends = mends
        self._sink = sink
        self._given: dict[str, str] = {}
        self._deferred: list[str] = []  # keys whose type shows only with all the values
        self._comma = ""

    def read(self, scanner: Scanner) -> Reading[None]:
        self._sink("{")
        while (yield from scanner.take(PARAMETER)):
            key = yield from _key(scanner)
            if key not in self._types.names and (bare := key.strip("\"' ")) in self._types.names:
                key = bare
            yield from self._parameter(scanner, key)
            yield from scanner.spaces()
        closed = yield from scanner.take(FUNCTION_END)
        yield from scanner.spaces()
        ends = (CALL_END, CALL, FUNCTION) if self._given else (CALL_END,)
        if not closed and not (yield from scanner.sees_any(ends)):
            raise MalformedText
        if (yield from scanner.sees_any((PARAMETER, PARAMETER_END))) or self._is_damaged(closed):
            raise MalformedText
        for key in self._deferred:
            self._start(key)
            self._sink(self._types.typed(key, self._given[key], self._given))
        self._sink("}")

    def _parameter(self, scanner: Scanner, key: str) -> Reading[None]:
        earlier, pieces = self._given.get(key), list[str]()
        streams = earlier is None and key not in self._quoted and self._types.is_text(key)

        def sink(text: str) -> None:
            pieces.append(text)
            if streams:
                self._sink(to_json(text)[1:-1])

        def is_due(name: str) -> bool:
            return name != key and name not in self._given and self._types.expects(name)

        if streams:
            self._start(key, '"')
        if self._mends:
            yield from xml_text.read(scanner, sink, xml_text.NextMarkup(key, is_due, self._tools))
        else:
            yield from xml_text.read_exact(scanner, sink)
        text = self._given[key] = "".join(pieces)
        if earlier is not None:
            if earlier != text:
                raise MalformedText
        elif streams:
            self._sink('"')
        elif key in self._quoted and (written := json_reader.whole(text)) is not None:
            self._start(key, written)
        elif self._types.depends_on_others(key):
            self._deferred.append(key)
        else:
            self._start(key, self._types.typed(key, text, {}))

    def _start(self, key: str, text: str = "") -> None:
        self._sink(f"{self._comma}{to_json(key)}: {text}")
        self._comma = ", "

    def _is_damaged(self, closed: bool) -> bool:
        """Whether a value has taken in markup. `closed` says that `</function>` has followed."""
        missing = self._types.names - self._given.keys()
        incomplete = bool(missing & self._types.required)
        return self._mends and any(
            xml_text.holds_damage(text, missing, incomplete)
            or (not closed and text.rstrip().endswith((FUNCTION_END, CALL_END)))
            for text in self._given.values()
        )


def _key(scanner: Scanner) -> Reading[str]:
    key = yield from scanner.run(xml_text.KEY)
    yield from scanner.expect(">")
    return key
