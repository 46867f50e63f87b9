"""A server's address, as people type it."""

import httpx

from runtime.errors import BootError
from runtime.redaction import redact_value


def http_url(text: str) -> str:
    """With a scheme, and without a final slash."""
    try:
        parsed = httpx.URL(text if "://" in text else f"http://{text}")
        good = parsed.scheme in ("http", "https") and parsed.host and (parsed.port or 0) < 1 << 16
    except httpx.InvalidURL:
        good = False
    if not good:
        shown = redact_value(text)
        raise BootError(f"{shown!r} is not an HTTP address; give one like http://localhost:30000")
    return str(parsed).rstrip("/")
