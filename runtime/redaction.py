"""Takes passwords and keys out of text that is about to be shown."""

import re

HIDDEN = "***"

_AFTER_SCHEME = re.compile(r"(?<=://)(?!\[USER:)\S+")  # but not the form that a remedy shows
_BARE_USERINFO = re.compile(r"(?<!\S)(?![/.~])[^\s:]*:(?!//)\S*@")  # user:password@host
_ASSIGNMENT = re.compile(r"(password|api[-_]?key)=\S+", re.IGNORECASE)
_QUOTED_HEADER = re.compile(r"""b(['"])Bearer .*\1""")  # as an HTTP client refuses a bad token


def redact(text: str) -> str:
    """Hide the user, password and query of each URL in `text`, and any `password=` or key."""
    text = _QUOTED_HEADER.sub(HIDDEN, text)
    text = _AFTER_SCHEME.sub(lambda match: _without_credentials(match[0]), text)
    return _ASSIGNMENT.sub(rf"\1={HIDDEN}", _BARE_USERINFO.sub(f"{HIDDEN}@", text))


def redact_value(value: str) -> str:
    """Redact one flag's value, in which a password may also hold spaces."""
    joined = "%20".join(value.split())
    return value if (redacted := redact(joined)) == joined else redacted


def _without_credentials(address: str) -> str:
    userinfo, at, rest = address.rpartition("@")
    if "?" in userinfo:  # either mark may be part of a password
        return HIDDEN
    place, mark, _ = rest.partition("?")
    return f"{HIDDEN}@" * bool(at) + place + f"?{HIDDEN}" * bool(mark)
