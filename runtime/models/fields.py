"""Reads a checkpoint's JSON into typed structs, and names the field that is missing or wrong."""

import re
import sys
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar

import msgspec

from runtime.errors import BootError

_T = TypeVar("_T")

Count = Annotated[int, msgspec.Meta(ge=1)]
Positive = Annotated[float, msgspec.Meta(gt=0, le=sys.float_info.max)]

RESTORE = "correct it, or restore the file that came with the weights"


def without_nulls(values: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


def convert(values: Mapping[str, Any], struct: type[_T]) -> _T:
    """Read the fields that a struct names from one object of a config."""
    try:
        return msgspec.convert(values, struct)
    except msgspec.ValidationError as error:
        # "Object missing required field `name`", or "Expected `int` >= 1 - at `$.name`"
        name = re.findall(r"`(?:\$\.)?(\w+)", str(error))[-1]
        raise _invalid(name, values.get(name), error) from None


def convert_field(values: Mapping[str, Any], name: str, kind: type[_T]) -> _T:
    """Read one required field."""
    try:
        return msgspec.convert(values.get(name), kind)
    except msgspec.ValidationError as error:
        raise _invalid(name, values.get(name), error) from None


def _invalid(name: str, value: object, error: Exception) -> BootError:
    problem = str(error).partition(" - at ")[0]
    cause = "is missing" if value is None else f"cannot be {value!r} ({problem})"
    return BootError(f"{name} {cause}; {RESTORE}")
