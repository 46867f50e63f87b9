"""The grammar of an XML call's parameters, which may come in any order."""

from typing import Any

from runtime.api.chat.tools import Tool
from runtime.api.chat.xml_text import FUNCTION_END, KEY, PARAMETER, PARAMETER_END
from runtime.api.errors import bad_field
from runtime.api.grammar import schemas
from runtime.api.grammar.alternatives import TooIntricate, alternatives, properties, required
from runtime.api.grammar.any_order import MAX_ALTERNATIVES, OBJECT_KEYWORDS, JsonRules
from runtime.api.grammar.lark import ANY_TEXT, LarkRules, Member, literal, one_of, without
from runtime.api.grammar.schemas import Schema

_NEXT = (PARAMETER, FUNCTION_END)
# Elsewhere in a line the closing tag is text, as in many XML files.
_MARKUP = (
    *(f"\n{each}" for each in (PARAMETER_END, *_NEXT)),
    *(PARAMETER_END + it for it in _NEXT),
)
_FILLED = f"(/(?s:.+)/ & ~{literal(PARAMETER_END)})"
# A model that leaves the closing tag out must not be made to go on inside the value.
_CLOSER = f"{literal(chr(10) + PARAMETER_END)}?"
_MORE, _LAST = (f"{_CLOSER} {literal(chr(10) + each)}" for each in _NEXT)
_MAX_WORDS = 4096  # of an enumeration that is written without quotes


class XmlParameters:
    """Writes the Lark rules for a tool's parameters in the XML form of calls.

    Strings are bare text where a lexeme can describe them. All other values are JSON, so a string
    with a `pattern` has quotes.
    """

    def __init__(self, tool: Tool) -> None:
        self._tool = tool
        self._root = tool.arguments_schema()
        self._branches = self._find_branches()
        self._listed = [properties(each) for each in self._branches]
        self.quoted = {
            key
            for listed in self._listed
            for key, schema in listed.items()
            if self._bare_text(schema) is None
        }

    def rule(self, rules: LarkRules) -> str:
        """Match all from the first parameter to `</function>`."""
        values = JsonRules(rules, self._root, lenient=not self._tool.strict)
        options = []
        for branch, listed in zip(self._branches, self._listed, strict=True):
            if (
                not listed
                and branch.get("additionalProperties") is not False
                and not self._tool.strict
            ):
                options.append(any_parameters(rules))
                continue
            needed, optional, names = list[Member](), list[Member](), set(required(branch))
            for key, schema in listed.items():
                if values.is_possible(schema) or (key in names and self._tool.strict):
                    member = self._member(key, schema, rules, values)
                    (needed if key in names else optional).append(member)
            if needed or optional:
                options.append(f"{literal(PARAMETER)} {rules.any_order(needed, optional)}")
            options += [] if needed else [literal(FUNCTION_END)]
        return rules.rule(" | ".join(options))

    def _find_branches(self) -> list[Schema]:
        try:
            branches = alternatives(self._root, self._root)
        except TooIntricate:
            branches = []
        others = {key for each in branches for key in schemas.keywords(each)} - OBJECT_KEYWORDS
        if not 0 < len(branches) <= MAX_ALTERNATIVES:
            branches, others = [{}], {"anyOf"}
        if self._tool.strict and others:
            raise bad_field(
                self._tool.field,
                f"has {min(others)} at the top of its schema, which this model's form of calls "
                "cannot enforce; list the arguments under properties, or turn strict off",
            )
        return branches

    def _member(self, key: str, schema: Any, rules: LarkRules, values: JsonRules) -> Member:
        if not KEY.fullmatch(key):
            raise bad_field(
                self._tool.field,
                "has a property whose name is empty or holds <, > or a line break, "
                "which this model's form of calls cannot spell; rename it",
            )
        head = literal(f"{key}>\n")
        if key in self.quoted:
            return Member(
                f"{head} {values.value(schema)}", rules.lexeme(_MORE), rules.lexeme(_LAST)
            )
        return _text_member(head, f"({self._bare_text(schema)})", rules)

    def _bare_text(self, schema: Any) -> str | None:
        """Return the lexeme for a string without quotes, which may be optional."""
        try:
            flats = alternatives(schema, self._root)
        except TooIntricate:
            return None
        texts, words, nullable = [], [], False
        for flat in flats:
            kinds, narrowing = set(schemas.named_types(flat)), flat.keys() - {"type"}
            if narrowing in ({"enum"}, {"const"}):
                listed = [flat["const"]] if "const" in flat else flat["enum"]
                if not isinstance(listed, list) or (kinds and "string" not in kinds):
                    return None
                nullable |= None in listed and (not kinds or "null" in kinds)
                words += [each for each in listed if each is not None]
                continue
            least = flat.get("minLength", 0)
            # Counting characters while looking out for tags takes more fuel than a mask may use.
            if (
                not kinds
                or kinds - {"string", "null"}
                or narrowing - {"minLength"}
                or least not in (0, 1)
            ):
                return None
            nullable |= "null" in kinds
            texts += [without(_MARKUP, _FILLED if least else ANY_TEXT)] * ("string" in kinds)
        if len(words) > _MAX_WORDS or not all(_can_be_bare(each, nullable) for each in words):
            return None
        texts += [one_of(words)] if words else []
        return " | ".join([*texts, *['"null"'] * nullable]) if texts else None


def any_parameters(rules: LarkRules) -> str:
    """Match all from the first parameter to `</function>`, for a schema that is not enforced."""
    member = _text_member(rules.lexeme(f'/{KEY.pattern}/ ">\\n"'), without(_MARKUP), rules)
    members = f"({member.head} {member.more})* {member.head} {member.last}"
    return rules.rule(f"{literal(PARAMETER)} {members} | {literal(FUNCTION_END)}")


def _text_member(head: str, text: str, rules: LarkRules) -> Member:
    return Member(head, rules.lexeme(f"{text} {_MORE}"), rules.lexeme(f"{text} {_LAST}"))


def _can_be_bare(word: Any, nullable: bool) -> bool:
    if (
        not isinstance(word, str)
        or not word
        or any(each in word for each in (PARAMETER_END, *_MARKUP))
    ):
        return False
    return not (nullable and word.strip().lower() in ("null", "none"))
