"""Finds where a bare value of an XML call ends.

Values have no escapes, so one may quote the call's own markup. And models leave closing tags out.
A value is passed on as it arrives until a tag turns up that is not plainly its end. Then the rest
of the reply decides, in this order:

1. A later `</parameter>` that no tag opens is the end, and all before it was quoted.
2. Else the closing tag is missing, and the next parameter or the call's end stands in for it.
3. If the value would then hold stray markup, the call is malformed.
"""

import re
from collections.abc import Callable, Collection, Container
from difflib import SequenceMatcher
from typing import Literal, NamedTuple

from runtime.api.chat.scanner import MalformedText, Reading, Scanner, Sink
from runtime.api.chat.template import CALL, CALL_END

FUNCTION, FUNCTION_END = "<function=", "</function>"
PARAMETER, PARAMETER_END = "<parameter=", "</parameter>"
KEY = re.compile(r"[^<>\n]+")

_TAGS = (PARAMETER_END, PARAMETER, FUNCTION_END, CALL_END, CALL, FUNCTION)
_ELEMENT = "<parameter"  # of an XML file, whose closing tag is the same as a call's
_OPENERS = (PARAMETER, _ELEMENT)
_TAG = re.compile("|".join((*_TAGS, rf"{_ELEMENT}(?=>|\s[^<>]{{0,256}}(?<!/)>)")))
_FUNCTION_TAG = re.compile(rf"<function[=\s>]|{FUNCTION_END}")
_BLANKS = re.compile(r"[ \t]+")
_ENDS_LINE = re.compile(r"[^<>\n]{0,256}>\n")
_CALLED = re.compile(rf"(?:{CALL}\s*)?{FUNCTION}([^<>\n]{{1,256}})>")
_OTHER_CLOSER = re.compile(r"</\s*(?:param|invoke|arg)")
_AFTER_DAMAGE = re.compile(
    rf"\s*<\w|(?:\s*(?:{FUNCTION_END}|{CALL_END})){{0,4}}\s*(?:\Z|{PARAMETER_END})"
)
_NEXT_LINE = re.compile(r"\s*(.{0,256})")
_BROKEN_OPENER = re.compile(rf"^{_ELEMENT}\W+(?:name=\W*)?([\w-]+)", re.MULTILINE)
_KEY = re.compile(r"([^<>\n]{1,256})>(\n?)")
_NEXT_CALL = rf"\s*(?:{CALL}|{FUNCTION}|\Z)"
_CLEAN = re.compile(rf"\s*(?:{PARAMETER}|{FUNCTION_END}(?:\s*{CALL_END})?{_NEXT_CALL})")
_LOOSE = re.compile(rf"\s*(?:{PARAMETER}|{FUNCTION_END}|{CALL_END}|{CALL}|{FUNCTION})")
_CALL_OVER = re.compile(rf"\s*{CALL_END}|{_NEXT_CALL}")


class NextMarkup(NamedTuple):
    """The markup that could follow the value of `key`, were its closing tag missing."""

    key: str
    parameter: Callable[[str], bool]  # whether one of this name may still come
    tools: Container[str]


def read_exact(scanner: Scanner, sink: Sink) -> Reading[None]:
    """Read a value that a grammar has kept free of markup at the start of a line."""
    ends = (PARAMETER_END, PARAMETER, FUNCTION_END)
    yield from scanner.take("\n")
    while not (gap := (yield from scanner.until(ends, sink))).endswith("\n"):
        if (yield from scanner.sees_any(f"{PARAMETER_END}\n{each}" for each in ends[1:])):
            gap += "\n"  # the model has closed the value on its last line
            break
        sink(gap + (yield from scanner.character()))
    if not (yield from scanner.sees_any(ends)):
        raise MalformedText
    sink(gap[:-1])
    yield from scanner.take(PARAMETER_END)


