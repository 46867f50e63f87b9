"""From a choice's text to what its client gets: parsed if it is a chat, and cut at a stop."""

from runtime.api.chat.events import CallEnd, Event, Text, joined
from runtime.api.reply.stops import StopMatcher, StopPatterns
from runtime.api.request import GenerationRequest

_PARSE_BYTES = 4096  # at a time, unless every token may end the reply
_WHOLE_CALL = CallEnd(whole=True)


class ReplyText:
    """Gathers one choice's text, or a chat's events, and says when the choice has to end.

    In a chat, stops apply to the answer's text, and not to reasoning, tool calls or their markup.
    """

    def __init__(self, request: GenerationRequest, patterns: StopPatterns) -> None:
        options = request.options
        self.ended = False  # by a stop, or by the only tool call that it may make
        self._stops = StopMatcher(options.stops, options.no_stop_trim, options.patterns, patterns)
        self._parser = request.new_parser() if request.new_parser else None
        self._one_call = request.stop_after_call
        watched = options.stops or options.patterns or self._one_call
        self.parses_each_token = bool(self._parser and watched)
        self._text = bytearray()  # for the client, or in a chat for the parser
        self._events: list[Event] = []
        self._armed = True

    @property
    def matched(self) -> str | None:
        """The stop string or pattern that ended it."""
        return self._stops.matched

    @property
    def reasoning_length(self) -> int:
        return self._parser.reasoning_length if self._parser else 0

    def push(self, text: str, armed: bool) -> None:
        """Add a token's text. Unless `armed`, no stop counts in it."""
        self._armed = armed
        self._text += (text if self._parser else self._stops.push(text, armed)).encode()
        if self._parser and (self.parses_each_token or len(self._text) > _PARSE_BYTES):
            self._add(self._parser.feed(self._take_text()))
        self.ended |= self.matched is not None

    def finish(self, text: str, cut: bool) -> None:
        """Add the last text. `cut` says that the model had not ended its reply."""
        if self.matched is not None:
            return
        if self._parser:
            self._add(self._parser.finish(self._take_text() + text, cut))
            self._say(self._stops.flush())
        else:
            self._text += (self._stops.push(text, self._armed) + self._stops.flush()).encode()

    def take(self) -> tuple[str, list[Event]]:
        """Return what is new: the text, or in a chat the events."""
        if self._parser and self._text:
            self._add(self._parser.feed(self._take_text()))
        events, self._events = self._events, []
        return self._take_text(), joined(events)

    def _take_text(self) -> str:
        text, self._text = self._text.decode(), bytearray()
        return text

    def _add(self, events: list[Event]) -> None:
        for event in events:
            if self.matched is not None:
                return
            if isinstance(event, Text):
                self._say(self._stops.push(event.text, self._armed))
            else:
                self._say(self._stops.flush())
                self._events.append(event)
                self.ended |= self._one_call and event == _WHOLE_CALL

    def _say(self, text: str) -> None:
        if text:
            self._events.append(Text(text))
