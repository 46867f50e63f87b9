import time
from collections.abc import Callable, Iterator
from functools import partial

from starlette.types import Send

from runtime.api.budget import BudgetClaim
from runtime.api.errors import ApiError
from runtime.api.job_thread import JobThread

INLINE_BYTES = 32 << 10  # a millisecond or two of encoding; more goes to the encoder's thread

_CHUNK_BYTES = 128 << 10  # encoded at a time
_WRITE_BYTES = 32 << 10  # handed to the socket at a time


class ResponseWriter:
    """Writes one HTTP response no faster than its client reads, and encodes it only as far."""

    def __init__(self, send: Send, claim: BudgetClaim, encoder: JobThread) -> None:
        self.claim = claim
        self.headers: dict[str, str] = {}
        self.started = False
        self.last_sent = time.monotonic()
        self._send = send
        self._encoder = encoder
        self._format_failure: Callable[[ApiError], bytes] | None = None
        self._unfinished = False  # the bytes sent so far end inside a value

    async def start(self, format_failure: Callable[[ApiError], bytes] | None = None) -> None:
        """Send the status 200 and `headers`. A stream says how an error would end it."""
        headers = [(name.lower().encode(), value.encode()) for name, value in self.headers.items()]
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})
        self.started, self._format_failure = True, format_failure

    def ending_for(self, error: ApiError) -> bytes | None:
        """Return the last bytes of a response that `error` ends, or None to break it off."""
        format_failure, self._format_failure = self._format_failure, None  # it holds the reply
        if format_failure is None or self._unfinished:
            return None
        return format_failure(error)

    async def send_json(self, pieces: Iterator[bytes], size: int) -> None:
        """Send a whole response of about `size` bytes. A large one has no Content-Length."""
        data, more = await self._next_chunk(pieces, size)
        self.headers["content-type"] = "application/json"
        if not more:
            self.headers["content-length"] = str(len(data))
        await self.start()
        await self.send(data)
        if more:
            await self.send_pieces(pieces, size)
        await self.finish(b"")

    async def send_pieces(self, pieces: Iterator[bytes], size: int) -> None:
        """Send about `size` bytes, which are encoded as they are needed."""
        more = True
        while more:
            data, more = await self._next_chunk(pieces, size)
            await self.send(data)
            self._unfinished = more

    async def send(self, data: bytes) -> None:
        self.claim.grow(len(data))
        for at in range(0, len(data), _WRITE_BYTES):
            await self._write(data[at : at + _WRITE_BYTES], more=True)
            self._unfinished = at + _WRITE_BYTES < len(data)
        self.claim.grow(-len(data))

    async def finish(self, data: bytes) -> None:
        await self._write(data, more=False)

    async def _write(self, data: bytes, more: bool) -> None:
        with self.claim.sending():
            await self._send({"type": "http.response.body", "body": data, "more_body": more})
        self.last_sent = time.monotonic()

    async def _next_chunk(self, pieces: Iterator[bytes], size: int) -> tuple[bytes, bool]:
        job = partial(_take_chunk, pieces)
        if size <= INLINE_BYTES:
            return job()
        # Ranked by the whole reply's size, each chunk of a huge one would wait for minutes.
        return await self._encoder.run(min(size, _CHUNK_BYTES), job)


def _take_chunk(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """Return the next chunk, and whether more may follow."""
    chunk = bytearray()
    for piece in pieces:
        chunk += piece
        if len(chunk) >= _CHUNK_BYTES:
            return bytes(chunk), True
    return bytes(chunk), False
