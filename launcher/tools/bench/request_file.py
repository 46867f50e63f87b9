"""Reads requests from a JSONL file."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from launcher.tools.bench.loads import Body
from runtime.errors import BootError

_NOT_EMPTY = msgspec.Meta(min_length=1)
_Count = Annotated[int, msgspec.Meta(ge=1)]
_EXAMPLE = 'write one object a line, such as {"prompt": "Hello", "max_tokens": 16}'


class _Checked(msgspec.Struct):
    """The fields of a `--file` request that `bench` validates. The server judges the rest."""

    prompt: Annotated[str, _NOT_EMPTY] | Annotated[list[int], _NOT_EMPTY] | None = None
    messages: Annotated[list[dict[str, Any]], _NOT_EMPTY] | None = None
    max_tokens: _Count | None = None
    max_completion_tokens: _Count | None = None


def read_requests(path: Path, max_tokens: int) -> list[Body]:
    """Read a JSONL file of requests. `max_tokens` is for the lines that give no limit."""
    try:
        text = path.read_text("utf-8-sig")
    except OSError as error:
        raise BootError(f"cannot read {path}: {error.strerror}; check --file") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise BootError(f"{path}, line {number}: not UTF-8; save the file as UTF-8") from None
    bodies = []
    # str.splitlines would also split at characters that JSON allows inside a string.
    for number, line in enumerate(text.split("\n"), 1):
        # Files that were joined keep their byte order marks.
        if line := line.lstrip("\ufeff").strip():
            try:
                bodies.append(_parse(line, max_tokens))
            except (ValueError, RecursionError) as error:
                raise BootError(f"{path}, line {number}: {error}; {_EXAMPLE}") from None
    if not bodies:
        raise BootError(f"{path} holds no requests; {_EXAMPLE}")
    return bodies


def _parse(line: str, max_tokens: int) -> Body:
    fields = msgspec.json.decode(line, type=dict[str, Any])
    checked = msgspec.convert(fields, _Checked)
    if (checked.prompt is None) == (checked.messages is None):
        raise ValueError('it needs either "prompt" or "messages"')
    body = {name: value for name, value in fields.items() if value is not None}
    if checked.max_tokens is None and checked.max_completion_tokens is None:
        body["max_tokens"] = max_tokens
    return body
