"""A reply as every chat API sees it: reasoning, text and tool calls, in the order written."""

from collections.abc import Iterable
from itertools import groupby

from msgspec import Struct


class Reasoning(Struct, frozen=True):
    text: str


class Text(Struct, frozen=True):
    text: str


class CallStart(Struct, frozen=True):
    name: str


class Arguments(Struct, frozen=True):
    """A call's pieces always join to the start of a valid JSON object."""

    text: str


class CallEnd(Struct, frozen=True):
    whole: bool  # or the reply was cut short, or the call turned out malformed


Event = Reasoning | Text | CallStart | Arguments | CallEnd


def joined(events: Iterable[Event]) -> list[Event]:
    """With neighbouring pieces of one kind as one."""
    result: list[Event] = []
    for _, run in groupby(events, type):
        group = list(run)
        pieces = [each for each in group if isinstance(each, Reasoning | Text | Arguments)]
        result += [type(pieces[0])("".join(each.text for each in pieces))] if pieces else group
    return result
