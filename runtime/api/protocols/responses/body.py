from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from runtime.api.chat.tools import ToolSet
from runtime.api.errors import ApiError, bad_field, missing
from runtime.api.frontend import Frontend
from runtime.api.generation import CallReply
from runtime.api.grammar.constraints import ANY_OBJECT, Constraint, json_constraint
from runtime.api.protocols.chat_request import AgentBody, ChatInput, Effort, effort_variables
from runtime.api.protocols.messages import MAX_MESSAGES, HistoryBuilder, Part, text_of
from runtime.api.protocols.responses import tools as responses_tools
from runtime.api.protocols.responses.formatter import ResponsesFormatter
from runtime.api.protocols.responses.tools import FREE_TEXT, Choice, ResponsesTool
from runtime.api.request import GenerationRequest

_STATELESS = "nothing is stored here, so send the whole conversation as input"


class _Item(Struct, frozen=True):
    """One entry of the Responses API's `input`: a message, reasoning, a tool call or its output."""

    type: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | list[Part] | None = None
    summary: list[Part] | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | dict[str, Any] | None = None
    input: str | None = None
    output: str | list[Part] | None = None


class _Format(Struct, frozen=True):
    """The Responses API's `text.format` object, which constrains the reply."""

    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None


class _Text(Struct, frozen=True):
    """The Responses API's `text` object."""

    format: _Format | None = None


class _Reasoning(Struct, frozen=True):
    """The Responses API's `reasoning` object."""

    effort: Effort | None = None


class ResponsesBody(AgentBody, frozen=True, kw_only=True):
    """The body of OpenAI's `POST /v1/responses`. Nothing is stored, so it brings its history."""

    input: str | Annotated[list[_Item], Meta(max_length=MAX_MESSAGES)] = ""
    instructions: str | None = None
    max_output_tokens: Annotated[int, Meta(ge=1)] | None = None
    tools: list[ResponsesTool] = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | Choice = "auto"
    parallel_tool_calls: bool = True
    text: _Text = _Text()
    reasoning: _Reasoning = _Reasoning()
    include: list[str] = []  # noqa: RUF012
    metadata: dict[str, Any] = {}  # noqa: RUF012
    # Rejected, with a remedy, unless they ask for nothing.
    previous_response_id: str | None = None
    background: bool = False
    top_logprobs: int = 0
    # Hints to OpenAI's own service. An overlong input is an error whatever they say.
    client_metadata: Any = None
    context_management: Any = None
    max_tool_calls: Any = None
    stream_options: Any = None
    truncation: Any = None

    def chat_input(self) -> ChatInput:
        self._reject_unsupported()
        history = HistoryBuilder()
        items = (
            [_Item(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        )
        if self.instructions:
            history.say("system", self.instructions)
        for at, item in enumerate(items):
            _add(history, item, f"input[{at}]")
        if not self.input or not history.messages:
            raise bad_field("input", "is missing or empty; send a text or messages")
        chat = self.chat(history.messages, effort_variables(self.reasoning.effort))
        tools = tuple(tool for tool, _ in responses_tools.offered(self.tools))
        choice = responses_tools.tool_choice(self.tool_choice, self.parallel_tool_calls)
        return ChatInput(chat, ToolSet(tools, choice), self.constraint(other=self._format()))

    def requests(self, frontend: Frontend) -> list[GenerationRequest]:
        request = partial(self.request, max_tokens=self.max_output_tokens, field="input")
        return self.chat_input().requests(frontend, request)

    def formatter(self, frontend: Frontend, reply: CallReply) -> ResponsesFormatter:
        echoed = {
            "model": frontend.facts.model_name,
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tool_choice": self.tool_choice,
            "tools": [
                each for each in self.tools if each.type in ("function", "custom", "namespace")
            ],
        }
        origins = {tool.name: origin for tool, origin in responses_tools.offered(self.tools)}
        return ResponsesFormatter(msgspec.to_builtins(echoed), origins, reply)

    def _reject_unsupported(self) -> None:
        logprobs = "use /v1/chat/completions for logprobs"
        for field, asked, remedy in (
            ("previous_response_id", self.previous_response_id, _STATELESS),
            ("background", self.background, "stream the reply instead"),
            ("top_logprobs", self.top_logprobs, logprobs),
            ("include", "message.output_text.logprobs" in self.include, logprobs),
        ):
            if asked:
                message = f"{field} asks for what this route does not support; {remedy}"
                raise ApiError(message, field, code="unsupported_parameter")

    def _format(self) -> Constraint | None:
        wanted = self.text.format
        if wanted is None:
            return None
        if wanted.type == "json_schema":
            if wanted.schema is None:
                raise missing("text.format.schema")
            return json_constraint(wanted.schema, "text.format.schema")
        if wanted.schema is not None:
            problem = f"has a schema that {wanted.type} does not enforce"
            raise bad_field("text.format", f"{problem}; set its type to json_schema")
        return None if wanted.type == "text" else json_constraint(ANY_OBJECT, "text.format")


def _add(history: HistoryBuilder, item: _Item, field: str) -> None:
    match item.type:
        case "message" | None:
            if item.role is None or item.content is None:
                raise missing(f"{field}.role" if item.role is None else f"{field}.content")
            role = "system" if item.role == "developer" else item.role
            history.say(role, text_of(item.content, f"{field}.content"))
        case "reasoning":
            thoughts = text_of(item.content, f"{field}.content")
            history.reason(thoughts or text_of(item.summary, f"{field}.summary"))
        case "function_call" | "custom_tool_call":
            if item.name is None:
                raise missing(f"{field}.name")
            arguments = item.arguments if item.input is None else {FREE_TEXT: item.input}
            name = responses_tools.full_name(item.namespace, item.name)
            history.call(item.call_id, name, arguments)
        case "function_call_output" | "custom_tool_call_output":
            history.result(item.call_id, text_of(item.output, f"{field}.output"))
        case kind:
            remedy = _STATELESS if kind == "item_reference" else "remove it"
            raise bad_field(field, f"has the unsupported type {kind[:64]!r}; {remedy}")
