import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from runtime.errors import BootError
from runtime.hicache.format import HEADER_BYTES, KEY_BYTES, Key, depth_of
from runtime.hicache.tiers import redis_scripts as scripts
from runtime.hicache.tiers.interface import EntryChain, ListedEntry, PutResult, TierError, TierUsage

_TIMEOUT_SECONDS = 2.0  # for each step of a call; a URL's socket_timeout overrides it
_PIECE_BYTES = 4 << 20  # a send must end within the timeout, so a large entry takes several
_BATCH_BYTES = 32 << 20  # Redis holds a transaction's entries before any is evicted for them
_SCAN_KEYS = 1000
_NAME = re.compile(f"{scripts.ENTRY}([0-9a-f]{{{2 * KEY_BYTES}}})".encode())


class RedisBackend:
    """Keeps the page store's entries in Redis or Valkey, which several servers may share.

    An entry is a string. A sorted set has the order of use, and a hash the sizes. Scripts change
    all three at once. Redis may evict any of them by itself, so a string's presence is always asked
    of the string, and an index that has lost a part is made again.
    """

    def __init__(self, url: str, cap: int) -> None:
        self._cap = cap
        try:
            parts = urlsplit(url)
            if parts.scheme == "unix":
                whole = bool(parts.path)
            else:
                whole = bool(parts.hostname and re.fullmatch(r"/?\d*/?", parts.path))
            # A password with a bare / ? or # would be taken for a host, and shown in errors.
            if not whole or "@" in parts.fragment or re.match("[^=]*@", parts.query):
                raise ValueError
            self._client: Any = redis.Redis.from_url(
                url,
                protocol=2,  # which every server and proxy speaks
                socket_timeout=_TIMEOUT_SECONDS,
                socket_connect_timeout=_TIMEOUT_SECONDS,
                # A connection that broke while idle is replaced once; the tier does all else.
                retry=Retry(NoBackoff(), 1, (redis.ConnectionError,)),
            )
            pool = self._client.connection_pool
            pool.connection_class(**pool.connection_kwargs)  # refuses an unknown option
            pool.connection_kwargs["decode_responses"] = False  # whatever the URL says
            self._password: str | None = pool.connection_kwargs.get("password")
        except (ValueError, TypeError, redis.RedisError):
            raise BootError(
                "the page store's URL is malformed; give redis://[USER:PASSWORD@]HOST[:PORT][/DB] "
                "or unix:///PATH, with any punctuation in the password percent-encoded"
            ) from None

    def has(self, keys: Sequence[Key]) -> list[bool]:
        with self._faults():
            pipeline = self._client.pipeline(transaction=False)
            for key in keys:
                pipeline.exists(_name(key))
            return [bool(found) for found in pipeline.execute()]

    def get(self, keys: Sequence[Key]) -> list[memoryview | None]:
        with self._faults():
            found = self._client.mget([_name(key) for key in keys])
        return [None if data is None else memoryview(data) for data in found]

    def put(self, chain: EntryChain, entries: Mapping[Key, memoryview]) -> PutResult:
        links = chain.links()
        spelt = "".join(("p" if is_page else "a") + key.hex() for key, is_page in links)
        batches: list[dict[Key, memoryview]] = [{}]
        size = 0
        # What is held is sent too, because another writer may evict it before the script runs.
        for key, _ in links:
            if key in entries and len(entries[key]) <= self._cap:
                if size >= _BATCH_BYTES:
                    batches.append({})
                    size = 0
                batches[-1][key] = entries[key]
                size += len(entries[key])
        with self._faults():
            answers = [self._put(spelt, batch) for batch in batches]
        pages, written, evicted, count, used = zip(*answers, strict=True)
        return PutResult(pages[-1], sum(written), sum(evicted), TierUsage(count[-1], used[-1]))

    def remove(self, keys: Sequence[Key]) -> None:
        with self._faults():
            self._client.eval(scripts.REMOVE, 0, *(key.hex() for key in keys))

    def check(self) -> None:
        """An empty database is an empty store."""
        with self._faults():
            self._client.ping()

    def listing(self) -> Iterator[ListedEntry]:
        with self._faults():
            for keys in self._scan():
                pipeline = self._client.pipeline(transaction=False)
                for key in keys:
                    pipeline.exists(_name(key)).strlen(_name(key))
                    pipeline.getrange(_name(key), 0, HEADER_BYTES - 1)
                answers = pipeline.execute()
                for at, key in enumerate(keys):
                    exists, size, header = answers[3 * at : 3 * at + 3]
                    if exists:
                        yield ListedEntry(key, size, header)

    def clear(self) -> int:
        count = 0
        with self._faults():
            for keys in self._scan():
                count += self._client.unlink(*map(_name, keys))
            # Whatever a running server wrote meanwhile, it finds when it makes the index again.
            self._client.unlink(scripts.ORDER, scripts.SIZES)
        return count

    def _put(self, links: str, batch: Mapping[Key, memoryview]) -> list[int]:
        """Write one batch. The entries go past the script, which would copy each twice."""
        for _ in range(2):
            transaction = self._client.pipeline(transaction=True)
            for key, data in batch.items():
                name = scripts.INCOMING + key.hex()
                transaction.set(name, data[:_PIECE_BYTES])
                for at in range(_PIECE_BYTES, len(data), _PIECE_BYTES):
                    transaction.append(name, data[at : at + _PIECE_BYTES])
            transaction.eval(scripts.PUT, 0, self._cap, links)
            if batch:
                transaction.unlink(*(scripts.INCOMING + key.hex() for key in batch))
            if answer := transaction.execute()[-2 if batch else -1]:
                return answer
            self._rebuild()
        raise TierError("Redis keeps evicting the index; raise its maxmemory")

    def _rebuild(self) -> None:
        """Rebuild the index. Two servers may do so at once, and one may be killed halfway."""
        self._client.eval(scripts.BEGIN, 0)
        found = [(key.hex(), depth_of(header)) for key, _, header in self.listing()]
        for at in range(0, len(found), _SCAN_KEYS):
            pairs = found[at : at + _SCAN_KEYS]
            self._client.eval(scripts.ADOPT, 0, *(each for pair in pairs for each in pair))
        self._client.eval(scripts.FINISH, 0)

    def _scan(self) -> Iterator[list[Key]]:
        seen: set[Key] = set()  # SCAN may repeat itself
        cursor = None
        while cursor != 0:
            cursor, names = self._client.scan(cursor or 0, f"{scripts.ENTRY}*", _SCAN_KEYS)
            matches = filter(None, map(_NAME.fullmatch, names))
            if keys := {bytes.fromhex(match[1].decode()) for match in matches} - seen:
                seen |= keys
                yield list(keys)

    @contextmanager
    def _faults(self) -> Iterator[None]:
        try:
            yield
        except redis.RedisError as error:
            # The client quotes a pipeline's failed command, which may be an entry or a script.
            reason = str(error).rpartition("caused error: ")[2]
            if self._password:  # Redis quotes the arguments of a command that it does not know
                reason = reason.partition(", with args")[0].replace(self._password, "***")
            raise TierError(reason[:200].rstrip(". ") or type(error).__name__) from None


def _name(key: Key) -> str:
    return scripts.ENTRY + key.hex()
