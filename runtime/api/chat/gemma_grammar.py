"""The grammar of a value in Gemma 4's notation, whose objects have their properties in any order.

What cannot be spelt out here, such as a string with a `pattern`, must be written as JSON.
"""

import json
import re
from typing import Any

from runtime.api.chat.gemma_reader import NOT_IN_A_KEY, QUOTE
from runtime.api.grammar import schemas
from runtime.api.grammar.alternatives import properties, required
from runtime.api.grammar.any_order import COLON, COMMA, OBJECT_KEYWORDS, JsonRules, array_of
from runtime.api.grammar.lark import ANY_TEXT, LarkRules, Member, literal, one_of, without
from runtime.api.grammar.schemas import Schema

_EDGE = rf"[^ \t\r{NOT_IN_A_KEY}]"
_BARE_KEY = re.compile(f"{_EDGE}([^{NOT_IN_A_KEY}]*{_EDGE})?")
_REFERENCE = re.compile(r'"\$ref": "([^"]*)"')
_NULL = '"null" | "None"'
_MAX_WORDS = 4096  # of an enumeration
_TYPES = "string", "object", "array", "null", "number", "boolean"
_LIMITS = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "object": OBJECT_KEYWORDS - {"type"} | {"patternProperties", "minProperties", "maxProperties"},
    "array": {"items", "minItems", "maxItems", "prefixItems"},
    "number": {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"},
}
"""The keywords that narrow only the values of one type."""


class GemmaRules:
    """Writes the Lark rules for one enforceable schema's values, in Gemma 4's notation."""

    def __init__(self, rules: LarkRules, root: Schema, lenient: bool) -> None:
        self._rules = rules
        self._root = root
        self._lenient = lenient
        self._json = JsonRules(rules, root, lenient)
        self._names: dict[str, str] = {}
        self._pending: list[tuple[str, list[Schema]]] = []

    def value(self, schema: Any) -> str:
        """Return the name of the rule for a value."""
        name = self._name(schema)
        while self._pending:
            reserved, flats = self._pending.pop()
            options = [option for flat in flats for option in self._options(flat)]
            self._rules.define(reserved, " | ".join(dict.fromkeys(options)))
        return name

    def _name(self, schema: Any) -> str:
        if (name := self._names.get(key := json.dumps(schema))) is None:
            # `%json` refuses a reference to nothing, which would pass for any value here.
            sound = all(
                schemas.target(it, self._root) is not None for it in _REFERENCE.findall(key)
            )
            if sound and not self._rules.is_compact and (flats := self._json.flats(schema)):
                self._pending.append((name := self._rules.reserve(), flats))
            else:
                name = self._json.value(schema)
            self._names[key] = name
        return name

    def _options(self, flat: Schema) -> list[str]:
        kinds = schemas.named_types(flat) if "type" in flat else _TYPES
        general = flat.keys() - {"type"}.union(*_LIMITS.values())
        if general in ({"enum"}, {"const"}) and flat.keys() <= {"type", *general}:
            words = [flat["const"]] if "const" in flat else flat["enum"]
            if isinstance(words, list) and (options := self._words(words, [*kinds])):
                return options
        if general or not kinds:
            return [self._json.value(flat)]
        spelt = {kind: self._of_type(kind, flat) for kind in kinds}
        options = [each for each in spelt.values() if each]
        if rest := [kind for kind, each in spelt.items() if not each]:
            options.append(self._json.value(flat | {"type": rest}))
        return options

    def _words(self, words: list[Any], kinds: list[str]) -> list[str]:
        """Match an enumeration, or return nothing if it is all to be JSON."""
        texts = [it for it in words if isinstance(it, str) and QUOTE not in it]
        if "string" not in kinds or not 0 < len(texts) <= _MAX_WORDS:
            return []
        options = [self._quoted(one_of(texts), may_be_empty="" in texts)]
        options += [_NULL] * (None in words and "null" in kinds)
        allowed = {*kinds, *["integer"] * ("number" in kinds)} - {"null"}
        if rest := [it for it in words if it not in texts and schemas.type_of(it) in allowed]:
            options.append(self._json.value({"enum": rest}))
        return options

    def _of_type(self, kind: str, flat: Schema) -> str | None:
        """Match an alternative's values of one type, unless they are to be JSON."""
        limits = flat.keys() & _LIMITS.get(kind, ())
        if kind == "null":
            return _NULL
        # Counting characters while looking out for the quote takes more fuel than a mask may use.
        if kind == "string" and limits <= {"minLength"} and flat.get("minLength", 0) in (0, 1):
            filled = bool(flat.get("minLength"))
            return self._quoted(without([QUOTE], "/(?s:.+)/" if filled else ANY_TEXT), not filled)
        if kind == "object" and limits <= OBJECT_KEYWORDS:
            spellable = not any(QUOTE in name for name in properties(flat))
            well_formed = flat.get("required", []) == required(flat)
            return self._object(flat) if spellable and well_formed else None
        if kind == "array" and "prefixItems" not in limits:
            items = flat.get("items", True)
            least, most = flat.get("minItems", 0), flat.get("maxItems", 1 << 30)
            counted = type(least) is type(most) is int and 0 <= least <= most > 0
            if counted and not isinstance(items, list) and self._json.is_possible(items):
                return array_of(self._name(items), least, flat.get("maxItems"))
        return None

    def _object(self, flat: Schema) -> str:
        def member(key: str, schema: Any) -> Member:
            return Member(f"{key} {COLON} {self._name(schema)}", COMMA, '"}"')

        listed, needed = properties(flat), set(required(flat))
        groups: tuple[list[Member], ...] = [], [], []
        for name, schema in listed.items():
            if self._json.is_possible(schema) or (name in needed and not self._lenient):
                key = literal(name)
                key = key if _BARE_KEY.fullmatch(name) else self._quoted(key, not name)
                groups[name not in needed].append(member(key, schema))
        if self._json.is_possible(others := flat.get("additionalProperties", True)):
            unlisted = f" & ~{one_of(listed)}" if listed else ""
            bare = self._rules.lexeme(f"/{_BARE_KEY.pattern}/{unlisted}")
            quoted = self._quoted(f"({without([QUOTE])}{unlisted})", "" not in listed)
            groups[2].append(member(f"({bare} | {quoted})", others))
        ends = [self._rules.any_order(*groups)] if any(groups) else []
        ends += [] if groups[0] else ['"}"']
        return f'"{{" ({" | ".join(ends)})'

    def _quoted(self, texts: str, may_be_empty: bool) -> str:
        rules = self._rules
        if QUOTE not in rules.tag_tokens:
            return rules.lexeme(f"{literal(QUOTE)} {texts} {literal(QUOTE)}")
        filled = rules.lexeme(f"{texts} & /(?s:.+)/")
        return f"{rules.tag(QUOTE)} {filled}{'?' * may_be_empty} {rules.tag(QUOTE)}"
