"""A reply as every chat API sees it: reasoning, text and tool calls, in the order written."""

from collections.abc import Iterable
from itertools import groupby

from msgspec import Struct


class Reasoning(Struct, frozen=True):
    """A piece of the model's reasoning, parsed from a chat reply."""

    text: str


class Text(Struct, frozen=True):
    """A piece of the answer's plain text, parsed from a chat reply."""

    text: str


class CallStart(Struct, frozen=True):
    """Marks the start of a tool call in a chat reply."""

    name: str


class Arguments(Struct, frozen=True):
    """A piece of a tool call's arguments. The pieces always join to the start of a JSON object."""

    text: str


class CallEnd(Struct, frozen=True):
    """Marks the end of a tool call in a chat reply."""

    whole: bool  # or the reply was cut short, or the call turned out malformed


Event = Reasoning | Text | CallStart | Arguments | CallEnd


def joined(events: Iterable[Event]) -> list[Event]:
    """Merge neighbouring pieces of one kind."""
    result: list[Event] = []
    for _, run in groupby(events, type):
        group = list(run)
        pieces = [each for each in group if isinstance(each, Reasoning | Text | Arguments)]
        result += [type(pieces[0])("".join(each.text for each in pieces))] if pieces else group
    return result
