"""Chat messages as clients send them, and as chat templates expect them."""

import json
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from runtime.api.body import load
from runtime.api.chat.template import Message
from runtime.api.errors import bad_field, missing
from runtime.api.request import ChatPrompt

MAX_MESSAGES = 8192

# Clients know these as options of `apply_chat_template`. As variables they would do nothing.
_NOT_VARIABLES = ("messages", "chat_template", "continue_final_message")
_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")


class Part(Struct, frozen=True):
    """One part of a message's `content` list. Only text parts are supported."""

    type: str
    text: str | None = None


class CalledFunction(Struct, frozen=True):
    """The name and arguments of a tool call in OpenAI's chat history."""

    name: str
    arguments: str | dict[str, Any] | None = None


class ToolCall(Struct, frozen=True):
    """One entry of an assistant message's `tool_calls` in OpenAI's chat history."""

    function: CalledFunction
    id: str | None = None


class ChatMessage(Struct, frozen=True):
    """One entry of OpenAI's `messages`."""

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Part] | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: None = None


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]


def to_chat(messages: list[ChatMessage], variables: dict[str, Any]) -> ChatPrompt:
    plain = [_message(each, f"messages[{at}]") for at, each in enumerate(messages)]
    return ChatPrompt(plain, checked_variables(variables))


def checked_variables(variables: dict[str, Any]) -> dict[str, Any]:
    for name in _NOT_VARIABLES:
        if name in variables:
            field = f"chat_template_kwargs.{name}"
            raise bad_field(field, "cannot be set; remove it")
    return variables


def _message(message: ChatMessage, field: str) -> Message:
    if message.content is None and message.role != "assistant":
        raise missing(f"{field}.content")
    if message.tool_calls and message.role != "assistant":
        field += ".tool_calls"
        raise bad_field(field, "belongs in an assistant's message; remove it")
    calls = [
        tool_call(call.id, call.function.name, call.function.arguments)
        for call in message.tool_calls or ()
    ]
    # Templates test whether a key is there, so absent fields stay absent.
    fields = {
        "role": "system" if message.role == "developer" else message.role,
        "content": text_of(message.content, f"{field}.content"),
        "name": message.name,
        "reasoning_content": message.reasoning_content or message.reasoning,
        "tool_call_id": message.tool_call_id,
        "tool_calls": calls or None,
    }
    return {key: value for key, value in fields.items() if value is not None}


def text_of(content: str | Sequence[Part] | None, field: str) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    return "\n".join(part_text(part, f"{field}[{at}]") for at, part in enumerate(content))


def part_text(part: Part, field: str) -> str:
    if part.type not in _TEXT_PARTS or part.text is None:
        raise bad_field(
            field,
            f"is not text but has the type {part.type[:64]!r}; images and other media are "
            'not supported, so send only {"type": "text", "text": ...} parts',
        )
    return part.text


def tool_call(id: str | None, name: str, arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """Write a tool call as templates want it, with the arguments as an object."""
    if isinstance(arguments, str):
        arguments = _arguments(arguments)
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments or {}}}


def _arguments(text: str) -> dict[str, Any]:
    """Parse arguments leniently. Clients send back bad calls, and a 400 would end their session."""
    try:
        value = load(text.encode() or b"{}")
        json.dumps(value, ensure_ascii=False).encode()  # finds lone surrogates
    except (ValueError, RecursionError):
        value = None
    return value if isinstance(value, dict) else {"malformed_arguments": text}


class HistoryBuilder:
    """Gathers Responses items or Anthropic blocks into the messages that chat templates expect."""

    def __init__(self) -> None:
        self.messages: list[Message] = []

    def say(self, role: str, text: str) -> None:
        if role == "assistant":
            self._extend("content", text)
        else:
            self.messages.append({"role": role, "content": text})

    def reason(self, text: str) -> None:
        if text:
            self._extend("reasoning_content", text)

    def call(self, id: str | None, name: str, arguments: str | dict[str, Any] | None) -> None:
        self._assistant().setdefault("tool_calls", []).append(tool_call(id, name, arguments))

    def result(self, id: str | None, text: str) -> None:
        self.messages.append({"role": "tool", "content": text, "tool_call_id": id})

    def _assistant(self) -> Message:
        """Return the open assistant message: all it does between others' messages is one turn."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]

    def _extend(self, key: str, text: str) -> None:
        message = self._assistant()
        message[key] = "\n".join(filter(None, (message.get(key), text)))