def read(scanner: Scanner, sink: Sink, due: NextMarkup) -> Reading[None]:
    """Read a value and its closing tag, if it has one."""
    start = scanner.position
    if (yield from scanner.run(_BLANKS)) and not (yield from scanner.sees("\n")):
        scanner.rewind(start)
    start = scanner.position
    block = yield from scanner.take("\n")  # or the value stands on the line of its tags
    gap = yield from scanner.until(_TAGS, sink)
    tag = scanner.position
    passed = tag - len(gap) - start
    starts_line = gap.endswith("\n") or tag == start + 1
    if (starts_line or not block) and (yield from _plain_end(scanner)):
        return sink(gap.removesuffix("\n"))
    scanner.rewind(start)
    text = yield from scanner.preview()
    try:
        end = _quoting_end(text, block) or _mended_end(text, block, due, scanner.cut)
        stop = _before_indent(text, end) if block else end.start()
    except MalformedText:
        # The calls that it may quote are text too.
        yield from scanner.take(text if scanner.cut else text[: _function_end(text, 0)])
        yield from scanner.peek()
        raise
    sink(text[passed:stop].removesuffix("\n"))
    yield from scanner.take(text[: end.end() if end[0] == PARAMETER_END else end.start()])


def _plain_end(scanner: Scanner) -> Reading[bool]:
    """Take a closing tag, if another parameter follows, or the call's end and no text."""
    if not (yield from scanner.take(PARAMETER_END)):
        return False
    yield from scanner.spaces()
    if (yield from scanner.sees(PARAMETER)):
        return True
    after = scanner.position
    if not (yield from scanner.take(FUNCTION_END)):
        return False
    yield from scanner.spaces()
    yield from scanner.take(CALL_END)
    yield from scanner.spaces()
    plain = (yield from scanner.sees_any((CALL, FUNCTION))) or scanner.exhausted
    scanner.rewind(after)
    return plain


def _starts_line(tag: re.Match[str]) -> bool:
    return tag.string[tag.start() - 1 : tag.start()] == "\n"


def _opened_key(tag: re.Match[str], block: bool) -> str | None:
    """Return the key after `<parameter=`, unless the tag stands in the middle of a line."""
    key = _KEY.match(tag.string, tag.end())
    return key[1] if key and (key[2] or _starts_line(tag) or not block) else None


def _opening(tag: re.Match[str], block: bool) -> Literal["own line", "tag", "mention"]:
    """Say how much an opening tag looks like one that a closing tag will follow."""
    if _starts_line(tag) and _ENDS_LINE.match(tag.string, tag.end()):
        return "own line"
    return "tag" if tag[0] == PARAMETER and _opened_key(tag, block) is not None else "mention"


def _quoting_end(text: str, block: bool) -> re.Match[str] | None:
    """Find the closing tag that no tag in `text` opens, and that the call goes on after."""
    opened: list[str] = []
    loose = None
    for tag in _TAG.finditer(text):
        if tag[0] in _OPENERS:
            opened.append(_opening(tag, block))
        elif tag[0] == FUNCTION and loose and _starts_line(tag):
            break
        elif tag[0] == PARAMETER_END:
            while opened[-1:] == ["mention"] and _starts_line(tag):
                opened.pop()
            if opened:
                if opened[-1] != "own line" or _starts_line(tag) or _LOOSE.match(text, tag.end()):
                    opened.pop()
            elif (_starts_line(tag) or not block) and _CLEAN.match(text, tag.end()):
                return tag
            elif _LOOSE.match(text, tag.end()):
                loose = loose or tag
    return loose


