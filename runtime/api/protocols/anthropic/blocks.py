"""The messages of Anthropic's API, as a history."""

from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from runtime.api.chat.effort import Effort
from runtime.api.errors import missing
from runtime.api.protocols.content import ContentPart, joined, plain, read_any, read_part
from runtime.api.protocols.history import HistoryBuilder
from runtime.api.protocols.messages import reasoning_of

_MAX_BLOCKS = 1024  # of one message
_NOT_SPOKEN = ("tool_addition", "tool_removal", "mcp_tool_listing", "fallback")


class MessagesTool(Struct, frozen=True):
    """One entry of Anthropic's `tools`."""

    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class _ToolChange(Struct, frozen=True):
    """The tool that a block adds or removes: by its name, or with its definition."""

    name: str | None = None
    definition: MessagesTool | None = None


class _Block(ContentPart, frozen=True):
    """One block of an Anthropic message: text, media, thinking, a tool call or its result."""

    id: str | None = None
    name: str | None = None
    input: Any = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    tool: _ToolChange | None = None
    tool_changes: "list[_Block] | None" = None  # of a compaction


class _TurnConfig(Struct, frozen=True):
    """The `output_config` of a system message."""

    effort: Effort | None = None


class Message(Struct, frozen=True):
    """One entry of Anthropic's `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Block], Meta(max_length=_MAX_BLOCKS)] | None = None
    clear_at: str | None = None
    output_config: _TurnConfig | None = None


def add_messages(history: HistoryBuilder, messages: list[Message]) -> None:
    newest = max((at for at, each in enumerate(messages) if each.role == "user"), default=0)
    for at, message in enumerate(messages):
        if message.content is None and message.role != "system":
            raise missing(f"messages[{at}].content")
        if message.clear_at != "next_user_message" or at >= newest:
            _add(history, message, f"messages[{at}].content")


def latest_effort(messages: list[Message]) -> Effort | None:
    efforts = (each.output_config.effort for each in reversed(messages) if each.output_config)
    return next(filter(None, efforts), None)


def changed_tools(
    tools: list[MessagesTool], messages: list[Message]
) -> list[tuple[MessagesTool, str]]:
    """Return the tools after the changes that the messages make, each with its field."""
    listed = [(tool, f"tools[{at}]") for at, tool in enumerate(tools)]
    defined: dict[str, tuple[MessagesTool, str]] = {}
    removed: set[str | None] = set()
    for at, message in enumerate(messages):
        blocks = message.content if isinstance(message.content, list) else []
        for block in (each for outer in blocks for each in outer.tool_changes or [outer]):
            if block.tool is None:
                continue
            name = block.tool.name
            if definition := block.tool.definition:
                defined[name := definition.name] = definition, f"messages[{at}]"
            (removed.add if block.type == "tool_removal" else removed.discard)(name)
    listed = [defined.pop(each[0].name, each) for each in listed]
    return [each for each in (*listed, *defined.values()) if each[0].name not in removed]


def _kind(block: _Block) -> str:
    """Classify a block. Those of Anthropic's own tools are calls and results like any other."""
    if block.type.endswith("tool_use"):
        return "call"
    if block.type.endswith("tool_result"):
        return "result"
    if block.type in ("thinking", "redacted_thinking"):
        return "thinking"
    return "summary" if block.type == "compaction" else "content"


def _add(history: HistoryBuilder, message: Message, field: str) -> None:
    if isinstance(message.content, str):
        return history.say(message.role, plain(message.content))
    places = [
        (f"{field}[{at}]", block)
        for at, block in enumerate(message.content or ())
        if block.type not in _NOT_SPOKEN
    ]
    for kind, run in groupby(places, lambda each: _kind(each[1])):
        if kind == "content":
            history.say(message.role, joined(read_part(block, place) for place, block in run))
        elif kind == "thinking":
            history.reason(reasoning_of([block for _, block in run]))
        else:
            for place, block in run:
                _add_block(history, kind, block, place)


def _add_block(history: HistoryBuilder, kind: str, block: _Block, field: str) -> None:
    if kind == "call":
        if block.name is None:
            raise missing(f"{field}.name")
        return history.call(block.id, block.name, block.input)
    text = read_any(block.content, f"{field}.content").text
    if kind == "result":
        history.result(block.tool_use_id, f"Error: {text}" if block.is_error else text)
    elif text:
        history.say("user", plain(f"A summary of the conversation so far:\n{text}"))
