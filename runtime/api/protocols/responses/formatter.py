import json
import time
from collections.abc import Mapping
from itertools import count
from typing import Any

from runtime.api.chat.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text
from runtime.api.errors import ApiError, ContextOverflow
from runtime.api.generation import CallReply, ChoiceDelta
from runtime.api.protocols.choice_reader import ChoiceReader, call_id
from runtime.api.protocols.formatter import ResponseFormatter, StreamEvent
from runtime.api.protocols.messages import FREE_TEXT
from runtime.api.protocols.responses import items
from runtime.api.protocols.responses.store import ResponseStore
from runtime.api.protocols.responses.tools import ToolName

Item = dict[str, Any]

# By an item's type: the stem of the events that carry its text, and that text's field.
_TEXTS = {
    "reasoning": ("reasoning_text", "text"),
    "message": ("output_text", "text"),
    "function_call": ("function_call_arguments", "arguments"),
    "custom_tool_call": ("custom_tool_call_input", "input"),
}


class ResponsesFormatter(ResponseFormatter):
    """Formats a reply as the Responses API's output items, or as its stream of events.

    A whole reply is formatted as a stream too, of which only the finished items are kept.
    """

    ends_with_done = False

    def __init__(
        self,
        echoed: dict[str, Any],
        origins: Mapping[str, ToolName],
        reply: CallReply,
        store: ResponseStore | None,
        inputs: list[items.Item],
        seals: bool,
    ) -> None:
        """`origins` are the client's names for the tools, by the names that the model knows.
        `store` keeps the reply after its `inputs`. `seals` asks for `encrypted_content`."""
        self._store = store
        self._inputs = inputs
        self._seals = seals
        self._origins = origins
        self._reply = reply
        self._reader = ChoiceReader(reply.choices[0])
        self._fixed = echoed | {
            "id": call_id("resp"),  # not the rid, which clients choose and the log shows
            "object": "response",
            "created_at": int(time.time()),
        }
        self._numbers = count()
        self._output: list[Item] = []
        self._item: Item | None = None  # the open one, as it was announced
        self._pieces: list[str] = []

    def whole(self, choices: list[ChoiceDelta]) -> Any:
        self._format(self._reader.whole(choices[0]))
        return self.closing()[-1].data["response"]

    def opening(self) -> list[StreamEvent]:
        response = self._response("in_progress") | {"usage": None}
        return [self._event(kind, response=response) for kind in ("created", "in_progress")]

    def events(self, delta: ChoiceDelta) -> list[StreamEvent]:
        return self._format(self._reader.read(delta))

    def closing(self) -> list[StreamEvent]:
        finish = self._reader.finish
        ending = self._end(whole := finish in ("stop", "tool_calls"))
        response = self._response("completed" if whole else "incomplete")
        if finish == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        if self._store:
            self._store.keep_response(response["id"], self._inputs, self._output)
        return [*ending, self._event(response["status"], response=response)]

    def failure(self, error: ApiError) -> list[StreamEvent]:
        return failure_events(error, self._response("failed"), next(self._numbers))

    def release(self) -> None:
        """Keep the item that was broken off, since the client knows its id."""
        if self._store and (item := self._item):
            text = "" if item["type"] == "custom_tool_call" else "".join(self._pieces)
            self._store.keep_item(self._filled(item, text, whole=False))

    def _format(self, parsed: list[Event]) -> list[StreamEvent]:
        events: list[StreamEvent] = []
        for event in parsed:
            match event:
                case Reasoning(text):
                    events += self._start("reasoning", "rs", summary=[], content=[])
                    events += self._add(text)
                case Text(text):
                    events += self._start("message", "msg", role="assistant", content=[])
                    events += self._add(text)
                case CallStart(name):
                    events += self._start_call(self._origins.get(name, ToolName("function", name)))
                case Arguments(text):
                    events += self._add(text)
                case CallEnd(whole):
                    events += self._end(whole)
        return events

    def _start_call(self, origin: ToolName) -> list[StreamEvent]:
        fields = {"call_id": call_id("call"), "name": origin.name}
        fields |= {"namespace": origin.namespace} if origin.namespace else {}
        if origin.type == "custom":
            return self._start("custom_tool_call", "ctc", input="", **fields)
        return self._start("function_call", "fc", arguments="", **fields)

    def _start(self, kind: str, prefix: str, **fields: Any) -> list[StreamEvent]:
        if self._item is not None and self._item["type"] == kind:
            return []
        events = self._end(whole=True)
        item = self._item = {"id": call_id(prefix), "type": kind, "status": "in_progress", **fields}
        events.append(self._event("output_item.added", output_index=len(self._output), item=item))
        if "content" in item:
            events.append(self._about(item, "content_part.added", part=_part(kind, "")))
        return events

    def _add(self, text: str) -> list[StreamEvent]:
        assert self._item is not None
        self._pieces.append(text)
        # A custom tool's text is inside the arguments, and is known only once they are whole.
        held = self._item["type"] == "custom_tool_call"
        return [] if held else [self._text_event(self._item, "delta", delta=text)]

    def _end(self, whole: bool) -> list[StreamEvent]:
        item, text = self._item, "".join(self._pieces)
        if item is None:
            return []
        self._item, self._pieces, events = None, [], []
        if item["type"] == "custom_tool_call":
            text = _free_text(text) if whole else ""
            events.append(self._text_event(item, "delta", delta=text))
        events.append(self._text_event(item, "done", **{_TEXTS[item["type"]][1]: text}))
        item = self._filled(item, text, whole)
        if "content" in item:
            events.append(self._about(item, "content_part.done", part=item["content"][0]))
        if self._store:
            self._store.keep_item(item)
        events.append(self._event("output_item.done", output_index=len(self._output), item=item))
        self._output.append(item)
        return events

    def _filled(self, item: Item, text: str, whole: bool) -> Item:
        kind = item["type"]
        item = item | {"status": "completed" if whole else "incomplete"}
        if kind == "reasoning" and self._seals:
            item["encrypted_content"] = items.seal(text)
        if "content" in item:
            return item | {"content": [_part(kind, text)]}
        return item | {_TEXTS[kind][1]: text}

    def _text_event(self, item: Item, step: str, **fields: Any) -> StreamEvent:
        fields |= {"logprobs": []} if item["type"] == "message" else {}
        return self._about(item, f"{_TEXTS[item['type']][0]}.{step}", **fields)

    def _about(self, item: Item, kind: str, **fields: Any) -> StreamEvent:
        fields |= {"content_index": 0} if "content" in item else {}
        return self._event(kind, item_id=item["id"], output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: Any) -> StreamEvent:
        kind = f"response.{kind}"
        return StreamEvent({"type": kind, "sequence_number": next(self._numbers), **fields}, kind)

    def _response(self, status: str) -> dict[str, Any]:
        usage = self._reply.usage
        return self._fixed | {
            "status": status,
            "error": None,
            "incomplete_details": None,
            "output": list(self._output),
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                    "skipped_tokens": usage.skipped_tokens,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reader.reasoning_tokens()},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        }


def failure_events(error: ApiError, response: dict[str, Any], number: int) -> list[StreamEvent]:
    """End a stream. OpenAI's client raises on the key `error`, and Codex on `response.failed`."""
    fields = {"type": "error", "code": error.code, "message": str(error), "param": error.param}
    code = error.code if isinstance(error, ContextOverflow) else "server_error"
    response = response | {"error": {"code": code, "message": str(error)}}
    failed = {"type": "response.failed", "sequence_number": number + 1, "response": response}
    return [
        StreamEvent(fields | error.body() | {"sequence_number": number}, "error"),
        StreamEvent(failed, "response.failed"),
    ]


def _part(kind: str, text: str) -> dict[str, Any]:
    return {"type": _TEXTS[kind][0], "text": text} | (
        {"annotations": []} if kind == "message" else {}
    )


def _free_text(arguments: str) -> str:
    """Extract a custom tool's text. Other arguments stay JSON, for the tool to object to."""
    text = json.loads(arguments, parse_int=float).get(FREE_TEXT)
    return text if isinstance(text, str) else arguments
