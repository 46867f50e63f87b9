"""Makes a `ServerConfig` of flags by name: from the command line, a YAML file or a program."""

import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import Field, fields
from difflib import get_close_matches
from numbers import Real
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, get_args, get_origin

import yaml

from launcher.config.allowed_names import canonical_host, canonical_origin
from launcher.config.foreign_flags import ADVICE, DTYPES
from launcher.config.server_config import KEY_FLAGS, ServerConfig, flag_name
from runtime.errors import BootError
from runtime.redaction import redact_value

CONFIG = "--config"
FIELDS: Mapping[str, Field] = {
    spelling: each
    for each in fields(ServerConfig)
    for spelling in (flag_name(each.name), *each.metadata["flag"].aliases)
}

_Entry = tuple[str, Any, str]  # a key, its value, and what an error about it begins with
_MAX_BYTES = 1 << 20
_NAME = re.compile(r"[\w.-]*?api[-_]?key|[\w.-]*", re.IGNORECASE)
_SWALLOWED_KEY = re.compile(r"\s[\w-]*api[-_]key[\s:=]")
_SWITCH = dict.fromkeys(("true", "yes", "on", "1"), True)
_SWITCH |= dict.fromkeys(("false", "no", "off", "0"), False)
_CANONICAL = {"allowed_origins": canonical_origin, "allowed_hosts": canonical_host}
_WANTED = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "a string",
    tuple[int, ...]: "whole numbers, such as 14,16",
    tuple[float, ...]: "numbers, such as 2,1,1",
    tuple[str, ...]: 'a comma list, or a JSON list such as ["a", "b"]',
}


def config_from(values: Mapping[str, Any]) -> ServerConfig:
    """Make a config of flags by any of their spellings. The key `config` names a YAML file, which
    the others override. A value has the flag's type or is text; None leaves the flag out."""
    given = dict(values)
    path = given.pop("config", None)
    if path is not None and not (isinstance(path, str | os.PathLike) and path):
        raise BootError(f"{CONFIG} is of type {type(path).__name__}; give the path of a YAML file")
    from_file = {} if path is None else _typed(_read(Path(path).expanduser()))
    return ServerConfig(**from_file | _typed((*each, "") for each in given.items()))


def spelling(key: str) -> str:
    """Spell a key as a flag: `max_model_len` is `--max-model-len`."""
    return key if key in FIELDS else flag_name(key.lstrip("-"))


def describe_unknown(key: str, known: Collection[str] = (*FIELDS, CONFIG)) -> str:
    """Name an unknown flag, with advice, and without any value that was run into it."""
    if (name := _NAME.match(key)) and name[0] != key:
        key = f"{name[0]}..."
    flag = spelling(key.removesuffix("..."))
    if flag in ADVICE and CONFIG in known:  # the advice is about a server's flags
        return f"{key} ({ADVICE[flag]})"
    close = get_close_matches(flag.lower(), known, n=1, cutoff=0.8)
    return f"{key} (did you mean {close[0]}?)" if close else key


def check_holds_no_key(what: str, text: str) -> None:
    """Refuse a value that has swallowed --api-key through wrong quotes or indentation."""
    if _SWALLOWED_KEY.search(text):
        raise BootError(f"{what} has a key's flag inside it; check its quotes and indentation")


def value_type(field: Field) -> Any:
    kinds = get_args(field.type) if isinstance(field.type, UnionType) else [field.type]
    return next(kind for kind in kinds if kind is not NoneType)


