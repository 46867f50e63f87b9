"""Spaces the events of a stream that repeats its whole reply in each of them."""

import time

from runtime.api.generation import Generation

# An event is sent once one of these three allowances pays for it. Each grows linearly with the
# reply, so the bytes of the whole stream do too.
_BYTES_PER_TOKEN = 2048  # a plain reply has an event for each of its first 200 tokens
_TIMES_NEW_BYTES = 8
_BYTES_PER_SECOND = 256 << 10  # shared by the choices of a call

_PLAIN_BYTES, _LOGPROB_BYTES = 10, 30  # about the JSON of a token, and of one logprob


def json_bytes(choice: Generation, tokens: int, with_prompt: bool) -> int:
    """Estimate the JSON of `tokens` of a choice, and of what it repeats of its prompt."""
    request = choice.request
    logprobs = 0 if request.top_logprobs is None else 1 + request.top_logprobs
    if with_prompt and (request.echo or request.wants_prompt_logprobs):
        tokens += len(choice.prompt)
    return tokens * (_PLAIN_BYTES + logprobs * _LOGPROB_BYTES)


class EventSpacing:
    """Spaces out the events of a cumulative stream, so that its bytes grow only linearly."""

    def __init__(self, choices: int) -> None:
        self._bytes_per_second = _BYTES_PER_SECOND / choices
        self._sent_at: dict[Generation, float] = {}

    def is_due(self, choice: Generation) -> bool:
        now = time.monotonic()
        if (sent_at := self._sent_at.get(choice)) is not None:
            allowance = max(
                _BYTES_PER_TOKEN * choice.new_tokens,
                _TIMES_NEW_BYTES * json_bytes(choice, choice.new_tokens, with_prompt=False),
                self._bytes_per_second * (now - sent_at),
            )
            if json_bytes(choice, choice.completion_tokens, with_prompt=True) > allowance:
                return False
        self._sent_at[choice] = now
        return True
