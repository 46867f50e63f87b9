"""Clients' JSON schemas: their bounds, their types, and their form inside a grammar."""

import json
from typing import Any
from urllib.parse import unquote

from runtime.api.body import load
from runtime.api.errors import bad_field

Schema = dict[str, Any]

MAX_SCHEMA_BYTES = 128 << 10
MAX_SCHEMA_DEPTH = 32

# JSON on one line. Where white space is free, a small model may write nothing else.
_STYLE = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_DATA_KEYWORDS = ("const", "enum", "default", "examples")
_TYPE_NAMES = {
    type(None): "null",
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}
_MAX_VISITS = 256  # of one search through references and alternatives, which may form a cycle


def checked(schema: str | Schema, field: str) -> Schema:
    """Parse a schema, and check that it is within the bounds and refers only to itself."""
    try:
        value = load(schema.encode()) if isinstance(schema, str) else schema
        size = len(json.dumps(value, ensure_ascii=False, allow_nan=False).encode())
    except (ValueError, RecursionError):
        raise bad_field(field, "is not valid JSON; send a JSON schema") from None
    if not isinstance(value, dict):
        raise bad_field(field, "is not a JSON object; send a JSON schema")
    if size > MAX_SCHEMA_BYTES:
        raise bad_field(field, f"is larger than {MAX_SCHEMA_BYTES >> 10} KiB; shorten it")
    _check_levels(value, field, 1, is_data=False)
    return value


def to_lark(schema: Schema, lenient: bool = False) -> str:
    """Write a schema as a rule. `lenient` skips unenforceable keywords, else they are an error."""
    return "%json " + json.dumps(schema | {"x-guidance": _STYLE | {"lenient": lenient}})


def type_of(value: Any) -> str:
    return _TYPE_NAMES[type(value)]


def types(schema: Any, root: Schema) -> frozenset[str]:
    """Return the types that a value may have, or none if the schema names none."""
    found: set[str] = set()
    pending = [schema]
    for _ in range(_MAX_VISITS):
        if not pending:
            break
        if not isinstance(each := pending.pop(), dict):
            continue
        if named := each.get("type"):
            found.update(map(str, named if isinstance(named, list) else [named]))
        elif "const" in each:
            found.add(type_of(each["const"]))
        elif isinstance(each.get("enum"), list):
            found.update(map(type_of, each["enum"]))
        else:
            pending.append(_target(each, root))
            for keyword in ("anyOf", "oneOf", "allOf"):
                pending += each[keyword] if isinstance(each.get(keyword), list) else []
    return frozenset(found)


def followed(schema: Any, root: Schema) -> Any:
    """Resolve a schema that is only a reference, and return any other as it is."""
    for _ in range(_MAX_VISITS):
        if not isinstance(schema, dict) or keywords(schema) != {"$ref"}:
            break
        if (target := _target(schema, root)) is None:
            break
        schema = target
    return schema


def keywords(schema: Schema) -> set[str]:
    """Return the keywords that narrow the allowed values."""
    notes = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    return schema.keys() - notes - {"$schema", "$id", "$comment", "$defs", "definitions"}


def standalone(part: Schema, root: Schema) -> Schema:
    """Make a part of `root` a schema of its own, whose references still lead where they did."""
    if '"$ref"' not in json.dumps(part):
        return part
    return _moved(part) | {"$defs": {"root": _moved(root)}}


def _moved(value: Any) -> Any:
    if isinstance(value, list):
        return [_moved(each) for each in value]
    if not isinstance(value, dict):
        return value
    moved: Schema = {}
    for key, each in value.items():
        if key == "$ref" and isinstance(each, str):
            moved[key] = "#/$defs/root" + each[1:]
        elif key in ("properties", "$defs", "definitions") and isinstance(each, dict):
            moved[key] = {name: _moved(schema) for name, schema in each.items()}
        elif key != "$id":
            moved[key] = each if key in _DATA_KEYWORDS else _moved(each)
    return moved


def _target(schema: Schema, root: Schema) -> Any:
    if not isinstance(reference := schema.get("$ref"), str):
        return None
    target: Any = root
    for step in unquote(reference).split("/")[1:]:
        name = step.replace("~1", "/").replace("~0", "~")
        target = target.get(name) if isinstance(target, dict) else None
    return target


def _check_levels(value: Schema | list[Any], field: str, depth: int, is_data: bool) -> None:
    if depth > MAX_SCHEMA_DEPTH:
        raise bad_field(field, f"is nested too deeply; use at most {MAX_SCHEMA_DEPTH} levels")
    for key, each in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(each, dict | list):
            _check_levels(each, field, depth + 1, is_data or key in _DATA_KEYWORDS)
        elif key == "$ref" and not is_data and isinstance(each, str) and each[:1] != "#":
            raise bad_field(
                field,
                "has a $ref to another document, which is never fetched; "
                "copy that schema into $defs",
            )
