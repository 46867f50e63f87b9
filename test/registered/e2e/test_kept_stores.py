"""Stores that the first release wrote, in each number format. Change the code, never a store."""

import json
import shutil
from array import array
from pathlib import Path

import pytest

from devtools.models.oracle import TOLERANCE, Oracle
from devtools.rigs.server import Server
from devtools.store_fixture import stored_entries
from launcher.config.parser import parse_config
from launcher.job.resolve import find_job
from launcher.serve.page_store import open_store
from runtime.protocol.store import TokenPrefix

HERE = Path(__file__).parent
MODEL = HERE / "store_v1" / "model"
PAGE = 16

# The flags that wrote each, and how far its number formats may move a logprob of this model.
KEPT = {
    "store_v1": ("--dtype float32", TOLERANCE),
    "store_v1_bfloat16": ("", 0.02),
    "store_v1_int8": ("--kv-cache-dtype int8 --anchor-dtype int8", 0.04),
}


def prompts(name):
    """By salt."""
    return json.loads((HERE / name / "requests.json").read_text())


def flags_to_read(name, tmp_path):
    """Of a copy, since whoever opens a store writes to it."""
    copy = shutil.copytree(HERE / name / "store", tmp_path / "copy")
    return [*KEPT[name][0].split(), "--hicache-storage", str(copy)]


@pytest.mark.parametrize("name", KEPT)
def test_every_entry_is_still_found_and_sound(name, tmp_path):
    config = parse_config(["--model", str(MODEL), *flags_to_read(name, tmp_path)])
    store, read = open_store(find_job(config)), 0
    for salt, prompt in prompts(name).items():
        pages = len(prompt) // PAGE
        keys = store.prefix_keys(TokenPrefix(salt, array("i", prompt[: pages * PAGE]).tobytes()))
        assert store.reach(keys, 0) == store.last_anchor(keys, 0, pages) == pages
        read += len(store.read(keys, "kv", range(1, pages + 1)))
        read += len(store.read(keys, "state", range(pages, pages + 1)))
    assert read == len(stored_entries(HERE / name / "store")) == 6


NESTED = "--pp 2 --tp 3 --flip-policy"  # its decode shares are not in rank order


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        pytest.param("store_v1", "", marks=pytest.mark.soak),
        ("store_v1", f"{NESTED} manual"),
        *(
            pytest.param(name, layout, marks=pytest.mark.soak)
            for name in list(KEPT)[1:]
            for layout in ("", f"{NESTED} strict")
        ),
    ],
)
def test_a_server_gets_hits_and_right_answers_from_it(name, layout, tmp_path):
    oracle, errors = Oracle(MODEL), []
    with Server(MODEL, *flags_to_read(name, tmp_path), *layout.split()) as server:
        if layout.endswith("manual"):  # so that the entries are read into the decode layout
            server.post("/phase_flip", direction="pp_to_tp")
        answers = [
            server.generate(each, 6, cache_salt=salt) for salt, each in prompts(name).items()
        ]
        assert [answer.cached_tokens for answer in answers] == [3 * PAGE, PAGE]
        assert server.metric("cached_tokens_total", tier="storage") == 4 * PAGE
        assert server.metric("resume_refusals_total") == 0
        assert not layout or server.metric("computed_tokens_total", phase="tp") > 0
    for answer in answers:
        rows = oracle.logprobs(answer.prompt, answer.tokens)
        for row, token, logprob in zip(rows, answer.tokens, answer.logprobs, strict=True):
            errors += [abs(row[token] - logprob), row.max() - row[token]]
    print(f"{name}: largest logprob error {max(errors):.4f}")
    assert all(error <= KEPT[name][1] for error in errors)
