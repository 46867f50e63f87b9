"""What the parser and the grammar of a reply need to know of a model's form of tool calls."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

from runtime.api.chat.events import Event
from runtime.api.chat.scanner import MalformedText, Reading, Scanner
from runtime.api.chat.tools import ToolSet
from runtime.api.grammar.lark import LarkRules

Emit = Callable[[Event], None]


class CallGrammar(NamedTuple):
    """The Lark rules for all the tool calls of a reply."""

    after: Mapping[str, str]  # by opening tag, what follows it
    leading: str = ""  # calls without a tag, as the whole answer
    reserved: str = ""  # a lexeme: an answer that starts so would be read as such a call


class ToolCallFormat(ABC):
    """Parses and constrains one form of tool calls, for the tools of one request."""

    tags: ClassVar[tuple[str, ...]]  # its markup that a model may have as tokens
    openers: tuple[str, ...]  # a call may start at these, anywhere
    untagged: tuple[str, ...] = ()  # and at these, but not in reasoning
    leaders: tuple[str, ...] = ()  # and at these, if they start the answer

    def __init__(self, tool_set: ToolSet) -> None:
        self.tool_set = tool_set
        self.tools = {tool.name: tool for tool in tool_set.tools}
        # Under a grammar no markup is missing, and what it took for text must not become a call.
        self.mends = tool_set.free

    @abstractmethod
    def read(self, scanner: Scanner, emit: Emit) -> Reading[None]:
        """Parse a call or a list of calls, with all markup, or raise `MalformedText`."""

    def read_untagged(self, scanner: Scanner, emit: Emit) -> Reading[None]:
        """Parse a call that starts at one of `untagged`, or raise `MalformedText`."""
        raise MalformedText

    @abstractmethod
    def grammar(self, rules: LarkRules, beside_text: bool) -> CallGrammar:
        """Write the rules. `beside_text` says that the reply may also be free text."""

    def repeated(self, call: str, separator: str) -> str:
        """Match as many calls as the request allows."""
        return f"{call} ({separator} {call})*" if self.tool_set.choice.parallel else call


def skip_closers(scanner: Scanner, *closers: str) -> Reading[None]:
    """Read the markup after a whole call. Any of it may be missing, or cut short."""
    for word in closers:
        yield from scanner.spaces()
        if not (yield from scanner.take(word)) and scanner.exhausted:
            yield from scanner.rest(lambda _: None)
