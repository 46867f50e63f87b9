from typing import Any, ClassVar, Literal

from msgspec import Struct

from runtime.api.chat.effort import Effort
from runtime.api.chat.tools import Tool, ToolChoice, ToolSet
from runtime.api.errors import bad_field, missing
from runtime.api.frontend import Frontend
from runtime.api.generation import CallReply
from runtime.api.protocols.chat_request import ChatInput
from runtime.api.protocols.messages import Messages, to_chat
from runtime.api.protocols.openai.chat_formatter import ChatFormatter
from runtime.api.protocols.openai.common import OpenAIBody
from runtime.api.protocols.thinking import ReasoningOptions, Thinking, thinking_variables
from runtime.api.request import ChatPrompt, GenerationRequest, TopLogprobs


class _Function(Struct, frozen=True):
    """The definition of a function in OpenAI's chat `tools` or `tool_choice`."""

    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class _Tool(Struct, frozen=True):
    """One entry of OpenAI's chat `tools`."""

    function: _Function
    type: Literal["function"] = "function"


class _Allowed(Struct, frozen=True):
    """OpenAI's `tool_choice.allowed_tools` object, which narrows the callable tools."""

    mode: Literal["auto", "required"]
    tools: list[_Tool]


class _Choice(Struct, frozen=True):
    """OpenAI's chat `tool_choice` in its object form: one function, or a set of allowed ones."""

    function: _Function | None = None
    allowed_tools: _Allowed | None = None


class ChatBody(OpenAIBody, frozen=True, kw_only=True):
    """The body of OpenAI's `POST /v1/chat/completions`."""

    rid_prefix: ClassVar[str] = "chatcmpl-"

    messages: Messages
    logprobs: bool = False
    top_logprobs: TopLogprobs = 0
    tools: list[_Tool] = []  # noqa: RUF012
    tool_choice: Literal["auto", "none", "required"] | _Choice = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    reasoning: ReasoningOptions | bool | Effort | None = None
    thinking: Thinking | bool | None = None
    enable_thinking: bool | Effort | None = None
    separate_reasoning: bool = True
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def requests(self, frontend: Frontend) -> list[GenerationRequest]:
        return self.chat_input().requests(frontend, self._request)

    def chat_input(self) -> ChatInput:
        if not self.separate_reasoning:
            raise bad_field(
                "separate_reasoning",
                "cannot be false; remove it, or start the server with --reasoning-parser none",
            )
        variables = thinking_variables(self)
        variables["add_generation_prompt"] = self.add_generation_prompt
        variables |= self.chat_template_kwargs
        chat = to_chat(self.messages, variables, self.continue_final_message)
        functions = [tool.function for tool in self.tools]
        tools = tuple(
            Tool(each.name, each.description, each.parameters, bool(each.strict), f"tools[{at}]")
            for at, each in enumerate(functions)
        )
        tool_set = ToolSet(tools, self._choice())
        return ChatInput(chat, tool_set, self.constraint(), self.continue_final_message)

    def _request(self, chat: ChatPrompt) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise bad_field("top_logprobs", "needs logprobs; set logprobs to true")
        top_logprobs = self.top_logprobs if self.logprobs else None
        return self.request(chat, prompt_field="messages", top_logprobs=top_logprobs)

    def formatter(self, frontend: Frontend, reply: CallReply) -> ChatFormatter:
        return ChatFormatter(frontend, reply, self)

    def _choice(self) -> ToolChoice:
        choice, parallel = self.tool_choice, self.parallel_tool_calls
        if isinstance(choice, str):
            return ToolChoice(choice, None, parallel)
        if choice.function is not None:
            return ToolChoice("required", (choice.function.name,), parallel=False)
        if choice.allowed_tools is None:
            raise missing("tool_choice.function")
        names = tuple(tool.function.name for tool in choice.allowed_tools.tools)
        return ToolChoice(choice.allowed_tools.mode, names, parallel)
