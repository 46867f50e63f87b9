import zlib
from collections.abc import Callable
from dataclasses import dataclass

from llguidance import LLMatcher, LLTokenizer

from runtime.grammar import matcher_error, new_matcher
from runtime.protocol.masks import GrammarSpec, MaskFailure, MaskReply, MaskRequest


@dataclass(slots=True)
class _MatcherState:
    """One reply's place in its grammar, with its stop tokens."""

    grammar: GrammarSpec
    compiled: LLMatcher  # at the start of the grammar, for the call's other choices to copy
    matcher: LLMatcher
    stops: int  # a set of tokens, as are all masks here: token t is bit t
    text_stops: int  # those that are not special
    length: int = 0


class GrammarMatchers:
    """Follows the replies of one call through their grammars, and computes their token masks.

    Copies of a matcher share its lexer, with its memory and its errors, even those from
    `deep_copy`. So this serves one call only, and is of no more use after a failure.
    """

    def __init__(
        self, vocabulary: LLTokenizer, size: int, start_timer: Callable[[float], object]
    ) -> None:
        """`size` is the model's vocabulary. `start_timer` is told the seconds that the next
        piece of work may take."""
        self._vocabulary = vocabulary
        self._size = size
        self._start_timer = start_timer
        self._spelled = (1 << vocabulary.eos_token) - 1  # the other tokens are the model's padding
        self._replies: dict[int, _MatcherState] = {}

    def answer(self, request: MaskRequest) -> MaskReply:
        if request.grammar is not None:
            self._replies[request.key] = self._open(request.grammar)
            if request.tokens:  # until its first mask, a lexer has only the fuel left by compiling
                self._replies[request.key].matcher.compute_bitmask()
        reply = self._replies[request.key]
        matcher, grammar = reply.matcher, reply.grammar
        for token in request.tokens:
            self._start_timer(grammar.seconds)
            matcher.consume_token(token)
        reply.length += len(request.tokens)
        masks = [self._allowed(reply, matcher, reply.length)]
        if request.drafts:
            matcher = matcher.deep_copy()
        for draft in request.drafts:
            if draft in grammar.stop_tokens or not masks[-1] >> draft & 1:
                break
            matcher.consume_token(draft)
            masks.append(self._allowed(reply, matcher, reply.length + len(masks)))
        if cause := matcher_error(matcher):
            return MaskReply(request.key, [], MaskFailure("grammar", cause))
        width = self._size // 8 + 1
        return MaskReply(
            request.key, [zlib.compress(mask.to_bytes(width, "little"), 1) for mask in masks]
        )

    def release(self, key: int) -> None:
        del self._replies[key]

    def _open(self, grammar: GrammarSpec) -> _MatcherState:
        self._start_timer(grammar.seconds)
        vocabulary = self._vocabulary
        same = (it.compiled for it in self._replies.values() if it.grammar.text == grammar.text)
        compiled = next(same, None) or new_matcher(grammar.text, vocabulary)
        stops = {token for token in grammar.stop_tokens if 0 <= token < self._size}
        # A special token is in a mask only if the grammar names it; text gets there by chance.
        text = [t for t in stops if t < vocabulary.eos_token and not vocabulary.is_special_token(t)]
        sets = sum(1 << token for token in stops), sum(1 << token for token in text)
        return _MatcherState(grammar, compiled, compiled.deep_copy(), *sets)

    def _allowed(self, reply: _MatcherState, matcher: LLMatcher, length: int) -> int:
        """Compute a mask. A stop token that would cut the reply short stays only as last resort."""
        self._start_timer(reply.grammar.seconds)
        allowed = int.from_bytes(matcher.compute_bitmask(), "little") & self._spelled
        may_stop = length >= reply.grammar.min_tokens
        if accepting := matcher.is_accepting():
            allowed |= reply.stops
        if accepting and may_stop:
            return allowed
        return allowed & ~(reply.text_stops if may_stop else reply.stops) or allowed
