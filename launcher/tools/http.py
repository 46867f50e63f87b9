"""What the tools' HTTP clients share: a server's address, its key, and its error messages."""

import re
from typing import Any

import httpx

from runtime.errors import BootError
from runtime.redaction import HIDDEN, redact, redact_value

_QUOTED_CHARACTERS = 300


def response_error(response: httpx.Response) -> str:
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


def http_url(text: str) -> str:
    """Return a typed address with a scheme, and without a final slash."""
    try:
        parsed = httpx.URL(text if "://" in text else f"http://{text}")
        good = parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 1 << 16
    except httpx.InvalidURL:
        good = False
    if not good:
        shown = redact_value(text)
        raise BootError(f"{shown!r} is not an HTTP address; give one like http://localhost:30000")
    return str(parsed).rstrip("/")


def bearer(flag: str, key: str | None) -> dict[str, str]:
    """Return the headers that send a pasted key."""
    if not key or not key.strip():
        return {}
    if not (key.isascii() and key.strip().isprintable()):
        raise BootError(f"{flag} has characters that a header cannot hold; copy it again")
    return {"Authorization": f"Bearer {key.strip()}"}
