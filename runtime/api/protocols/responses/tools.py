"""The tools of the Responses API, as the plain functions that a model sees."""

from dataclasses import dataclass
from typing import Any, Literal

from msgspec import Struct

from runtime.api.chat.tools import Tool, ToolChoice

_OURS = ("function", "custom")  # the other types are tools that OpenAI runs
FREE_TEXT = "input"  # the one argument that stands for a custom tool's text


class _Grammar(Struct, frozen=True, omit_defaults=True):
    type: str
    syntax: str | None = None
    definition: str | None = None


class ResponsesTool(Struct, frozen=True, omit_defaults=True):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: _Grammar | None = None  # of a custom tool
    tools: "list[ResponsesTool] | None" = None  # of a namespace


class Named(Struct, frozen=True, omit_defaults=True):
    type: str
    name: str | None = None
    namespace: str | None = None

    @property
    def function(self) -> str:
        return full_name(self.namespace, self.name or "") if self.type in _OURS else self.type


class Choice(Named, frozen=True):
    mode: Literal["auto", "required"] | None = None
    tools: list[Named] | None = None


@dataclass(frozen=True)
class Offered:
    tool: Tool
    origin: Named


def full_name(namespace: str | None, name: str) -> str:
    return f"{namespace}.{name}" if namespace else name


def offered(tools: list[ResponsesTool]) -> list[Offered]:
    found = []
    for at, tool in enumerate(tools):
        if tool.type == "namespace":
            for inner, each in enumerate(tool.tools or ()):
                found += _offered(each, tool.name, f"tools[{at}].tools[{inner}]")
        else:
            found += _offered(tool, None, f"tools[{at}]")
    return found


def tool_choice(choice: Literal["auto", "none", "required"] | Choice, parallel: bool) -> ToolChoice:
    if isinstance(choice, str):
        return ToolChoice(choice, None, parallel)
    if choice.type != "allowed_tools":
        return ToolChoice("required", (choice.function,), parallel=False)
    names = tuple(each.function for each in choice.tools or () if each.type in _OURS)
    return ToolChoice(choice.mode or "auto", names, parallel)


def _offered(tool: ResponsesTool, namespace: str | None, field: str) -> list[Offered]:
    if tool.type not in _OURS:
        return []
    origin, parameters = Named(tool.type, tool.name, namespace), tool.parameters
    if tool.type == "custom":
        text = {"type": "string"}
        if tool.format and tool.format.definition:
            text["description"] = f"Text in this grammar:\n{tool.format.definition}"
        parameters = {"type": "object", "properties": {FREE_TEXT: text}, "required": [FREE_TEXT]}
    function = Tool(origin.function, tool.description, parameters, bool(tool.strict), field)
    return [Offered(function, origin)]
