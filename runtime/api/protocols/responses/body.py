from functools import partial
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, structs

from runtime.api.chat.tools import Tool, ToolSet
from runtime.api.errors import ApiError, bad_field
from runtime.api.frontend import Frontend
from runtime.api.generation import CallReply
from runtime.api.protocols.chat_request import AgentBody, ChatInput
from runtime.api.protocols.content import plain
from runtime.api.protocols.history import MAX_MESSAGES, HistoryBuilder
from runtime.api.protocols.responses import tools as responses_tools
from runtime.api.protocols.responses.formatter import ResponsesFormatter
from runtime.api.protocols.responses.items import Item, TextOptions, add_item
from runtime.api.protocols.responses.store import ResponseStore
from runtime.api.protocols.responses.tools import (
    ResponsesTool,
    ResponsesToolChoice,
    ToolName,
    ToolUpdate,
)
from runtime.api.protocols.thinking import thinking_variables
from runtime.api.request import GenerationRequest, TokenLimit


class ResponsesBody(AgentBody, frozen=True, kw_only=True):
    """The body of OpenAI's `POST /v1/responses`."""

    input: str | Annotated[list[Item], Meta(max_length=MAX_MESSAGES)] = ""
    instructions: str | None = None
    max_output_tokens: TokenLimit | None = None
    tools: list[ResponsesTool] = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | ResponsesToolChoice = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    include: list[str] = []  # noqa: RUF012
    metadata: dict[str, Any] = {}  # noqa: RUF012
    previous_response_id: str | None = None
    store: bool = True
    # Rejected, with a remedy, unless they ask for nothing.
    background: bool = False
    top_logprobs: int = 0
    # Hints to OpenAI's own service. An overlong input is an error whatever they say.
    client_metadata: Any = None
    context_management: Any = None
    max_tool_calls: Any = None
    stream_options: Any = None
    truncation: Any = None

    @property
    def items(self) -> list[Item]:
        if isinstance(self.input, list):
            return self.input
        return [Item(role="user", content=self.input)] if self.input else []

    def recalled_bytes(self, frontend: Frontend) -> int:
        store = ResponseStore(frontend, self.cache_salt)
        return store.recalled_bytes(self.previous_response_id, self.items)

    def resolved(self, frontend: Frontend) -> "ResponsesBody":
        store = ResponseStore(frontend, self.cache_salt)
        return structs.replace(self, input=store.resolved(self.previous_response_id, self.items))

    def chat_input(self) -> ChatInput:
        self._reject_unsupported()
        history, effort, wanted = HistoryBuilder(), None, self.text.format
        if self.instructions:
            history.say("system", plain(self.instructions))
        for at, item in enumerate(self.items):
            add_item(history, item, f"input[{at}]")
            effort = (item.reasoning and item.reasoning.effort) or effort
            wanted = (isinstance(item.text, TextOptions) and item.text.format) or wanted
        if not self.input or history.last_role is None:
            raise bad_field("input", "is missing or empty; send a text or messages")
        chat = self.chat(history.finish(), thinking_variables(self, effort))
        tools = tuple(tool for tool, _ in self._offered())
        choice = responses_tools.tool_choice(self.tool_choice, self.parallel_tool_calls)
        constraint = self.constraint(other=wanted.constraint() if wanted else None)
        return ChatInput(chat, ToolSet(tools, choice), constraint)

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
            "previous_response_id": self.previous_response_id,
            "store": self.store,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tool_choice": self.tool_choice,
            "tools": [
                each for each in self.tools if each.type in ("function", "custom", "namespace")
            ],
        }
        origins = {tool.name: origin for tool, origin in self._offered()}
        store = ResponseStore(frontend, self.cache_salt) if self.store else None
        seals = "reasoning.encrypted_content" in self.include
        fields = msgspec.to_builtins(echoed)
        return ResponsesFormatter(fields, origins, reply, store, self.items, seals)

    def _offered(self) -> list[tuple[Tool, ToolName]]:
        updates = (
            (
                ToolUpdate(add=item.tools) if isinstance(item.tools, list) else item.tools,
                f"input[{at}].tools",
            )
            for at, item in enumerate(self.items)
            if item.tools and item.type != "mcp_list_tools"
        )
        return responses_tools.offered(self.tools, updates)

    def _reject_unsupported(self) -> None:
        last = self.items[-1].type if self.items else None
        logprobs = "use /v1/chat/completions for logprobs"
        for field, asked, remedy in (
            ("input", last == "compaction_trigger", "have the model write a summary instead"),
            ("background", self.background, "stream the reply instead"),
            ("top_logprobs", self.top_logprobs, logprobs),
            ("include", "message.output_text.logprobs" in self.include, logprobs),
        ):
            if asked:
                message = f"{field} asks for what this route does not support; {remedy}"
                raise ApiError(message, field, code="unsupported_parameter")
