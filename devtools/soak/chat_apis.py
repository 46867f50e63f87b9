"""One history, in the form that transformers takes, sent through each of the three chat APIs."""

import json
from abc import ABC, abstractmethod
from collections.abc import Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal

from devtools.rigs.server import Server

Json = dict[str, Any]
ToolChoice = Literal["auto", "none", "call"]

TOOL, ARGUMENT_LENGTH = "read", 12
_NAMED = {"name": TOOL, "description": "Reads a file."}
_SCHEMA = {
    "type": "object",
    "properties": {"path": {"type": "string", "pattern": f"^[a-z]{{{ARGUMENT_LENGTH}}}$"}},
    "required": ["path"],
}
TOOLS = [{"type": "function", "function": _NAMED | {"parameters": _SCHEMA}}]


@dataclass
class Reply:
    """What has come of a reply so far."""

    text: str = ""
    called: str = ""
    arguments: str = ""
    logprobs: list[Json] = field(default_factory=list)
    prompt_tokens: int | None = None  # once it has ended
    cached_tokens: int = 0
    output_tokens: int = 0


class ChatApi(ABC):
    """A client's side of one chat API."""

    route: str

    def ask(
        self, server: Server, history: list[Json], choice: ToolChoice, **fields: Any
    ) -> Generator[Reply, None, None]:
        """The reply at each event. `fields` are those that the server takes on all three."""
        reply, body = Reply(), self._body(history, choice) | fields
        if not body.get("stream"):
            self._read_whole(reply, server.post(self.route, **body))
            yield reply
            return
        with closing(server.events(self.route, body)) as events:
            for event in events:
                self._read_event(reply, event)
                yield reply

    @abstractmethod
    def _body(self, history: list[Json], choice: ToolChoice) -> Json: ...

    @abstractmethod
    def _read_whole(self, reply: Reply, whole: Json) -> None: ...

    @abstractmethod
    def _read_event(self, reply: Reply, event: Json) -> None: ...


def _function(call: Json) -> Json:
    """A call's name and arguments, as both of OpenAI's APIs write them."""
    return {"name": TOOL, "arguments": json.dumps(call["function"]["arguments"])}


class ChatCompletions(ChatApi):
    """OpenAI's chat completions, which alone has logprobs."""

    route = "/v1/chat/completions"

    def _body(self, history: list[Json], choice: ToolChoice) -> Json:
        def written(message: Json) -> Json:
            for call in message.get("tool_calls", ()):
                return message | {"tool_calls": [call | {"function": _function(call)}]}
            return message

        named = {"type": "function", "function": {"name": TOOL}}
        return {
            "messages": [*map(written, history)],
            "tools": TOOLS,
            "tool_choice": named if choice == "call" else choice,
            "logprobs": True,
            "stream_options": {"include_usage": True},
        }

    def _read_whole(self, reply: Reply, whole: Json) -> None:
        for choice in whole["choices"]:
            message = choice.get("message") or choice["delta"]
            reply.text += message.get("content") or ""
            reply.logprobs += choice["logprobs"]["content"]
            for call in message.get("tool_calls", ()):
                reply.called += call["function"].get("name", "")
                reply.arguments += call["function"]["arguments"]
        if usage := whole.get("usage"):
            reply.prompt_tokens = usage["prompt_tokens"]
            reply.cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
            reply.output_tokens = usage["completion_tokens"]

    def _read_event(self, reply: Reply, event: Json) -> None:
        self._read_whole(reply, event)


class Responses(ChatApi):
    """OpenAI's Responses, with the whole history in each request."""

    route = "/v1/responses"

    def _body(self, history: list[Json], choice: ToolChoice) -> Json:
        def item(message: Json) -> Json:
            for call in message.get("tool_calls", ()):
                return {"type": "function_call", "call_id": call["id"], **_function(call)}
            if message["role"] == "tool":
                result = {"call_id": message["tool_call_id"], "output": message["content"]}
                return {"type": "function_call_output", **result}
            return message

        return {
            "instructions": history[0]["content"],
            "input": [*map(item, history[1:])],
            "tools": [{"type": "function", **_NAMED, "parameters": _SCHEMA, "strict": False}],
            "tool_choice": {"type": "function", "name": TOOL} if choice == "call" else choice,
            "store": False,
        }

    def _read_whole(self, reply: Reply, whole: Json) -> None:
        for item in whole["output"]:
            reply.text += "".join(part["text"] for part in item.get("content", ()))
            reply.called += item.get("name", "")
            reply.arguments += item.get("arguments", "")
        self._read_usage(reply, whole["usage"])

    def _read_event(self, reply: Reply, event: Json) -> None:
        match event["type"].removeprefix("response."):
            case "output_text.delta":
                reply.text += event["delta"]
            case "output_item.added":
                reply.called += event["item"].get("name", "")
            case "function_call_arguments.delta":
                reply.arguments += event["delta"]
            case "completed" | "incomplete":
                self._read_usage(reply, event["response"]["usage"])

    def _read_usage(self, reply: Reply, usage: Json) -> None:
        reply.prompt_tokens, reply.output_tokens = usage["input_tokens"], usage["output_tokens"]
        reply.cached_tokens = usage["input_tokens_details"]["cached_tokens"]


class Messages(ChatApi):
    """Anthropic's Messages."""

    route = "/v1/messages"

    def _body(self, history: list[Json], choice: ToolChoice) -> Json:
        def in_blocks(message: Json) -> Json:
            for call in message.get("tool_calls", ()):
                use = {"id": call["id"], "name": TOOL, "input": call["function"]["arguments"]}
                return {"role": "assistant", "content": [{"type": "tool_use", **use}]}
            if message["role"] == "tool":
                result = {"tool_use_id": message["tool_call_id"], "content": message["content"]}
                return {"role": "user", "content": [{"type": "tool_result", **result}]}
            return message

        return {
            "system": history[0]["content"],
            "messages": [*map(in_blocks, history[1:])],
            "tools": [_NAMED | {"input_schema": _SCHEMA}],
            "tool_choice": {"type": "tool", "name": TOOL} if choice == "call" else {"type": choice},
        }

    def _read_whole(self, reply: Reply, whole: Json) -> None:
        for block in whole["content"]:
            reply.text += block.get("text", "")
            reply.called += block.get("name", "")
            reply.arguments += json.dumps(block["input"]) if "input" in block else ""
        self._read_usage(reply, whole["usage"])

    def _read_event(self, reply: Reply, event: Json) -> None:
        match event["type"]:
            case "content_block_start":
                reply.called += event["content_block"].get("name", "")
            case "content_block_delta":
                reply.text += event["delta"].get("text", "")
                reply.arguments += event["delta"].get("partial_json", "")
            case "message_delta":
                self._read_usage(reply, event["usage"])

    def _read_usage(self, reply: Reply, usage: Json) -> None:
        reply.cached_tokens = usage["cache_read_input_tokens"]
        reply.prompt_tokens = usage["input_tokens"] + reply.cached_tokens
        reply.output_tokens = usage["output_tokens"]


APIS = ChatCompletions(), Responses(), Messages()
