"""The values of --allowed-origins and --allowed-hosts, in the form that browsers send them."""

import re
from contextlib import suppress
from ipaddress import IPv6Address
from urllib.parse import urlsplit

from runtime.errors import BootError

_DEFAULT_PORTS = {("http", 80), ("https", 443)}
_NAME = re.compile(r"[\w.-]+|[0-9a-f:.]+")


def canonical_origin(text: str) -> str:
    """Turn `https://App.example:443/` into `https://app.example`."""
    if text in ("*", "null"):
        return text
    with suppress(ValueError):
        parts = urlsplit(text)
        name, port = (parts.hostname or "").encode("idna").decode(), parts.port
        extras = parts.path.strip("/") or parts.query or parts.fragment or "@" in parts.netloc
        if parts.scheme and _NAME.fullmatch(name) and not extras:
            suffix = "" if port is None or (parts.scheme, port) in _DEFAULT_PORTS else f":{port}"
            return f"{parts.scheme}://{f'[{name}]' if ':' in name else name}{suffix}"
    raise BootError(
        f"--allowed-origins has {text!r}, which is not an origin; give a scheme, a host and any "
        "port, such as http://localhost:5173, or * alone"
    )


def canonical_host(text: str) -> str:
    """Turn `LLM.example:8443`, or a URL of it, into `llm.example`. It may begin with `*.`."""
    if text == "*":
        return text
    with suppress(ValueError):
        return str(IPv6Address(text))
    with suppress(ValueError):
        parts = urlsplit(text if "://" in text else f"//{text}")
        name, _ = (parts.hostname or "").encode("idna").decode(), parts.port
        is_range = "://" not in text and parts.path.strip("/")  # such as 10.0.0.0/8
        if _NAME.fullmatch(name.removeprefix("*.")) and "@" not in parts.netloc and not is_range:
            return name.removesuffix(".")
    raise BootError(
        f"--allowed-hosts has {text!r}, which is not a host's name; give one such as "
        "llm.example.com or *.example.com"
    )
