"""The parts of a message or of a tool's result, as text for a model that reads nothing else."""

import base64
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from runtime.api.chat.template import to_json
from runtime.api.errors import bad_field, missing

_TEXTS = ("text", "input_text", "output_text", "reasoning_text", "summary_text")
_MEDIA = re.compile("image|screenshot|audio|video")
_DATA_URL = re.compile(r"data:[\w/+.;=-]{0,128};base64,")
# Claude Code starts its system prompt with such a line, and gateways pass it on to every API. It
# differs from request to request, so with it no prefix would ever be found in the cache.
_BILLING = re.compile(
    r"^x-anthropic-billing-header:(?:(?: *[\w-]++=[^;\s]*+;?)++ *|.*)[\r\n]*", re.MULTILINE
)


class _File(Struct, frozen=True):
    """The `file` of a part in OpenAI's chat."""

    filename: str | None = None
    file_data: str | None = None


class ContentPart(Struct, frozen=True, omit_defaults=True):
    """One part of a message's `content` list, with what any of the APIs' kinds has to read."""

    type: str = "text"
    text: str | None = None
    thinking: Any = None
    refusal: str | None = None
    content: Any = None
    title: str | None = None
    context: str | None = None
    source: Any = None
    tool_name: str | None = None
    tabs: Any = None
    resource: Any = None
    file: _File | None = None
    filename: str | None = None
    file_data: str | None = None


Parts = str | list[ContentPart | str]


class Content(NamedTuple):
    """The text of some parts, in which each piece of media has become a note."""

    text: str
    words: str = ""  # the text without those notes
    media: tuple[str, str] | None = None  # the first piece's field and type


def plain(text: str) -> Content:
    return Content(text, text)


def read(content: str | Sequence[ContentPart | str] | None, field: str) -> Content:
    if content is None or isinstance(content, str):
        return plain(content or "")
    return joined(read_part(part, f"{field}[{at}]") for at, part in enumerate(content))


def joined(pieces: Iterable[Content]) -> Content:
    kept = [each for each in pieces if each.text]
    return Content(
        "\n".join(each.text for each in kept),
        "\n".join(each.words for each in kept if each.words),
        next((each.media for each in kept if each.media), None),
    )


def read_part(part: ContentPart | str, field: str) -> Content:
    if isinstance(part, str):
        return plain(part)
    if _MEDIA.search(part.type):
        return _note(part, field)
    if part.text is not None and (part.text or part.type in _TEXTS):
        return plain(part.text)
    match part.type:
        case kind if kind in _TEXTS:
            raise missing(f"{field}.text")
        case "refusal":
            return plain(part.refusal or "")
        case "tool_reference":
            return plain(f"[the tool {part.tool_name} is available]")
        case "search_result":
            head = [plain(each) for each in (part.title, part.source) if isinstance(each, str)]
            return joined([*head, read_any(part.content, f"{field}.content")])
        case "document":
            return _document(part, field)
        case "file" | "input_file":
            file = part.file or _File(part.filename, part.file_data)
            if (text := _decoded(file.file_data)) is None:
                return _note(part, field, file.filename)
            return joined([plain(file.filename or ""), plain(text)])
    if (value := part.content or part.resource or part.tabs) is not None:
        return read_any(value, f"{field}.content")
    return _note(part, field)


def read_any(value: Any, field: str) -> Content:
    """Read a tool's result of any shape: a text, parts, or else JSON."""
    if value is None or isinstance(value, str):
        return plain(value or "")
    listed = enumerate(value if isinstance(value, list) else [value])
    return joined(_read_entry(each, f"{field}[{at}]") for at, each in listed)


def legible(value: Any) -> Any:
    """Return JSON without its nulls, its encrypted fields and its encoded media."""
    if isinstance(value, list):
        return [legible(each) for each in value]
    if not isinstance(value, dict):
        return left_out("file") if isinstance(value, str) and _DATA_URL.match(value) else value
    if value.get("type") == "base64":
        return left_out("file")
    return {
        key: legible(each)
        for key, each in value.items()
        if each is not None and key != "cache_control" and not key.startswith("encrypted_")
    }


def without_media(value: Any) -> Any:
    """Return a tool's result that `read_any` reads the same, without the bytes of its media."""
    if isinstance(value, list):
        return [without_media(each) for each in value]
    kind = value.get("type") if isinstance(value, dict) else None
    return {"type": kind} if isinstance(kind, str) and _MEDIA.search(kind) else value


def left_out(what: str) -> str:
    return f"[{what} left out: this model reads only text, and cannot see it]"


def without_billing(text: str) -> str:
    """Take Claude Code's billing line out of a system prompt."""
    rest, found = _BILLING.subn("", text)
    return rest.rstrip("\n") if found and not text.endswith("\n") else rest


def _read_entry(value: Any, field: str) -> Content:
    kind = value.get("type") if isinstance(value, dict) else None
    if isinstance(kind, str) and _MEDIA.search(kind):
        return _note(ContentPart(kind), field)
    parts = (*_TEXTS, "tool_reference", "search_result", "document", "file", "input_file")
    if kind in parts:
        try:
            return read_part(msgspec.convert(value, ContentPart), field)
        except msgspec.ValidationError as error:
            raise bad_field(field, f"is not valid ({str(error)[:200]}); correct it") from None
    return plain(value if isinstance(value, str) else to_json(legible(value)))


def _document(part: ContentPart, field: str) -> Content:
    source = part.source if isinstance(part.source, dict) else {}
    if source.get("type") == "content":
        body = read_any(source.get("content"), f"{field}.source.content")
    elif isinstance(data := source.get("data"), str) and source.get("type") == "text":
        body = plain(data)
    else:
        text = _decoded(data) if isinstance(data, str) else None
        body = _note(part, field) if text is None else plain(text)
    return joined([plain(part.title or ""), plain(part.context or ""), body])


def _decoded(data: str | None) -> str | None:
    """Return the text of a file in base64, with or without a data URL's head. None if binary."""
    if not data or data.startswith(("data:application/pdf", "data:image/")):
        return None
    try:
        text = base64.b64decode(data.rpartition(",")[2]).decode("utf-8-sig")
    except ValueError:
        return None
    return None if not text or "\0" in text or text.startswith("%PDF") else text


def _note(part: ContentPart, field: str, name: str | None = None) -> Content:
    found = _MEDIA.search(part.type)
    kind = found[0] if found else part.type.removeprefix("input_")[:64]
    return Content(left_out(f"{kind} {name}" if name else kind), "", (field, part.type[:64]))