def _mended_end(text: str, block: bool, due: NextMarkup, cut: bool) -> re.Match[str]:
    """Find the end of a value if every later closing tag has an opening one."""
    quotes = opened = False
    again: dict[str, int] = {}
    for tag in _TAG.finditer(text):
        if tag[0] in _OPENERS:
            opened = True
            name = _opened_key(tag, block) if tag[0] == PARAMETER else None
            if name is not None and due.parameter(name):
                if again.get(name, -1) < tag.end():
                    again[name] = _comes_again(tag, name)
                if again[name] < 0:
                    break
            elif name is not None and _opening(tag, block) == "own line":
                raise MalformedText  # an unknown or repeated parameter, or only text
        elif tag[0] == PARAMETER_END:
            # After an opening tag it may be quoted too, so it needs all the signs of an end.
            clean = (_starts_line(tag) or not block) and _CLEAN.match(text, tag.end())
            if (clean and not cut) if opened else _LOOSE.match(text, tag.end()):
                return tag
        elif tag[0] in (FUNCTION_END, CALL_END):
            if _CALL_OVER.match(text, tag.end()) or (tag[0] == CALL_END and _starts_line(tag)):
                break
        elif not quotes and _starts_line(tag) and _is_next_call(tag, due.tools):
            break
        quotes = True
    else:
        raise MalformedText
    # In a reply that was cut, the tag that would have shown a quotation may not have come yet.
    if cut or quotes or _has_wrong_closer(text[: tag.start()], due):
        raise MalformedText
    return tag


def _before_indent(text: str, end: re.Match[str]) -> int:
    """Return where a value stops, given that the tag `end` may be indented."""
    stop = len(text[: end.start()].rstrip(" \t"))
    if stop == end.start() or text[stop - 1] != "\n":
        return end.start()
    if text[1] in " \t":  # either all the call is indented, or the tag belongs to the value
        raise MalformedText
    return stop


def _function_end(text: str, start: int) -> int | None:
    """Find the first `</function>` from `start` on that no tag opens."""
    depth = 0
    for tag in _FUNCTION_TAG.finditer(text, start):
        depth += -1 if tag[0] == FUNCTION_END else 1
        if depth < 0:
            return tag.start()
    return None


def _is_next_call(tag: re.Match[str], tools: Container[str]) -> bool:
    """Whether a call starts here that is not quoted, as it is if the outer call ends later."""
    call = _CALLED.match(tag.string, tag.start())
    return bool(call and call[1] in tools) and _function_end(tag.string, tag.start()) is None


def _comes_again(tag: re.Match[str], name: str) -> int:
    """Find where the same call opens this parameter again after a closing tag, or return -1."""
    text, start = tag.string, tag.end()
    at = text.find(f"{PARAMETER_END}\n{PARAMETER}{name}>", start)
    return at if at < 0 or text.find(FUNCTION_END, start, at) < 0 else -1


def _has_wrong_closer(value: str, due: NextMarkup) -> bool:
    """Whether a value that lacks its closing tag has a broken one, or another in its place."""
    line = value.rstrip().rpartition("\n")[2].strip()
    last = line[max(line.rfind("<"), 0) :]
    if _OTHER_CLOSER.match(last) or (line and PARAMETER_END.startswith(last)):
        return True
    if value.count(f"</{due.key}>") > value.count(f"<{due.key}") or last == f"</{due.key}>":
        return True
    tail = last[-len(PARAMETER_END) - 2 :]
    return bool({*"<>/"} & {*tail}) and SequenceMatcher(None, tail, PARAMETER_END).ratio() > 0.8


def holds_damage(value: str, missing: Collection[str], incomplete: bool) -> bool:
    """Whether half of a parameter's markup in a value is rather what is left of another parameter.

    The call has not given the `missing` arguments, and is `incomplete` if it requires one.
    """
    opened: list[int] = []
    for tag in _TAG.finditer(value):
        if tag[0] in _OPENERS:
            opened.append(tag.start())
        elif tag[0] == PARAMETER_END and opened:
            opened.pop()
        elif tag[0] == PARAMETER_END and value.strip() != PARAMETER_END:
            before = value[tag.start() - 1 : tag.start()]
            if before not in (" ", "\t") and _AFTER_DAMAGE.match(value, tag.end()):
                return True
            if before in ("", "\n") and (line := _NEXT_LINE.match(value, tag.end())):
                named = any(key in line[1] for key in missing) and bool({*"<>="} & {*line[1]})
                if named or incomplete:
                    return True
    names = (_BROKEN_OPENER.match(value, at) for at in opened)
    return any(name and name[1] in missing for name in names)
