"""The tools of the Responses API, as the plain functions that a model sees."""

from collections.abc import Iterable, Iterator
from typing import Any, Literal

from msgspec import Struct

from runtime.api.chat.tools import MAX_TOOLS, Tool, ToolChoice
from runtime.api.protocols.messages import FREE_TEXT

_OURS = ("function", "custom")  # the other types are tools that OpenAI runs


class _Grammar(Struct, frozen=True, omit_defaults=True):
    """The `format` of a custom tool, whose grammar is shown to the model but not enforced."""

    type: str
    syntax: str | None = None
    definition: str | None = None


class ResponsesTool(Struct, frozen=True, omit_defaults=True):
    """One entry of the Responses API's `tools`: a function, a custom tool or a namespace."""

    type: str = ""  # which an MCP server's listing lacks
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _Grammar | None = None  # of a custom tool
    tools: "list[ResponsesTool] | None" = None  # of a namespace


class ToolName(Struct, frozen=True, omit_defaults=True):
    """Identifies a tool of the Responses API by its type, name and namespace."""

    type: str
    name: str | None = None
    namespace: str | None = None

    @property
    def function(self) -> str:
        return full_name(self.namespace, self.name or "") if self.type in _OURS else self.type


class ResponsesToolChoice(ToolName, frozen=True):
    """The Responses API's `tool_choice` in its object form: one tool, or a set of allowed ones."""

    mode: Literal["auto", "required"] | None = None
    tools: list[ToolName] | None = None


class ToolUpdate(Struct, frozen=True, omit_defaults=True):
    """A change of the tools, which an item of the history makes."""

    replace: list[ResponsesTool] | None = None
    add: list[ResponsesTool] | None = None
    remove: list[ToolName] | None = None


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def offered(
    tools: list[ResponsesTool], updates: Iterable[tuple[ToolUpdate, str]]
) -> list[tuple[Tool, ToolName]]:
    """Return each tool that the model may call, as a function and under the client's name.

    `updates` come with their fields. A tool that one adds again keeps its place.
    """
    listed = list(_functions(tools, "tools"))
    changed = None
    for update, field in updates:
        if changed is None or update.replace is not None:
            start = listed if update.replace is None else _functions(update.replace, field)
            changed = {each[0].name: each for each in start}
        changed |= {each[0].name: each for each in _functions(update.add or [], field)}
        if len(changed) > MAX_TOOLS:
            break  # which is refused
        for gone in update.remove or ():
            changed.pop(gone.function, None)
        if spaces := {each.name for each in update.remove or () if each.type == "namespace"}:
            changed = {name: it for name, it in changed.items() if it[1].namespace not in spaces}
    return listed if changed is None else list(changed.values())


def _functions(tools: list[ResponsesTool], listed_in: str) -> Iterator[tuple[Tool, ToolName]]:
    for at, tool in enumerate(tools):
        namespace = tool.name if tool.type == "namespace" else None
        inner = {f".tools[{n}]": each for n, each in enumerate(tool.tools or ())}
        for path, each in (inner if tool.type == "namespace" else {"": tool}).items():
            if each.type in _OURS:
                origin, field = (
                    ToolName(each.type, each.name, namespace),
                    f"{listed_in}[{at}]{path}",
                )
                schema = _text_schema(each.format) if each.type == "custom" else each.parameters
                function = Tool(origin.function, each.description, schema, bool(each.strict), field)
                yield function, origin


def _text_schema(format: _Grammar | None) -> dict[str, Any]:
    """Describe a custom tool's free text as a function's one argument."""
    text = {"type": "string"}
    if format and format.definition:
        text["description"] = f"Text in this grammar:\n{format.definition}"
    return {"type": "object", "properties": {FREE_TEXT: text}, "required": [FREE_TEXT]}


def tool_choice(
    choice: Literal["auto", "none", "required"] | ResponsesToolChoice, parallel: bool
) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice, None, parallel)
    if choice.type != "allowed_tools":
        return ToolChoice("required", (choice.function,), parallel=False)
    names = tuple(each.function for each in choice.tools or () if each.type in _OURS)
    return ToolChoice(choice.mode or "auto", names, parallel)
