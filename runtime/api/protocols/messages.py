"""The `messages` of OpenAI's chat, which /tokenize takes too."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from runtime.api.errors import bad_field, missing
from runtime.api.protocols.content import (
    ContentPart,
    Parts,
    joined,
    left_out,
    plain,
    read,
    read_part,
)
from runtime.api.protocols.history import MAX_MESSAGES, HistoryBuilder
from runtime.api.request import ChatPrompt

FREE_TEXT = "input"  # the one argument that stands for a custom tool's text

# Clients know these as options of `apply_chat_template`. As variables they would do nothing.
_NOT_VARIABLES = ("messages", "chat_template", "continue_final_message")
_THOUGHTS = ("thinking", "redacted_thinking", "reasoning")


class CalledFunction(Struct, frozen=True):
    """The name and arguments of a tool call in OpenAI's chat history."""

    name: str
    arguments: str | dict[str, Any] | None = None


class CalledCustomTool(Struct, frozen=True):
    """The name and text of a call to a custom tool in OpenAI's chat history."""

    name: str
    input: str = ""


class ToolCall(Struct, frozen=True):
    """One entry of an assistant message's `tool_calls` in OpenAI's chat history."""

    function: CalledFunction | None = None
    custom: CalledCustomTool | None = None
    id: str | None = None


class ChatMessage(Struct, frozen=True):
    """One entry of OpenAI's `messages`."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Parts | None = None
    name: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None  # vLLM's name for it
    thinking_blocks: list[ContentPart] | None = None  # LiteLLM's
    reasoning_details: list[ContentPart] | None = None  # OpenRouter's
    refusal: str | None = None
    audio: Any = None
    tool_calls: list[ToolCall] | None = None
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None


Messages = Annotated[list[ChatMessage], Meta(min_length=1, max_length=MAX_MESSAGES)]


def to_chat(
    messages: list[ChatMessage], variables: dict[str, Any], continues: bool = False
) -> ChatPrompt:
    history = HistoryBuilder()
    for at, message in enumerate(messages):
        _add(history, message, f"messages[{at}]")
    if history.last_role is None:
        raise bad_field("messages", "has no content; add some")
    return ChatPrompt(history.finish(continues), checked_variables(variables))


def checked_variables(variables: dict[str, Any]) -> dict[str, Any]:
    for name in _NOT_VARIABLES:
        if name in variables:
            field = f"chat_template_kwargs.{name}"
            raise bad_field(field, "cannot be set; remove it")
    return variables


def _add(history: HistoryBuilder, message: ChatMessage, field: str) -> None:
    if message.role == "assistant":
        return _add_answer(history, message, field)
    if message.tool_calls:
        raise bad_field(f"{field}.tool_calls", "belongs in an assistant's message; remove it")
    content = read(message.content, f"{field}.content")
    if message.role in ("tool", "function"):
        history.result(message.tool_call_id, content.text, message.name)
    elif message.content is None:
        raise missing(f"{field}.content")
    else:
        history.say(message.role, content, name=message.name)


def _add_answer(history: HistoryBuilder, message: ChatMessage, field: str) -> None:
    parts = [message.content] if isinstance(message.content, str) else message.content or []
    thoughts, said = [], []
    for at, part in enumerate(parts):
        if isinstance(part, ContentPart) and part.type in _THOUGHTS:
            thoughts.append(part)
        else:
            said.append(read_part(part, f"{field}.content[{at}]"))
    text = joined(said).text or message.refusal or (left_out("audio") if message.audio else "")
    history.begin_answer(name=message.name)
    history.say("assistant", plain(text))
    # Gateways send the same reasoning under several names.
    lists = thoughts, message.thinking_blocks, message.reasoning_details
    spellings = message.reasoning_content, message.reasoning, *map(reasoning_of, lists)
    history.reason(next(filter(None, spellings), ""))
    for at, call in enumerate(message.tool_calls or ()):
        if call.function is not None:
            history.call(call.id, call.function.name, call.function.arguments)
        elif call.custom is not None:
            history.call(call.id, call.custom.name, {FREE_TEXT: call.custom.input})
        else:
            raise missing(f"{field}.tool_calls[{at}].function")
    if message.function_call is not None and not message.tool_calls:
        history.call(None, message.function_call.name, message.function_call.arguments)


def reasoning_of(parts: list[ContentPart] | None) -> str:
    texts = (part.thinking or part.text for part in parts or ())
    return "\n".join(text for text in texts if text and isinstance(text, str))
