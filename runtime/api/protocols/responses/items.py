"""The `input` items of the Responses API, as a history."""

import base64
from typing import Any, Literal

from msgspec import Struct

from runtime.api.chat.template import to_json
from runtime.api.errors import bad_field, missing
from runtime.api.grammar.constraints import ANY_OBJECT, Constraint, json_constraint
from runtime.api.protocols.content import Parts, left_out, legible, plain, read, read_any
from runtime.api.protocols.history import HistoryBuilder
from runtime.api.protocols.messages import FREE_TEXT
from runtime.api.protocols.responses.tools import ResponsesTool, ToolUpdate, full_name
from runtime.api.protocols.thinking import ReasoningOptions

_SEAL = "flipserve:"


class _Format(Struct, frozen=True, omit_defaults=True):
    """The Responses API's `text.format` object, which constrains the reply."""

    type: Literal["text", "json_object", "json_schema"]
    schema: dict[str, Any] | None = None
    strict: bool | None = None

    def constraint(self) -> Constraint | None:
        if self.type == "json_schema":
            if self.schema is None:
                raise missing("text.format.schema")
            return json_constraint(self.schema, "text.format.schema", self.strict is not False)
        if self.schema is not None:
            problem = f"has a schema that {self.type} does not enforce"
            raise bad_field("text.format", f"{problem}; set its type to json_schema")
        return None if self.type == "text" else json_constraint(ANY_OBJECT, "text.format")


class TextOptions(Struct, frozen=True, omit_defaults=True):
    """The Responses API's `text` object."""

    format: _Format | None = None


class Item(Struct, frozen=True, omit_defaults=True):
    """One entry of the Responses API's `input`: a message, reasoning, a tool call or its output."""

    type: str | None = None
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    summary: Parts | None = None
    encrypted_content: str | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: Any = None
    input: str | None = None
    output: Any = None
    # What OpenAI's own tools were asked, and what they answered.
    action: Any = None
    actions: Any = None
    operation: Any = None
    queries: Any = None
    code: Any = None
    revised_prompt: Any = None
    results: Any = None
    outputs: Any = None
    result: Any = None
    error: Any = None
    status: Any = None
    current_time: str | None = None
    # Changes to the request's own fields.
    tools: list[ResponsesTool] | ToolUpdate | None = None
    reasoning: ReasoningOptions | None = None
    text: TextOptions | str | None = None

    @property
    def is_reference(self) -> bool:
        bare = self.type is None and self.role is None and self.id is not None
        return bare or self.type == "item_reference"


def seal(reasoning: str) -> str:
    """Make an `encrypted_content`, without which stateless clients drop a reasoning item."""
    return _SEAL + base64.b64encode(reasoning.encode()).decode()


def add_item(history: HistoryBuilder, item: Item, field: str) -> None:
    """Add an item. One that holds nothing for the model to read adds nothing."""
    match item.type:
        case "message" | None:
            if item.role is None or item.content is None:
                raise missing(f"{field}.role" if item.role is None else f"{field}.content")
            history.say(item.role, read(item.content, f"{field}.content"))
        case "reasoning":
            thoughts = read(item.content, f"{field}.content").text
            summary = read(item.summary, f"{field}.summary").text
            history.reason(thoughts or _unsealed(item.encrypted_content) or summary)
        case "function_call" | "custom_tool_call":
            if item.name is None:
                raise missing(f"{field}.name")
            arguments = item.arguments if item.input is None else {FREE_TEXT: item.input}
            history.call(item.call_id, full_name(item.namespace, item.name), arguments)
        case "current_time_reminder":
            history.say("system", plain(f"The current time is {item.current_time}."))
        case "compaction" | "compaction_summary":
            history.say("user", plain(left_out("an encrypted summary of earlier turns")))
        case kind if kind.endswith("_output"):
            history.result(item.call_id or item.id, _outcome(item, field))
        case kind if kind.endswith("_call") or kind == "program":
            _add_hosted_call(history, item, kind.removesuffix("_call"), field)
        case _ if item.content:
            history.say(item.role or "user", read(item.content, f"{field}.content"))


def _add_hosted_call(history: HistoryBuilder, item: Item, tool: str, field: str) -> None:
    """Add a call of one of OpenAI's own tools. Without a `call_id`, it holds its result too."""
    names = "actions", "queries", "code", "revised_prompt"
    listed = {name: getattr(item, name) for name in names}
    given = item.arguments or item.operation or (isinstance(item.action, dict) and item.action)
    history.call(item.call_id or item.id, item.name or tool, legible(given or listed))
    if tool == "image_generation":
        history.result(item.id, left_out("image"))
    elif item.call_id is None and tool not in ("local_shell", "tool_search"):
        history.result(item.id, _outcome(item, field))


def _outcome(item: Item, field: str) -> str:
    if isinstance(item.tools, list):
        return to_json({"tools": [tool.name or tool.type for tool in item.tools]})
    for name in "output", "results", "outputs", "result", "error", "status":
        if (value := getattr(item, name)) is not None:
            return read_any(value, f"{field}.{name}").text
    return ""


def _unsealed(content: str | None) -> str:
    if content is None or not content.startswith(_SEAL):
        return ""
    try:
        return base64.b64decode(content.removeprefix(_SEAL)).decode()
    except ValueError:
        return ""
