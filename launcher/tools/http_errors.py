"""What another server said went wrong, as one short line."""

import re
from typing import Any

import httpx

from runtime.redaction import HIDDEN, redact

_QUOTED_CHARACTERS = 300


def complaint(response: httpx.Response) -> str:
    try:
        error = response.json()["error"]
    except (ValueError, LookupError, TypeError):
        error = response.text
    return error_message(error, response.request) or response.reason_phrase


def error_message(error: Any, request: httpx.Request) -> str:
    """Return the text of a body's or an event's `error`, which is OpenAI's object or plain text.

    Some servers and proxies quote the request's key, so that is hidden.
    """
    text = str(error.get("message", error) if isinstance(error, dict) else error)
    if key := request.headers.get("authorization", "").partition(" ")[2]:
        text = re.sub(rf"(?<![a-zA-Z0-9]){re.escape(key)}(?![a-zA-Z0-9])", HIDDEN, text)
    return one_line(redact(text))


def one_line(text: str) -> str:
    return " ".join(text.split())[:_QUOTED_CHARACTERS]
