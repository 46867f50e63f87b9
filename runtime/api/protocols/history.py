"""Gathers the items and blocks of the newer APIs into the messages that templates expect."""

from typing import Any

from runtime.api.chat.template import Message
from runtime.api.protocols.messages import tool_call


class History:
    def __init__(self) -> None:
        self.messages: list[Message] = []

    def say(self, role: str, text: str) -> None:
        if role == "assistant":
            self._extend("content", text)
        else:
            self.messages.append({"role": role, "content": text})

    def reason(self, text: str) -> None:
        if text:
            self._extend("reasoning_content", text)

    def call(self, id: str | None, name: str, arguments: str | dict[str, Any] | None) -> None:
        self._assistant().setdefault("tool_calls", []).append(tool_call(id, name, arguments))

    def result(self, id: str | None, text: str) -> None:
        self.messages.append({"role": "tool", "content": text, "tool_call_id": id})

    def _assistant(self) -> Message:
        """All that an assistant does between the others' messages is one turn."""
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.messages.append({"role": "assistant", "content": ""})
        return self.messages[-1]

    def _extend(self, key: str, text: str) -> None:
        message = self._assistant()
        message[key] = "\n".join(filter(None, (message.get(key), text)))
