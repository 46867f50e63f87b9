import codecs
from collections.abc import Container, Iterable, Sequence
from itertools import filterfalse, islice

from runtime.api.chat.tokenizer import Tokenizer


class IncrementalDetokenizer:
    """Turns a reply's token bytes into text as they arrive. It releases only whole characters."""

    def __init__(self) -> None:
        self.length = 0  # characters released
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, data: bytes) -> str:
        text = self._decoder.decode(data)
        self.length += len(text)
        return text

    def flush(self) -> str:
        """Return the rest, since no more tokens will come."""
        return self._decoder.decode(b"", final=True)


class ReplyDecoder:
    """Turns a reply's tokens, as they arrive, into the text that the tokenizer itself decodes.

    Only under byte-level BPE does a token always spell the same. Elsewhere its text depends on
    the token before it: SentencePiece drops a text's first space, and WordPiece puts spaces
    between words. SentencePiece's byte tokens are decoded as a run, all of which is replaced if
    any is invalid, so a run is held until it ends.
    """

    def __init__(
        self,
        tokenizer: Tokenizer,
        before: Sequence[int],
        hidden: Container[int],
        stops: Iterable[str] = (),
    ) -> None:
        """The text goes on from that of the tokens `before`. `hidden` tokens have none. A
        character that may complete one of `stops` is not held."""
        self.offset = 0  # the characters before the last token that was pushed
        self._tokenizer = tokenizer
        self._hidden = hidden
        self._stop_ends = tuple(each[-1].encode() for each in stops)
        self._text = IncrementalDetokenizer()
        self._run: list[int] = []
        self._run_characters = 0
        shown = (it for it in reversed(before) if it not in hidden and tokenizer.has_name(it))
        self._last = [*islice(filterfalse(tokenizer.is_fallback_byte, shown), 1)]

    def push(self, token: int) -> str:
        tokenizer = self._tokenizer
        self.offset = self._text.length + self._run_characters
        if token in self._hidden:
            return ""
        if tokenizer.byte_level:
            return self._text.push(tokenizer.token_bytes(token))
        if tokenizer.is_fallback_byte(token):
            return self._hold(token)
        if not tokenizer.has_name(token):
            return ""
        held = self._end_run()
        self.offset = self._text.length
        text, self._last = self._after_last([token]), [token]
        return held + text

    def flush(self) -> str:
        """Return the rest, since no more tokens will come."""
        return self._end_run() + self._text.flush()

    def _hold(self, token: int) -> str:
        self._run.append(token)
        tail = b"".join(map(self._tokenizer.token_bytes, self._run[-4:]))
        if tail[-1] & 0xC0 != 0x80:  # it starts a character
            self._run_characters += 1
        elif self._run_characters:
            self.offset -= 1
        return self._end_run() if tail.endswith(self._stop_ends) else ""

    def _end_run(self) -> str:
        run, self._run, self._run_characters = self._run, [], 0
        text = self._after_last(run) if run else ""
        self._last = self._last or run
        return text

    def _after_last(self, tokens: list[int]) -> str:
        known = len(self._tokenizer.decode(self._last, False))
        return self._text.push(self._tokenizer.decode(self._last + tokens, False)[known:].encode())
