"""Sends chats through the server's own code for each API, and judges them by transformers."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import product, takewhile
from operator import eq
from pathlib import Path
from typing import Any

from devtools.template_check import histories
from devtools.template_check.histories import CHATS, OPENING, TOOLS
from runtime.api.body import parse
from runtime.api.chat import gemma_calls
from runtime.api.chat.events import Arguments, CallEnd, CallStart, Text, joined
from runtime.api.chat.reasoning import THINK_TAGS
from runtime.api.chat.template import Message
from runtime.api.chat.tokenizer import Tokenizer
from runtime.api.chat.tool_prompt import with_tools_described
from runtime.api.client.scheduler_client import SchedulerClient
from runtime.api.errors import ApiError
from runtime.api.facts import ServerFacts
from runtime.api.frontend import Frontend
from runtime.api.protocols.anthropic.body import MessagesBody
from runtime.api.protocols.openai.chat_body import ChatBody
from runtime.api.protocols.responses.body import ResponsesBody
from runtime.api.reply.detokenizer import ReplyDecoder
from runtime.api.request import GenerationRequest

_APIS: dict[str, tuple[Any, Any]] = {
    "chat": (ChatBody, histories.chat_body),
    "responses": (ResponsesBody, histories.responses_body),
    "messages": (MessagesBody, histories.messages_body),
}
_LIMIT = 1 << 20
_DESCRIBED = [{"type": "function", "function": each} for each in TOOLS]


class TemplateCheck:
    """The outcome for one tokenizer. `notes` say what transformers could not be the judge of."""

    def __init__(self, ours: Tokenizer, theirs: Any, folder: Path) -> None:
        self.faults: list[str] = []
        self.notes: dict[str, None] = {}
        self.prompts = self.replies = 0  # that were compared
        assert ours.template is not None
        self._ours, self._theirs, self._template = ours, theirs, ours.template
        facts = ServerFacts("model", len(theirs), 1, 1, {}, dict, folder)
        self._frontend = Frontend(SchedulerClient(lambda: 0), ours, facts)
        text = self._rendered(OPENING, _DESCRIBED, True) or ""
        self._shows_tools = TOOLS[0]["description"] in text
        if not self._shows_tools:
            self.notes["it shows no tools, so the server's system message describes them"] = None
        for name, thinking in product(CHATS, (True, False)):
            try:
                self._check_prompts(name, thinking)
                self._check_reply(name, thinking)
            except ApiError as error:
                self.faults.append(f"{name}: the server refuses it: {error}")

    def _check_prompts(self, name: str, thinking: bool) -> None:
        messages, tools = CHATS[name], [] if name == "no tools" else TOOLS
        texts = list(self._references(messages, bool(tools), thinking))
        if name == "text and a call" and self._ours.tool_habits.misplaces_text:
            self.notes["it puts a call's text after the result, so the server moves that"] = None
            *opening, said, result = messages
            silent = self._references([*opening, said | {"content": ""}, result], True, thinking)
            texts = [
                it.replace(gemma_calls.CALL, said["content"] + gemma_calls.CALL) for it in silent
            ]
        if not texts:
            self.notes[f"transformers cannot render {name!r}"] = None
            if not tools:
                return
        expected = [self._encode(each) for each in texts]
        for api in _APIS:
            request = self._request(api, messages, tools, thinking)
            tokens = self._frontend.tokenize(request.prompt, _LIMIT)
            text = self._theirs.decode(tokens)
            self.prompts += bool(texts)
            if texts and tokens not in expected:
                self.faults.append(f"{name}, {api} API: {_difference(text, texts[0])}")
            elif not _shows_calls(text, messages):
                self.faults.append(f"{name}, {api} API: the prompt lacks a call or a result")

    def _check_reply(self, name: str, thinking: bool) -> None:
        """Parse the template's own rendering of the chat's last calls, a token at a time."""
        last = next((each for each in reversed(CHATS[name]) if "tool_calls" in each), None)
        if last is None:
            return
        last = last if thinking else last | {"reasoning_content": ""}
        asked = OPENING[1:]  # Mistral's templates move or drop a system message once it is answered
        whole = next(self._references([*asked, last], True, thinking, prompt=False), None)
        if whole is None:
            return
        request = self._request("chat", asked, TOOLS, thinking)
        assert request.new_parser is not None
        parser, decoder = request.new_parser(), ReplyDecoder(self._ours, (), ())
        prompt = self._encode(next(self._references(asked, True, thinking)))
        tokens = self._encode(whole)
        start = _shared(prompt, tokens)
        # A template that leaves reasoning out of a history may still open it in the prompt.
        tags = self._template.reasoning or THINK_TAGS
        opened = tags.is_open_after(self._theirs.decode(prompt[start:]))
        ends = self._ours.special_ids - request.visible_tokens
        reply = takewhile(lambda token: token not in ends, tokens[start:])
        events = parser.feed(tags.end if opened else "")
        events += [event for token in reply for event in parser.feed(decoder.push(token))]
        events = joined(events + parser.finish(decoder.flush(), cut=False))
        names = [each.name for each in events if isinstance(each, CallStart)]
        said = "".join(each.text for each in events if isinstance(each, Text)).strip()
        found: list[Any] = []
        if CallEnd(whole=False) not in events:
            values = [json.loads(each.text) for each in events if isinstance(each, Arguments)]
            found = [
                {"name": it, "arguments": each} for it, each in zip(names, values, strict=True)
            ]
        wanted = [call["function"] for call in last["tool_calls"]]
        self.replies += 1
        if _canonical(found) != _canonical(wanted) or said not in ("", last["content"]):
            self.faults.append(f"{name}: its calls parse as {events}"[:600])

    def _references(
        self, messages: list[Message], tools: bool, thinking: bool, prompt: bool = True
    ) -> Iterator[str]:
        """Yield transformers' text for each spelling of the calls under which they all show."""
        if tools and not self._shows_tools:
            messages = with_tools_described(messages, _DESCRIBED, self._ours.tool_habits.form)
        offered = _DESCRIBED if tools and self._shows_tools else None
        for as_json in (False, True):
            chats = ([histories.spelt(it, none, as_json) for it in messages] for none in ("", None))
            texts = [self._rendered(each, offered, thinking, prompt) for each in chats]
            if shown := [each for each in texts if each and _shows_calls(each, messages)]:
                yield from shown
                return

    def _rendered(
        self, messages: list[Message], tools: Any, thinking: bool, prompt: bool = True
    ) -> str | None:
        from transformers.utils.chat_template_utils import render_jinja_template

        theirs, messages = self._theirs, self._template.spelt(messages)
        options = {"tools": tools, "add_generation_prompt": prompt, "enable_thinking": thinking}
        with suppress(Exception):  # a template is a program, and may raise anything
            if all(each["content"] is not None for each in messages):
                return theirs.apply_chat_template(messages, tokenize=False, **options)
            # That method drops a content of None, by which DeepSeek's templates know a call.
            options |= theirs.special_tokens_map
            source = theirs.get_chat_template(None, tools)
            return render_jinja_template([messages], chat_template=source, **options)[0][0]
        return None

    def _encode(self, text: str) -> list[int]:
        return self._theirs.encode(text, add_special_tokens=False)

    def _request(
        self, api: str, messages: list[Message], tools: list[Any], thinking: bool
    ) -> GenerationRequest:
        body_type, write = _APIS[api]
        fields = write(messages, tools) | {"chat_template_kwargs": {"enable_thinking": thinking}}
        return parse(json.dumps(fields).encode(), body_type).requests(self._frontend)[0]


def _shows_calls(text: str, messages: list[Message]) -> bool:
    paths = [
        call["function"]["arguments"]["path"][:4]
        for each in messages
        for call in each.get("tool_calls", ())
    ]
    results = sum(each["role"] == "tool" for each in messages)
    # A date in the system prompt must not pass for a value.
    body = text.rpartition(OPENING[-1]["content"])[2]
    return all(each in body for each in paths) and body.count("Done: ") >= results


def _shared(first: Sequence[Any], second: Sequence[Any]) -> int:
    """Return the length of the common prefix."""
    return len([*takewhile(bool, map(eq, first, second))])


def _canonical(value: Any) -> str:
    return json.dumps(value, sort_keys=True)


def _difference(ours: str, theirs: str) -> str:
    at = max(_shared(ours, theirs) - 20, 0)
    if ours == theirs:
        return "the text is the same, but transformers splits it into other tokens"
    return f"the server has {ours[at : at + 70]!r} where transformers has {theirs[at : at + 70]!r}"
