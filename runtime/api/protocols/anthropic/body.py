from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from runtime.api.chat.effort import Effort
from runtime.api.chat.tools import Tool, ToolChoice, ToolSet
from runtime.api.errors import bad_field
from runtime.api.frontend import Frontend
from runtime.api.generation import CallReply
from runtime.api.grammar.constraints import json_constraint
from runtime.api.protocols.anthropic import blocks
from runtime.api.protocols.anthropic.formatter import MessagesFormatter
from runtime.api.protocols.chat_request import AgentBody, ChatInput
from runtime.api.protocols.content import Parts, read
from runtime.api.protocols.history import MAX_MESSAGES, HistoryBuilder
from runtime.api.protocols.thinking import thinking_variables
from runtime.api.request import MAX_STOPS, ChatPrompt, GenerationRequest, Stop, TokenLimit


class _Choice(Struct, frozen=True):
    """Anthropic's `tool_choice` object."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool | None = None


class _Format(Struct, frozen=True):
    """The JSON schema that an Anthropic request wants its reply to match."""

    type: Literal["json_schema"]
    schema: dict[str, Any]


class _OutputConfig(Struct, frozen=True):
    """Anthropic's `output_config` object."""

    format: _Format | None = None
    effort: Effort | None = None


class MessagesBody(AgentBody, frozen=True, kw_only=True):
    """The body of `POST /v1/messages`, Anthropic's Messages API."""

    messages: Annotated[list[blocks.Message], Meta(min_length=1, max_length=MAX_MESSAGES)]
    max_tokens: TokenLimit | None = None
    system: Parts = ""
    stop_sequences: Annotated[list[Stop], Meta(max_length=MAX_STOPS)] = []  # noqa: RUF012
    tools: list[blocks.MessagesTool] = []  # noqa: RUF012
    tool_choice: _Choice = _Choice()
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
        if (system := read(self.system, "system")).text:
            history.say("system", system)
        blocks.add_messages(history, self.messages)
        if history.last_role is None:
            raise bad_field("messages", "has no content; add some")
        continues = history.last_role == "assistant"
        variables = thinking_variables(self)
        # Here an effort says how hard to reason, and never whether.
        if effort := blocks.latest_effort(self.messages) or self.output_config.effort:
            variables["reasoning_effort"] = effort
        chat = self.chat(history.finish(continues), variables)
        wanted = self.output_config.format or self.output_format
        field = "output_config.format" if self.output_config.format else "output_format"
        constraint = json_constraint(wanted.schema, f"{field}.schema") if wanted else None
        constraint = self.constraint(other=constraint)
        return ChatInput(chat, self._tool_set(), constraint, continues, off_by_default=True)

    def requests(self, frontend: Frontend) -> list[GenerationRequest]:
        def request(chat: ChatPrompt) -> GenerationRequest:
            return self.request(chat, self.max_tokens, "messages", self.stop_sequences)

        return self.chat_input().requests(frontend, request)

    def formatter(self, frontend: Frontend, reply: CallReply) -> MessagesFormatter:
        return MessagesFormatter(frontend.facts.model_name, reply)

    def _tool_set(self) -> ToolSet:
        for at, each in enumerate(self.tools):
            if each.type == "function":
                remedy = "give it a name and an input_schema, and no type"
                raise bad_field(f"tools[{at}]", f"is in OpenAI's form; {remedy}")
        # The other types are tools that Anthropic runs, or that only its models know.
        tools = tuple(
            Tool(each.name, each.description, each.input_schema, bool(each.strict), field)
            for each, field in blocks.changed_tools(self.tools, self.messages)
            if each.type in (None, "custom")
        )
        choice = self.tool_choice
        if choice.type == "tool":
            return ToolSet(tools, ToolChoice("required", (choice.name,), parallel=False))
        mode: Any = "required" if choice.type == "any" else choice.type
        return ToolSet(tools, ToolChoice(mode, None, not choice.disable_parallel_tool_use))
