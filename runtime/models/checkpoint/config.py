"""Reads config.json, as saved by transformers 4 or 5, and has its family make the `ModelSpec`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec import Struct

from runtime.errors import BootError
from runtime.models.checkpoint.scheme import parse_scheme
from runtime.models.checkpoint.source import INDEX, SINGLE_FILE, read_json
from runtime.models.families import FAMILIES
from runtime.models.fields import convert
from runtime.models.spec import ModelSpec


class _Outer(Struct):
    """The top of a config, where a multimodal model nests its text model's fields."""

    architectures: list[Any]
    text_config: dict[str, Any] | None = None


def read_spec(path: Path) -> ModelSpec:
    config = read_json(path)
    try:
        return parse_spec(config)
    except BootError as error:
        raise BootError(f"{path}: {error}") from None


def parse_spec(config: Mapping[str, Any]) -> ModelSpec:
    outer = convert(config, _Outer)
    names, text = outer.architectures, outer.text_config or config
    if not (known := [name for name in names if isinstance(name, str) and name in FAMILIES]):
        raise BootError(f"architectures {names} is not supported; use one of {', '.join(FAMILIES)}")
    parse_scheme(config)  # refuses what we cannot read before any weight is fetched
    if any(
        it.get("transformers_weights") not in (None, SINGLE_FILE, INDEX) for it in (config, text)
    ):
        raise BootError(
            f"transformers_weights is not supported; remove it, and rename the file that it names "
            f"to {SINGLE_FILE} or {INDEX}"
        )
    return FAMILIES[known[0]](config, text).spec(known[0])