def _typed(entries: Iterable[_Entry]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    keys: dict[str, str] = {}
    for key, value, place in entries:
        if (flag := spelling(key)) == CONFIG:
            raise BootError(f"{place}one config file cannot name another; copy its keys here")
        if (field := FIELDS.get(flag)) is None:
            raise BootError(f"{place}unknown flag {describe_unknown(key)}; see --help")
        if field.name in keys:
            raise BootError(f"{place}{key} was already given, as {keys[field.name]}; keep one")
        keys[field.name] = key
        if value is None:
            continue
        kind = value_type(field)
        if flag not in KEY_FLAGS:
            check_holds_no_key(place + flag, str(value))
        try:
            values[field.name] = _convert(value, kind)
        except (ValueError, OverflowError, RecursionError):
            shown = "is not text" if flag in KEY_FLAGS else f"is {redact_value(repr(value))}"
            raise BootError(f"{place}{flag} {shown}; give {_WANTED[kind]}") from None
        if kind is str:
            values[field.name] = _as_meant(field, values[field.name])
        elif field.name in _CANONICAL:
            values[field.name] = tuple(map(_CANONICAL[field.name], values[field.name]))
    return values


def _convert(value: Any, kind: Any) -> Any:
    if kind == tuple[str, ...]:
        if isinstance(value, str):
            is_json = re.match(r"\s*\[(?![0-9a-fA-F]*:)", value)  # [::1] is an address
            value = json.loads(value) if is_json else value.split(",")
        if isinstance(value, list | tuple):
            return tuple(filter(None, (_convert(part, str).strip() for part in value)))
    elif get_origin(kind) is tuple:
        parts = value.split(",") if isinstance(value, str) else value
        parts = parts if isinstance(parts, list | tuple) else [parts]
        if parts:
            return tuple(_convert(part, get_args(kind)[0]) for part in parts)
    elif kind is str:
        if isinstance(value, str | os.PathLike):
            return os.fspath(value)
    elif kind is bool:
        if (switch := _SWITCH.get(str(value).lower())) is not None:
            return switch
    elif isinstance(value, str | Real) and not isinstance(value, bool):
        if kind is float:
            return float(value)
        if isinstance(value, str) and re.search(r"\.\d{3}$", value):
            raise ValueError  # 8.000 may mean eight thousand
        with suppress(ValueError):
            return int(str(value))
        if float(value).is_integer():  # 1e6
            return int(float(value))
    raise ValueError


def _as_meant(field: Field, text: str) -> str:
    if choices := field.metadata["flag"].choices:
        known = {choice.lower(): choice for choice in choices}
        return (known | DTYPES if field.name == "dtype" else known).get(text.lower(), text)
    # No shell has seen a file's or a program's paths.
    is_path = text.startswith("~/") and flag_name(field.name) not in KEY_FLAGS
    return os.path.expanduser(text) if is_path else text


def _read(path: Path) -> Iterator[_Entry]:
    """Yield a YAML file's entries as text, so that the flag decides what `off` or `0123` is."""
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise BootError(f"cannot read {path}: {error.strerror}; check {CONFIG}") from None
    if len(data) > _MAX_BYTES:
        raise BootError(f"{path} is larger than 1 MiB; give {CONFIG} a YAML file of flags")
    try:
        root = yaml.compose(data, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        # Its own text has several lines, and quotes the file, which may hold a key.
        mark = error.context_mark or error.problem_mark
        place = f"{path}, line {mark.line + 1}" if mark else path
        cause = ", ".join(filter(None, (error.context, error.problem)))
        cause = re.sub(r""" (?!':')['"].*""", "", cause)  # as in "found undefined alias 'KEY'"
        raise BootError(f"{place}: bad YAML ({cause}); write one `flag: value` a line") from None
    except yaml.YAMLError:
        raise BootError(f"{path} is not text in UTF-8; save it so") from None
    except RecursionError:
        raise BootError(f"{path} is nested too deeply; write one `flag: value` a line") from None
    if root is None or _is_null(root):
        return
    if not isinstance(root, yaml.MappingNode):
        raise BootError(f"{path} is not a mapping; write one `flag: value` a line")
    for key, value in root.value:
        place = f"{path}, line {key.start_mark.line + 1}: "
        name = _text(key, f"{place}a key")
        if root.flow_style and spelling(name) not in FIELDS and _is_null(value):
            raise BootError(f"{place}an entry has no value; put any value with a comma in quotes")
        if spelling(name) not in FIELDS or (_is_null(value) and value.value):
            yield name, None, place
        elif isinstance(value, yaml.SequenceNode):
            yield name, [_text(each, place + name) for each in value.value], place
        else:
            yield name, _text(value, place + name), place


def _is_null(node: yaml.Node) -> bool:
    return node.tag == "tag:yaml.org,2002:null"


def _text(node: yaml.Node, what: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise BootError(f"{what} is nested; write one `flag: value` a line, and quote any {{ or [")
    if not node.tag.startswith("tag:yaml.org,"):
        raise BootError(f"{what} begins with !, which is a tag in YAML; put it in quotes")
    # A template that left `api-key:` blank or unfilled must not open the server to all.
    if _is_null(node) and not node.value:
        raise BootError(f"{what} has no value; give one, or remove the line")
    if re.search(r"\$\{\w+[^}]*\}|^\$[A-Z_]+$", node.value):
        raise BootError(f"{what} names a variable, which is not expanded; give it as a flag")
    return node.value.strip()
