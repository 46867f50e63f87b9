"""Keeps the spelling of a control token in a client's text from becoming that token."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import tokenizers

# Put inside a control token's text, this keeps it from matching. The normalizer, which runs after
# control tokens are matched, takes it out again. Both ends are Unicode noncharacters.
SEAM = "\ufdd0seam\ufdef"
_ESCAPED = ascii(SEAM)[1:-1]


def seam_tokenizer(definition: dict[str, Any], control: dict[int, str]) -> tokenizers.Tokenizer:
    """The tokenizer that matches control tokens in the raw text only, and then drops seams."""
    unseam = {"type": "Replace", "pattern": {"String": SEAM}, "content": ""}
    normalizers = [unseam, definition["normalizer"]] if definition["normalizer"] else [unseam]
    changes = {
        "added_tokens": [
            token | {"normalized": False} if token["id"] in control else token
            for token in definition["added_tokens"]
        ],
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "truncation": None,
        "padding": None,
    }
    return tokenizers.Tokenizer.from_str(json.dumps(definition | changes))


def seamed(value: Any, starts: re.Pattern[str]) -> Any:
    """With a seam after every match, in all the strings and keys of a JSON value."""
    if isinstance(value, str):
        # A function as the replacement lets other threads run between matches.
        return starts.sub(lambda first: first[0] + SEAM, value)
    if isinstance(value, dict):
        return {seamed(key, starts): seamed(each, starts) for key, each in value.items()}
    return [seamed(each, starts) for each in value] if isinstance(value, list) else value


def unescaped(text: str) -> str:
    """A template that prints a list, or JSON in ASCII, escapes the seams. The model would read
    those as words."""
    return text.replace(_ESCAPED, SEAM)


def first_characters(words: Iterable[str]) -> re.Pattern[str]:
    """Matches the first character of every occurrence of a word, also where they overlap."""
    rests = defaultdict(list)
    for word in words:
        rests[word[0]].append(re.escape(word[1:]))
    choices = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile("|".join(choices) or "(?!)")
