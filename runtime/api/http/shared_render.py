import asyncio
import time
from collections.abc import Callable

_MAX_LOOP_SHARE = 0.25


class SharedRender:
    """Renders a page, such as `/metrics`, once for all the clients that ask for it at once.

    Each gets a rendering that began after its call. However many call, rendering takes at most a
    quarter of the event loop's time.
    """

    def __init__(self, render: Callable[[], bytes]) -> None:
        self._render = render
        self._next: asyncio.Task[bytes] | None = None
        self._not_before = 0.0

    async def __call__(self) -> bytes:
        if self._next is None:
            self._next = asyncio.create_task(self._render_soon())
        return await asyncio.shield(self._next)

    async def _render_soon(self) -> bytes:
        await asyncio.sleep(self._not_before - time.monotonic())
        self._next = None
        began, spent = time.monotonic(), time.thread_time()
        data = self._render()
        self._not_before = began + (time.thread_time() - spent) / _MAX_LOOP_SHARE
        return data
