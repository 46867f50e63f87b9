"""The fields that the Responses and Messages APIs have in common, ours included."""

from collections.abc import Sequence
from typing import Any

from msgspec import structs

from runtime.api.errors import ApiError
from runtime.api.request import Chat, GenerationRequest, Options, Priority, Salt


class SharedFields(Options, frozen=True, kw_only=True):
    stream: bool = False
    priority: Priority = 0
    cache_salt: Salt = ""
    chat_template_kwargs: dict[str, Any] = {}  # noqa: RUF012

    def request(
        self, chat: Chat, most_tokens: int | None, field: str, stops: Sequence[str] = ()
    ) -> GenerationRequest:
        """Agents ask for more tokens than a small context holds, so that limit shrinks to fit."""
        if most_tokens is not None and self.min_tokens > most_tokens:
            problem = f"min_tokens is {self.min_tokens:,} but the reply may have {most_tokens:,}"
            raise ApiError(f"{problem}; lower it", "min_tokens")
        return GenerationRequest(
            chat,
            structs.replace(self, stop=[*self.stops, *stops]),
            default_max_tokens=most_tokens,
            priority=self.priority,
            cache_salt=self.cache_salt,
            prompt_field=field,
        )
