"""The grammar of a JSON value whose objects may have their properties in any order.

llguidance's own rule keeps the schema's order, so a model that starts with a later property could
no longer give an earlier one. Objects, and the arrays that hold them, are therefore spelt out here.
"""

import json
from typing import Any

from runtime.api.grammar import schemas
from runtime.api.grammar.alternatives import TooIntricate, alternatives, properties, required
from runtime.api.grammar.enforceable import standalone
from runtime.api.grammar.lark import LarkRules, Member, literal, one_of
from runtime.api.grammar.schemas import Schema

OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}
MAX_ALTERNATIVES = 32  # the parser follows them all at once
COMMA, COLON = f"/{schemas.COMMA}/", f"/{schemas.COLON}/"

_ARRAY_KEYWORDS = {"type", "items", "minItems", "maxItems"}
_ANY_KEY = r'/"([^"\\\x00-\x1f\x7f]|\\["\\bfnrt])*"/'  # one spelling for each, as listed keys have


class JsonRules:
    """Writes the Lark rules for one enforceable schema's values, as JSON with keys in any order."""

    def __init__(self, rules: LarkRules, root: Schema, lenient: bool) -> None:
        self._rules = rules
        self._root = root
        self._lenient = lenient
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, list[Schema]]] = []

    def value(self, schema: Any) -> str:
        """Return the name of the rule for a value."""
        name = self._name(schema)
        while self._pending:
            reserved, flats = self._pending.pop()
            self._rules.define(reserved, " | ".join(self._options(flats)))
        return name

    def is_possible(self, schema: Any) -> bool:
        return self.flats(schema) != []

    def flats(self, schema: Any) -> list[Schema] | None:
        """Return a schema's alternatives, or None if they are too many to follow."""
        try:
            flats = alternatives(schema, self._root)
        except TooIntricate:
            return None
        return flats if len(flats) <= MAX_ALTERNATIVES else None

    def _name(self, schema: Any) -> str:
        if (name := self._names.get(key := json.dumps(schema))) is None:
            flats = [] if self._rules.is_compact else self.flats(schema) or []
            if any(map(_spelt_out, flats)):
                self._pending.append((name := self._rules.reserve(), flats))
            else:
                name = self._leaf(schema)
            self._names[key] = name
        return name

    def _leaf(self, schema: Any) -> str:
        return self._rules.rule(schemas.to_lark(standalone(schema, self._root), self._lenient))

    def _options(self, flats: list[Schema]) -> list[str]:
        options, rest = [], []
        for flat in flats:
            if (kind := _spelt_out(flat)) is None:
                rest.append(flat)
                continue
            options.append(self._object(flat) if kind == "object" else self._array(flat))
            if others := [each for each in schemas.named_types(flat) if each != kind]:
                rest.append({"type": others})
        return [*options, self._leaf({"anyOf": rest})] if rest else options

    def _object(self, flat: Schema) -> str:
        def member(key: str, schema: Any) -> Member:
            return Member(f"{key} {COLON} {self._name(schema)}", COMMA, '"}"')

        listed, needed = properties(flat), set(required(flat))
        keys = {name: json.dumps(name, ensure_ascii=False) for name in listed}
        groups: tuple[list[Member], ...] = [], [], []
        for name, schema in listed.items():
            if self.is_possible(schema) or (name in needed and not self._lenient):
                groups[name not in needed].append(member(literal(keys[name]), schema))
        if self.is_possible(others := flat.get("additionalProperties", True)):
            key = f"{_ANY_KEY} & ~{one_of(keys.values())}" if keys else _ANY_KEY
            groups[2].append(member(self._rules.lexeme(key), others))
        ends = [self._rules.any_order(*groups)] if any(groups) else []
        ends += [] if groups[0] else ['"}"']
        return f'"{{" ({" | ".join(ends)})'

    def _array(self, flat: Schema) -> str:
        return array_of(self._name(flat["items"]), flat.get("minItems", 0), flat.get("maxItems"))


def array_of(item: str, least: int, most: int | None) -> str:
    further = f"{{{max(least - 1, 0)},{'' if most is None else most - 1}}}"
    items = item if most == 1 else f"{item} ({COMMA} {item}){further}"
    return f'"[" ({items}){"" if least else "?"} "]"'


def _spelt_out(flat: Schema) -> str | None:
    """Return an alternative's type, if it is an object or an array to write a rule for."""
    kinds = schemas.named_types(flat) if "type" in flat else ["object", "array"]
    if "object" in kinds and flat.keys() <= OBJECT_KEYWORDS:
        well_formed = flat.get("required", []) == required(flat)
        if well_formed and (properties(flat) or _holds_object(flat.get("additionalProperties"))):
            return "object"
    if "array" in kinds and flat.keys() <= _ARRAY_KEYWORDS and _holds_object(flat.get("items")):
        least, most = flat.get("minItems", 0), flat.get("maxItems", 1 << 30)
        if type(least) is type(most) is int and 0 <= least <= most > 0:
            return "array"
    return None


def _holds_object(schema: Any) -> bool:
    text = json.dumps(schema) if isinstance(schema, dict) else ""
    return '"properties"' in text or '"$ref"' in text
