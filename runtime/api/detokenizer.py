import codecs
from collections.abc import Sequence


class IncrementalDetokenizer:
    """Turns a reply's token bytes into text as they arrive, and finds stop strings in it.

    It takes linear time, and releases only whole characters that cannot become part of a stop.
    """

    def __init__(
        self, stops: Sequence[str] = (), keep_stop: bool = False, min_tokens: int = 0
    ) -> None:
        """A stop string that is complete within the first `min_tokens` tokens is plain text."""
        self.matched: str | None = None  # once set, the text is complete
        self.length = 0  # characters decoded, whether released or not
        self._stops = stops
        self._keep_stop = keep_stop
        self._tokens_to_stop = min_tokens + 1
        self._initials = {stop[0] for stop in stops}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""  # a proper prefix of a stop string

    def push(self, data: bytes) -> str:
        """Add one token's bytes, and return the text that is now certain."""
        text = self._decoder.decode(data)
        self.length += len(text)
        self._tokens_to_stop -= 1
        return self._release(text) if self._stops else text

    def flush(self) -> str:
        """Return the rest, since no more tokens will come."""
        if self.matched is not None:
            return ""
        text = self._release(self._decoder.decode(b"", final=True))
        held, self._held = self._held, ""
        return text + held

    def _release(self, new: str) -> str:
        text, old, self._held = self._held + new, len(self._held), ""
        # The stop that is complete first wins, so the cut does not depend on token edges.
        hits = [
            (at + len(stop), at, stop)
            for stop in self._stops
            if (at := text.find(stop, max(0, old + 1 - len(stop)))) >= 0
        ]
        if hits and self._tokens_to_stop <= 0:
            end, start, self.matched = min(hits)
            return text[: end if self._keep_stop else start]
        for start, character in enumerate(text):
            if character in self._initials:
                tail = text[start:]
                if any(stop.startswith(tail) and stop != tail for stop in self._stops):
                    self._held = tail
                    return text[:start]
        return text
