"""Photographs `/dashboard` on a real server under load: `python -m devtools.screenshot`."""

import argparse
import io
import random
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from PIL import Image
from playwright.sync_api import expect

from devtools.rigs.browser import chromium
from devtools.rigs.server import SMOLLM, Server

_USERS = 3
_MAX_BYTES = 200_000


@contextmanager
def chatting(server: Server) -> Iterator[None]:
    """Users who share a system prompt, and think between their turns."""
    stop = threading.Event()

    def chat(user: int) -> None:
        rng = random.Random(user)
        system = history = list(range(100, 228))
        while not stop.wait(rng.uniform(0.5, 6)):
            prompt = history + [rng.randrange(300, 9000) for _ in range(rng.randrange(40, 200))]
            history = prompt + server.generate(prompt, rng.randrange(20, 70)).tokens
            if len(history) > 600:
                history = system

    with ThreadPoolExecutor(_USERS) as pool:
        chats = [pool.submit(chat, user) for user in range(_USERS)]
        try:
            yield
        finally:
            stop.set()
    for each in chats:
        each.result()


def photograph(server: Server) -> bytes:
    with chromium() as browser, chatting(server):
        page = browser.new_page(viewport={"width": 1280, "height": 800}, device_scale_factor=1.5)
        page.goto(f"{server.url}/dashboard")
        page.wait_for_timeout(60_000)  # the span of the timeline
        page.get_by_label("Prompt", exact=True).fill("In one sentence, what is a pipeline?")
        page.get_by_label("Temperature").fill("0")
        page.get_by_role("button", name="Send").click()
        expect(page.locator("#outcome")).to_contain_text("finish", timeout=120_000)
        return page.screenshot(full_page=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, nargs="?", default=Path("docs/dashboard.png"))
    file = parser.parse_args().file
    flags = ("--pp", "2", "--flip-policy", "strict", "--max-total-tokens", "16384")
    with Server(SMOLLM, *flags) as server:
        picture = Image.open(io.BytesIO(photograph(server)))
    picture.convert("RGB").quantize(dither=Image.Dither.NONE).save(file, optimize=True)
    if (size := file.stat().st_size) > _MAX_BYTES:
        raise SystemExit(f"{file} has {size:,} bytes, over {_MAX_BYTES:,}; lower the scale factor")
    print(f"{file}: {size:,} bytes")


if __name__ == "__main__":
    main()
