"""A running checksum of a sequence's tokens, the same however they are cut into chunks.

It catches bytes that are not what the leader believes. It never decides a cache hit, which
compares the tokens themselves, so it need not resist forgery.
"""

from array import array
from collections.abc import Iterable
from zlib import crc32

from runtime.protocol.store import TokenPrefix


def extend_digest(digest: int, tokens: Iterable[int]) -> int:
    return crc32(array("i", tokens), digest)


class TokenChain:
    """A request's tokens so far, with their prefix-cache keys and the checksums for stamps."""

    __slots__ = ("_edges", "_page_size", "_salt", "tokens")

    def __init__(self, tokens: Iterable[int], salt: str, page_size: int) -> None:
        self.tokens = array("i", tokens)
        self._salt = salt.encode()
        self._page_size = page_size
        self._edges = [crc32(self._salt)]  # the digest at each page edge, as far as was asked

    @property
    def resumable_pages(self) -> int:
        """The most pages that a cache hit may cover: one token must be left to run."""
        return (len(self.tokens) - 1) // self._page_size

    def digest(self, position: int) -> int:
        """Return the checksum of the first `position` tokens."""
        size, edges = self._page_size, self._edges
        page = position // size
        while len(edges) <= page:
            end = len(edges) * size
            edges.append(crc32(self.tokens[end - size : end], edges[-1]))
        return crc32(self.tokens[page * size : position], edges[page])

    def prefix(self, pages: int) -> TokenPrefix:
        return TokenPrefix(self._salt.decode(), self.tokens[: pages * self._page_size].tobytes())

    def page_key(self, page: int) -> bytes:
        """Return the key that tells a full page from others that follow the same prefix."""
        key = self.tokens[page * self._page_size : (page + 1) * self._page_size].tobytes()
        return key if page else self._salt + key
