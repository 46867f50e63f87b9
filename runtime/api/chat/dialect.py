"""Chooses the parsers of reasoning and tool calls: by the chat template, unless a flag says."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Literal, Protocol

from runtime.api.chat.events import Event
from runtime.api.chat.hermes_calls import HermesCallFormat
from runtime.api.chat.scanner import Reading, Scanner
from runtime.api.chat.template import TAGS
from runtime.api.chat.tokenizer import Tokenizer
from runtime.api.chat.tools import Tool, ToolSet
from runtime.api.chat.xml_calls import XmlCallFormat
from runtime.api.facts import ServerFacts
from runtime.api.grammar.lark import LarkRules

# Where a reply starts: past any reasoning, free to open it, or inside it.
Thinking = Literal["never", "maybe", "open"]


class ToolCallFormat(Protocol):
    """Parses and constrains what a model writes between `<tool_call>` and `</tool_call>`."""

    def read(self, scanner: Scanner, emit: Callable[[Event], None]) -> Reading[str]:
        """Parse a call up to its arguments' end. Return the text due before the closing tag."""

    def rule(self, tool: Tool, rules: LarkRules) -> str:
        """Return the grammar rule of a call to one tool."""


_CALL_FORMS: Mapping[str, Callable[[ToolSet], ToolCallFormat] | None] = {
    **dict.fromkeys(("hermes", "qwen", "qwen25"), HermesCallFormat),
    **dict.fromkeys(("qwen3_coder", "qwen3_xml"), XmlCallFormat),
    "none": None,
}
_THINKING: Mapping[str, Thinking] = {
    "qwen3": "maybe",
    "qwen3-thinking": "open",
    "deepseek_r1": "open",
    "deepseek-r1": "open",
    "none": "never",
}


@dataclass(frozen=True)
class ChatDialect:
    """How the served model writes its reasoning and its tool calls."""

    calls: Callable[[ToolSet], ToolCallFormat] | None
    thinking: Thinking  # unless the prompt says otherwise
    tag_tokens: Mapping[str, int]  # the tags that are added tokens, and not plain text

    @classmethod
    def of(cls, tokenizer: Tokenizer, facts: ServerFacts) -> "ChatDialect":
        calls, reasoning = facts.tool_call_parser, facts.reasoning_parser
        template = tokenizer.template
        if calls == "auto":
            calls = "qwen3_xml" if template and template.call_form == "xml" else "hermes"
        if reasoning == "auto":
            reasoning = "qwen3" if template and template.reasons else "none"
        tags = {tag: tokenizer.added_tokens[tag] for tag in TAGS if tag in tokenizer.added_tokens}
        return cls(_CALL_FORMS[calls], _THINKING[reasoning], tags)
