"""What the three chat APIs share: from a conversation to a request and a way to read its reply."""

from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol

from runtime.api.chat.dialect import Dialect, Thinking
from runtime.api.chat.events import CallEnd
from runtime.api.chat.reply_grammar import ReplyGrammar
from runtime.api.chat.reply_parser import ReplyParser
from runtime.api.chat.template import THINK, THINK_END
from runtime.api.chat.tokenizer import Tokenizer
from runtime.api.chat.tools import Toolbox
from runtime.api.errors import ApiError
from runtime.api.frontend import Frontend
from runtime.api.generation import Reply
from runtime.api.grammar.constraints import Constraint
from runtime.api.protocols.choice_reader import ChoiceReader
from runtime.api.protocols.formatter import Wording
from runtime.api.request import Chat, GenerationRequest, Watcher

Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


def effort_variables(effort: Effort | None) -> dict[str, Any]:
    """A template reads whichever of these it knows."""
    if effort is None:
        return {}
    if effort == "none":
        return {"enable_thinking": False}
    return {"enable_thinking": True, "reasoning_effort": effort}


@dataclass(frozen=True)
class Conversation:
    history: Chat
    toolbox: Toolbox
    constraint: Constraint | None
    continues: bool = False  # the reply goes on with the last message

    @property
    def chat(self) -> Chat:
        variables = dict(self.history.variables)
        if self.toolbox.tools:
            variables["tools"] = [tool.described() for tool in self.toolbox.tools]
        if self.continues:
            last = self.history.messages[-1]
            if last["role"] != "assistant" or "tool_calls" in last:
                raise ApiError(
                    "messages must end with an assistant's text for the reply to continue it; "
                    "add that, or the results of its calls",
                    "messages",
                )
            variables["continue_final_message"] = True
        return Chat(self.history.messages, variables)


class Turn:
    """The reply that a conversation asks of this model."""

    def __init__(self, conversation: Conversation, dialect: Dialect, tokenizer: Tokenizer) -> None:
        self.chat = conversation.chat
        self._dialect = dialect
        self._constraint = conversation.constraint
        self._toolbox = conversation.toolbox
        self._form = None
        if dialect.calls is None:
            if self._toolbox.forced:
                raise ApiError(
                    "tool_choice requires a call, but the server runs with --tool-call-parser "
                    "none; use auto, or restart it without that flag",
                    "tool_choice",
                )
            self._toolbox = Toolbox()
        elif self._toolbox.callable:
            self._form = dialect.calls(self._toolbox)
        self._thinking = self._find_thinking(conversation.continues, tokenizer)

    def shaped(self, request: GenerationRequest) -> GenerationRequest:
        """With what holds the model to the tools and the constraint."""
        toolbox, constraint, tags = self._toolbox, self._constraint, self._dialect.tag_tokens
        if self._form or self._thinking != "never":
            request = replace(request, visible_tokens=frozenset(tags.values()))
        if constraint is None and toolbox.free:
            single = self._form and not toolbox.choice.parallel
            return replace(request, new_watcher=self._first_call) if single else request
        field = constraint.field if constraint and not toolbox.forced else "tools"
        grammar = ReplyGrammar(tags, field).build(self._thinking, self._form, toolbox, constraint)
        return replace(request, grammar=grammar, grammar_field=field)

    def reader(self) -> ChoiceReader:
        return ChoiceReader(self._parser())

    def _parser(self) -> ReplyParser:
        constrained, parallel = self._constraint is not None, self._toolbox.choice.parallel
        return ReplyParser(self._thinking, self._form, constrained, parallel)

    def _first_call(self) -> Watcher:
        parser = self._parser()
        return lambda text: CallEnd(whole=True) in parser.feed(text)

    def _find_thinking(self, continues: bool, tokenizer: Tokenizer) -> Thinking:
        if self._dialect.thinking == "never":
            return "never"
        if continues:
            begun = self.chat.messages[-1]["content"]
            return "open" if begun.rfind(THINK) > begun.rfind(THINK_END) else "never"
        ending = tokenizer.render_chat(self.chat.messages, self.chat.variables).rstrip()
        if ending.endswith(THINK_END):
            return "never"
        return "open" if ending.endswith(THINK) else self._dialect.thinking


class Body(Protocol):
    """A parsed body of a chat API."""

    @property
    def stream(self) -> bool: ...

    def conversation(self) -> Conversation: ...

    def generation(self, chat: Chat) -> GenerationRequest: ...

    def wording(self, frontend: Frontend, reply: Reply, turn: Turn) -> Wording: ...


class ChatCall:
    """Makes such a body a `Call`."""

    _turn: Turn

    def __init__(self, body: Body) -> None:
        self.stream = body.stream
        self._body = body

    def requests(self, frontend: Frontend) -> list[GenerationRequest]:
        dialect = Dialect.of(frontend.tokenizer, frontend.facts)
        self._turn = Turn(self._body.conversation(), dialect, frontend.tokenizer)
        return [self._turn.shaped(self._body.generation(self._turn.chat))]

    def wording(self, frontend: Frontend, reply: Reply) -> Wording:
        return self._body.wording(frontend, reply, self._turn)
