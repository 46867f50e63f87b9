"""What the three chat APIs share: the step from messages and tools to a `GenerationRequest`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from msgspec import structs

from runtime.api.chat.dialect import ChatDialect, Thinking
from runtime.api.chat.effort import Effort
from runtime.api.chat.reply_grammar import ReplyGrammar
from runtime.api.chat.reply_parser import ReplyParser
from runtime.api.chat.template import Message
from runtime.api.chat.tokenizer import Tokenizer
from runtime.api.chat.tools import ToolSet
from runtime.api.errors import bad_field
from runtime.api.frontend import Frontend
from runtime.api.grammar.constraints import Constraint
from runtime.api.protocols import thinking as asked
from runtime.api.protocols.messages import checked_variables
from runtime.api.request import ChatPrompt, GenerationRequest, Priority, Salt, SamplingOptions


@dataclass(frozen=True)
class ChatInput:
    """The messages, tools and output constraint of a chat request, whichever API it came by."""

    history: ChatPrompt
    tool_set: ToolSet
    constraint: Constraint | None
    continues: bool = False  # the reply goes on with the last message
    off_by_default: bool = False  # whether the API takes silence to mean no reasoning

    def chat(self, defaults: Mapping[str, Any]) -> ChatPrompt:
        """Return the prompt. `defaults` are the server's variables for the template."""
        variables: dict[str, Any] = {"enable_thinking": False} if self.off_by_default else {}
        variables |= defaults
        if self.history.variables.get("reasoning_effort") == "none":
            variables["enable_thinking"] = False
        variables |= self.history.variables
        if self.tool_set.tools:
            variables["tools"] = [tool.described() for tool in self.tool_set.tools]
        if self.continues:
            last = self.history.messages[-1]
            if last["role"] != "assistant" or "tool_calls" in last:
                raise bad_field(
                    "messages",
                    "must end with an assistant's text for the reply to continue it; "
                    "add that, or the results of its calls",
                )
            variables["continue_final_message"] = True
        return ChatPrompt(self.history.messages, variables)

    def requests(
        self, frontend: Frontend, make_request: Callable[[ChatPrompt], GenerationRequest]
    ) -> list[GenerationRequest]:
        """Make the chat's one request, with the parser of its reply and any grammar it needs."""
        dialect = ChatDialect.of(frontend.tokenizer, frontend.facts)
        chat = self.chat(frontend.facts.template_defaults)
        tool_set, constraint = self.tool_set, self.constraint
        if dialect.calls is None:
            if tool_set.forced:
                raise bad_field(
                    "tool_choice",
                    "requires a call, but the server runs with --tool-call-parser "
                    "none; use auto, or restart it without that flag",
                )
            tool_set = ToolSet()
        form = dialect.calls(tool_set) if dialect.calls and tool_set.callable else None
        thinking = self._thinking(chat, dialect, frontend.tokenizer)
        tags, parallel = dialect.tag_tokens, tool_set.choice.parallel
        request = replace(
            make_request(chat),
            new_parser=partial(
                ReplyParser, thinking, form, constraint is not None, parallel, dialect.reasoning
            ),
            visible_tokens=frozenset(tags.values() if form or thinking != "never" else ()),
        )
        if constraint is None and tool_set.free:
            return [replace(request, stop_after_call=form is not None and not parallel)]
        field = constraint.field if constraint and not tool_set.forced else "tools"
        grammar = ReplyGrammar(tags, field, dialect.reasoning).build(
            thinking, form, tool_set, constraint
        )
        return [replace(request, grammar=grammar, grammar_field=field)]

    def _thinking(self, chat: ChatPrompt, dialect: ChatDialect, tokenizer: Tokenizer) -> Thinking:
        """Find out from the end of the prompt whether the reply starts inside its reasoning."""
        default, tags = dialect.thinking, dialect.reasoning
        if default == "never":
            return "never"
        if self.continues:
            begun = chat.messages[-1]["content"]
            return "open" if begun.rfind(tags.start) > begun.rfind(tags.end) else "never"
        ending = tokenizer.render_chat(chat.messages, chat.variables).rstrip()
        if ending.endswith(tags.end):
            return "maybe" if tags.reopens else "never"
        return "open" if tags.is_open_after(ending) else default


class AgentBody(SamplingOptions, frozen=True, kw_only=True):
    """The body fields that the Responses and Messages APIs share, Flipserve's own included."""

    rid_prefix: ClassVar[str] = ""

    stream: bool = False
    rid: str | None = None
    priority: Priority = 0
    cache_salt: Salt = ""
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012
    reasoning_effort: Effort | None = None
    reasoning: asked.ReasoningOptions | bool | Effort | None = None
    thinking: asked.Thinking | bool | None = None
    enable_thinking: bool | Effort | None = None

    def chat(self, messages: list[Message], variables: dict[str, Any]) -> ChatPrompt:
        return ChatPrompt(messages, variables | checked_variables(self.chat_template_kwargs))

    def request(
        self, chat: ChatPrompt, max_tokens: int | None, field: str, stops: Sequence[str] = ()
    ) -> GenerationRequest:
        return GenerationRequest(
            chat,
            structs.replace(self, stop=[*self.stops, *stops]),
            max_tokens=max_tokens,
            rid=self.rid,
            priority=self.priority,
            cache_salt=self.cache_salt,
            prompt_field=field,
            max_tokens_field="max_output_tokens" if field == "input" else "max_tokens",
        )
