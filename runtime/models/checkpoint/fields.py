"""Reads a checkpoint's JSON, and names the field that is missing or of the wrong kind."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from runtime.errors import BootError
from runtime.models.checkpoint.source import RESTORE

_T = TypeVar("_T")

_KINDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    list: "a list",
    dict: "an object",
}


@dataclass(frozen=True)
class Fields:
    """Typed look-ups in one object of a config. Null counts as missing."""

    values: Mapping[str, Any]
    absent: Mapping[str, object]

    def has(self, name: str) -> bool:
        return self.values.get(name) is not None

    def derived(self, name: str) -> bool:
        """Whether the field is left out, and the family lets it follow from others."""
        return not self.has(name) and name in self.absent and self.absent[name] is None

    def read(self, name: str, kind: type[_T]) -> _T:
        value: Any = self.values[name] if self.has(name) else self.absent.get(name)
        if value is None:
            raise BootError(f"{name} is missing; {RESTORE}")
        if kind is float and type(value) is int:
            value = float(value)
        if type(value) is not kind:  # isinstance would take true for a number
            raise BootError(f"{name} must be {_KINDS[kind]}, not {value!r}; {RESTORE}")
        return value

    def count(self, name: str) -> int:
        if (value := self.read(name, int)) < 1:
            raise BootError(f"{name} must be at least 1, not {value}; {RESTORE}")
        return value

    def number(self, name: str) -> float:
        if not 0 < (value := self.read(name, float)) < math.inf:
            raise BootError(f"{name} must be positive and finite, not {value}; {RESTORE}")
        return value

    def group(self, members: str, groups: str) -> int:
        size, spare = divmod(self.count(members), self.count(groups))
        if spare:
            raise BootError(f"{members} must be a multiple of {groups}; {RESTORE}")
        return size

    def trait(self, source: bool | str) -> bool:
        return source if isinstance(source, bool) else self.read(source, bool)

    def section(self, name: str) -> dict[str, Any]:
        return self.read(name, dict) if self.has(name) else {}
