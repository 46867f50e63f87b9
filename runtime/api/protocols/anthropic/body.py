from itertools import groupby
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from runtime.api.chat.tools import Tool, ToolChoice, ToolSet
from runtime.api.errors import bad_field, missing
from runtime.api.frontend import Frontend
from runtime.api.generation import CallReply
from runtime.api.grammar.constraints import json_constraint
from runtime.api.protocols.anthropic.formatter import MessagesFormatter
from runtime.api.protocols.chat_request import AgentBody, ChatInput
from runtime.api.protocols.messages import MAX_MESSAGES, HistoryBuilder, Part, part_text, text_of
from runtime.api.request import MAX_STOPS, ChatPrompt, GenerationRequest, Stop

# Claude Code starts its system prompt with such a block. It differs from request to request, so
# with it no prefix would ever be found in the cache.
_BILLING = "x-anthropic-billing-header:"
_MAX_BLOCKS = 1024  # of one message


class _Block(Part, frozen=True):
    """One block of an Anthropic message: text, thinking, a tool call or its result."""

    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | list[Part] | None = None
    is_error: bool | None = None


class _Message(Struct, frozen=True):
    """One entry of Anthropic's `messages`."""

    role: Literal["user", "assistant", "system"]
    content: str | Annotated[list[_Block], Meta(max_length=_MAX_BLOCKS)]


class _Tool(Struct, frozen=True):
    """One entry of Anthropic's `tools`."""

    type: str | None = None
    name: str = ""
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None


class _Choice(Struct, frozen=True):
    """Anthropic's `tool_choice` object."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct, frozen=True):
    """Anthropic's `thinking` object, which turns reasoning on or off."""

    type: str = "disabled"


class _Format(Struct, frozen=True):
    """The JSON schema that an Anthropic request wants its reply to match."""

    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct, frozen=True):
    """Anthropic's `output_config` object."""

    format: _Format | None = None


class MessagesBody(AgentBody, frozen=True, kw_only=True):
    """The body of `POST /v1/messages`, Anthropic's Messages API."""

    messages: Annotated[list[_Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    system: str | list[Part] = ""
    stop_sequences: Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = []  # noqa: RUF012
    tools: list[_Tool] = []  # noqa: RUF012
    tool_choice: _Choice = _Choice()
    thinking: _Thinking = _Thinking()
    output_config: _OutputConfig = _OutputConfig()
    output_format: _Format | None = None
    # Hints to Anthropic's own service.
    cache_control: Any = None
    context_management: Any = None
    diagnostics: Any = None
    inference_geo: Any = None
    speed: Any = None

    def chat_input(self) -> ChatInput:
        history = HistoryBuilder()
        if system := self._system():
            history.say("system", system)
        for at, message in enumerate(self.messages):
            _add(history, message, f"messages[{at}].content")
        if not history.messages:
            raise bad_field("messages", "has no content; add some")
        chat = self.chat(history.messages, {"enable_thinking": self.thinking.type != "disabled"})
        wanted = self.output_config.format or self.output_format
        field = "output_config.format" if self.output_config.format else "output_format"
        constraint = json_constraint(wanted.schema, f"{field}.schema") if wanted else None
        continues = history.messages[-1]["role"] == "assistant"
        return ChatInput(chat, self._tool_set(), self.constraint(other=constraint), continues)

    def requests(self, frontend: Frontend) -> list[GenerationRequest]:
        def request(chat: ChatPrompt) -> GenerationRequest:
            return self.request(chat, self.max_tokens, "messages", self.stop_sequences)

        return self.chat_input().requests(frontend, request)

    def formatter(self, frontend: Frontend, reply: CallReply) -> MessagesFormatter:
        return MessagesFormatter(frontend.facts.model_name, reply)

    def _system(self) -> str:
        if isinstance(self.system, str):
            return self.system
        texts = [part_text(part, f"system[{at}]") for at, part in enumerate(self.system)]
        return "\n".join(text for text in texts if "\n" in text or not text.startswith(_BILLING))

    def _tool_set(self) -> ToolSet:
        for at, each in enumerate(self.tools):
            if each.type == "function":
                remedy = "give it a name and an input_schema, and no type"
                raise bad_field(f"tools[{at}]", f"is in OpenAI's form; {remedy}")
        # The other types are tools that Anthropic runs, or that only its models know.
        tools = tuple(
            Tool(each.name, each.description, each.input_schema, bool(each.strict), f"tools[{at}]")
            for at, each in enumerate(self.tools)
            if each.type in (None, "custom")
        )
        choice = self.tool_choice
        if choice.type == "tool":
            return ToolSet(tools, ToolChoice("required", (choice.name,), parallel=False))
        mode: Any = "required" if choice.type == "any" else choice.type
        return ToolSet(tools, ToolChoice(mode, None, not choice.disable_parallel_tool_use))


def _add(history: HistoryBuilder, message: _Message, field: str) -> None:
    if isinstance(message.content, str):
        return history.say(message.role, message.content)
    places = ((f"{field}[{at}]", block) for at, block in enumerate(message.content))
    for kind, run in groupby(places, lambda each: each[1].type):
        if kind == "tool_result" and message.role == "user":
            for place, block in run:
                text = text_of(block.content, f"{place}.content")
                history.result(block.tool_use_id, f"Error: {text}" if block.is_error else text)
        elif kind == "tool_use" and message.role == "assistant":
            for place, block in run:
                if block.name is None:
                    raise missing(f"{place}.name")
                history.call(block.id, block.name, block.input)
        elif kind in ("thinking", "redacted_thinking") and message.role == "assistant":
            history.reason("\n".join(block.thinking for _, block in run if block.thinking))
        else:
            history.say(message.role, "\n".join(part_text(block, place) for place, block in run))
