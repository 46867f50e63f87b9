"""Keeps the spelling of a control token in a client's text from becoming that token."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import tokenizers

# Put inside a control token's text, this keeps it from matching. The normalizer, which runs after
# control tokens are matched, takes it out again. Both ends are Unicode noncharacters.
MARK = "\ufdd0seam\ufdef"
_ESCAPED = ascii(MARK)[1:-1]


def escaping_tokenizer(definition: dict[str, Any], control: dict[int, str]) -> tokenizers.Tokenizer:
    """Build a tokenizer that matches control tokens in the raw text, then drops escape marks."""
    unmark = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
    normalizers = [unmark, definition["normalizer"]] if definition["normalizer"] else [unmark]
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


def escape(value: Any, starts: re.Pattern[str]) -> Any:
    """Put an escape mark after every match, in all the strings and keys of a JSON value."""
    if isinstance(value, str):
        # A function as the replacement lets other threads run between matches.
        return starts.sub(lambda first: first[0] + MARK, value)
    if isinstance(value, dict):
        return {escape(key, starts): escape(each, starts) for key, each in value.items()}
    return [escape(each, starts) for each in value] if isinstance(value, list) else value


def restore(text: str) -> str:
    """Restore the marks that a template has printed in ASCII, which the model would read."""
    return text.replace(_ESCAPED, MARK)


def first_characters(words: Iterable[str]) -> re.Pattern[str]:
    """Match the first character of every occurrence of a word, also where they overlap."""
    rests = defaultdict(list)
    for word in words:
        rests[word[0]].append(re.escape(word[1:]))
    choices = [f"{re.escape(first)}(?={'|'.join(rest)})" for first, rest in rests.items()]
    return re.compile("|".join(choices) or "(?!)")
