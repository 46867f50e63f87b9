"""Pieces of grammars in llguidance's dialect of Lark."""

import json

from llguidance import LLMatcher

from runtime.api.errors import bad_field

MAX_GRAMMAR_LENGTH = 512 << 10
ANY_TEXT = "/(?s:.*)/"


class LarkRules:
    """Collects the rules of one Lark grammar, and bounds its length."""

    def __init__(self, field: str) -> None:
        self._field = field
        self._lines: list[str] = []
        self._length = 0

    def rule(self, body: str) -> str:
        """Add a rule, and return its name."""
        return self._add(f"r{len(self._lines)}", body)

    def lexeme(self, body: str) -> str:
        """Add a regular expression, which matches as much as it can, and return its name."""
        return self._add(f"L{len(self._lines)}", body)

    def grammar(self, start: str) -> str:
        return LLMatcher.grammar_from_lark("\n".join([f"start: {start}", *self._lines]))

    def _add(self, name: str, body: str) -> str:
        self._length += len(body)
        if self._length > MAX_GRAMMAR_LENGTH:
            raise bad_field(
                self._field,
                f"makes a grammar of more than {MAX_GRAMMAR_LENGTH >> 10} KiB; "
                "send fewer or smaller schemas",
            )
        self._lines.append(f"{name}: {body}")
        return name


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def without(word: str, texts: str = ANY_TEXT) -> str:
    """Write the part of a lexeme that matches those of `texts` that do not contain a word."""
    return f"({texts} & ~({ANY_TEXT} {literal(word)} {ANY_TEXT}))"
