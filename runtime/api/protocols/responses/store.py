"""Recent responses and their items, for `previous_response_id` and `item_reference`."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import structs

from runtime.api.errors import bad_field
from runtime.api.frontend import Frontend
from runtime.api.protocols.content import without_media
from runtime.api.protocols.history import MAX_MESSAGES
from runtime.api.protocols.responses.items import Item

MAX_RECALLED_BYTES = 8 << 20  # by one call, as much as a body may have

_KEY_BYTES = 16
_REMEDY = (
    "it is not among the recent ones that this server keeps; "
    "send the whole conversation as input, with store set to false"
)


class ResponseStore:
    """Keeps and recalls the Responses API's earlier responses, for one `cache_salt`.

    An output item is kept under its id, and a response as the digests of all items of its
    conversation. So the turns of a session share their items, however the client sends them.
    Outputs have a table of their own, which no flood of large inputs can empty.
    """

    def __init__(self, frontend: Frontend, salt: str) -> None:
        self._outputs = frontend.recent_outputs
        self._conversations = frontend.recent_conversations
        self._salt = salt

    def keep_item(self, item: dict[str, Any]) -> None:
        self._outputs.put(self._key(item["id"]), msgspec.json.encode(item))

    def keep_response(self, id: str, inputs: list[Item], outputs: Sequence[Any]) -> None:
        lean = (structs.replace(each, output=without_media(each.output)) for each in inputs)
        digests = bytearray()
        for data in map(msgspec.json.encode, (*lean, *outputs)):
            digests += (digest := _digest(data))
            self._conversations.put(digest, data)
        self._conversations.put(self._key(id), bytes(digests))

    def recalled_bytes(self, previous: str | None, items: list[Item]) -> int:
        """Count the bytes that `resolved` would add, without decoding them."""
        size = sum(len(each) for each in self._recall(previous, items) if isinstance(each, bytes))
        if size > MAX_RECALLED_BYTES:
            bound = f"{MAX_RECALLED_BYTES >> 20} MiB"
            raise bad_field("input", f"refers to more than {bound} of stored items; send less")
        return size

    def resolved(self, previous: str | None, items: list[Item]) -> list[Item]:
        """Return the previous response's conversation and then `items`, free of references."""
        whole = [
            msgspec.json.decode(each, type=Item) if isinstance(each, bytes) else each
            for each in self._recall(previous, items)
        ]
        if len(whole) > MAX_MESSAGES:
            problem = f"makes a conversation of more than {MAX_MESSAGES:,} items"
            raise bad_field("previous_response_id", f"{problem}; start a new one")
        return whole

    def _recall(self, previous: str | None, items: list[Item]) -> Iterator[bytes | Item]:
        if previous:
            digests = self._earlier(self._key(previous))
            for at in range(0, len(digests), _KEY_BYTES):
                yield self._earlier(digests[at : at + _KEY_BYTES])
        for at, item in enumerate(items):
            if not item.is_reference:
                yield item
            elif (data := self._outputs.get(self._key(item.id or ""))) is not None:
                yield data
            else:
                problem = f"is an item_reference to an item that was not found: {_REMEDY}"
                raise bad_field(f"input[{at}]", problem, "item_not_found")

    def _earlier(self, key: bytes) -> bytes:
        if (data := self._conversations.get(key)) is None:
            problem = f"names a response that was not found: {_REMEDY}"
            raise bad_field("previous_response_id", problem, "previous_response_not_found")
        return data

    def _key(self, id: str) -> bytes:
        return _digest(msgspec.json.encode([self._salt, id]))


def _digest(data: bytes) -> bytes:
    return hashlib.blake2b(data, digest_size=_KEY_BYTES).digest()
