"""Has a server write a page store: python -m devtools.store_fixture FOLDER [its flags].

Those in the tests are a promise to later releases, so they are never made again. A new version of
the format, or a new kind of entry, gets a new folder beside them.
"""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

from devtools.model_maker import make_model
from devtools.rigs.load import random_prompts
from devtools.rigs.server import Server


def stored_entries(store: Path) -> list[Path]:
    return sorted(store.glob("flipserve-store/??/*"))


def make_fixture(folder: Path, model: Path | None, flags: Sequence[str]) -> None:
    folder.mkdir(parents=True)
    model, store = model or make_model("micro-hybrid", folder / "model"), folder / "store"
    requests = dict(zip(["", "tenant"], random_prompts("fixture", [50, 20]), strict=True))
    layout = "--pp", "2", "--flip-policy", "strict"
    with Server(model, *layout, *flags, "--hicache-storage", str(store)) as server:
        for salt, prompt in requests.items():
            server.generate(prompt, 1, cache_salt=salt)
    (folder / "requests.json").write_text(json.dumps(requests) + "\n")
    for path in set(store.rglob("*")) - set(stored_entries(store)):
        if path.is_file():  # the index and the lock are made again by whoever opens the store
            path.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", type=Path, help="by default a new one, made in the folder")
    given, server_flags = parser.parse_known_args()
    if given.folder.exists():
        parser.error(f"{given.folder} exists; give a new folder")
    make_fixture(given.folder, given.model, server_flags)
