"""Servers with int8 pages and int8 anchors: one writes a store, and one of another shape reads."""

import re
from array import array
from dataclasses import replace

import pytest

from devtools.check_log import check_log
from devtools.model_maker import cached_model
from devtools.models.oracle import TOLERANCE
from devtools.rigs.load import ask_together, random_prompts
from devtools.rigs.server import Server
from launcher.config.parser import parse_config
from launcher.job.resolve import find_job
from launcher.serve.page_store import open_store
from runtime.protocol.store import TokenPrefix

FLAGS = "--dtype float32 --flip-policy strict --context-length 512 --max-mamba-cache-size 32"
INT8 = "--kv-cache-dtype int8 --anchor-dtype int8"
PROMPTS = random_prompts("int8", [17, 40, 100])
HITS = [16, 32, 96]
ROUNDING = 0.1  # how far int8 may move a logprob of this model


def flags(more, store):
    return [*f"{FLAGS} {INT8} --canary {more}".split(), "--hicache-storage", str(store)]


def ask(server, **body):
    return [server.generate(prompt, 8, **body) for prompt in PROMPTS]


def distance(these, those):
    assert [each.tokens for each in these] == [each.tokens for each in those]
    pairs = zip(these, those, strict=True)
    return max(abs(a - b) for x, y in pairs for a, b in zip(x.logprobs, y.logprobs, strict=True))


def error(oracle, answers):
    """Of the answers' logprobs, and of their claim to be the best."""
    errors = []
    for answer in answers:
        rows = oracle.logprobs(answer.prompt, answer.tokens)
        for row, token, logprob in zip(rows, answer.tokens, answer.logprobs, strict=True):
            errors += [abs(row[token] - logprob), abs(row.max() - logprob)]
    return float(max(errors))


@pytest.fixture(scope="module")
def written(hybrid, tmp_path_factory):
    store = tmp_path_factory.mktemp("store")
    with Server(hybrid, *flags("--pp 3 --chunked-prefill-size 24", store)) as server:
        cold, warm = ask(server), ask(server)
        server.wait_until_idle()
        metrics = {
            "flips": server.metric("flips_total"),
            "refusals": server.metric("resume_refusals_total"),
            **{
                pool: server.metric("pool_slots", pool=pool, state="cached")
                for pool in ("state", "anchor")
            },
        }
        assert server.post("/flush_cache")["success"]
        return store, cold, warm, metrics, server.log


def test_cold_and_resumed_answers_are_close_to_transformers(written, hybrid_oracle):
    _, cold, warm, metrics, _ = written
    assert [each.cached_tokens for each in (*cold, *warm)] == [0, 0, 0, *HITS]
    assert metrics["flips"] >= 11 and metrics["refusals"] == 0
    assert max(abs(a.logprobs[0] - b.logprobs[0]) for a, b in zip(cold, warm, strict=True)) > 1e-3
    assert error(hybrid_oracle, cold) < ROUNDING and error(hybrid_oracle, warm) < ROUNDING


def test_the_log_and_the_metrics_follow_anchors_in_their_own_pool(written):
    *_, metrics, log = written
    assert (metrics["state"], metrics["anchor"]) == (0, log.count("[anchor] write"))
    assert log.count("[cow]") == 3 and not check_log(log)
    assert re.search(r"GDN anchor active cell=recurrent:\S+:int8", log)


@pytest.mark.parametrize(
    "layout",
    [
        "--pp 2 --chunked-prefill-size 7",
        pytest.param("--tp 2", marks=pytest.mark.soak),
        pytest.param("--pp 2 --tp 2 --kernel-backend reference", marks=pytest.mark.soak),
    ],
)
def test_another_layout_and_chunking_give_the_same_answers_from_the_store(written, hybrid, layout):
    store, cold, warm, *_ = written
    with Server(hybrid, *flags(layout, store)) as server:
        loaded = ask_together(server, PROMPTS, 8)
        assert [each.cached_tokens for each in loaded] == HITS
        assert server.metric("cached_tokens_total", tier="storage") == sum(HITS)
        assert distance(loaded, warm) <= TOLERANCE
        assert distance(ask(server, cache_salt=layout), cold) <= TOLERANCE
        assert server.metric("resume_refusals_total") == 0 and not check_log(server.log)


@pytest.mark.parametrize(
    ("dtypes", "pages"), [(INT8, 6), ("--kv-cache-dtype int8", 0), ("--anchor-dtype int8", 0)]
)
def test_entries_of_another_dtype_are_a_miss(written, hybrid, dtypes, pages):
    config = parse_config(f"--model {hybrid} {FLAGS} {dtypes}".split())
    store = open_store(find_job(replace(config, hicache_storage=str(written[0]))))
    keys = store.prefix_keys(TokenPrefix("", array("i", PROMPTS[-1][:96]).tobytes()))
    assert (store.reach(keys, 0), store.last_anchor(keys, 0, 6)) == (pages, pages)


@pytest.mark.soak
def test_a_draft_head_runs_on_int8_caches_and_changes_no_answer(tmp_path):
    model, answers = cached_model("tiny-hybrid-published"), []
    for drafts in "", "--speculative-algorithm NEXTN --speculative-num-draft-tokens 3":
        with Server(model, *flags(f"--pp 2 {drafts}", tmp_path)) as server:
            answers.append(ask(server) + ask(server))
            assert server.post("/flush_cache")["success"]
            answers[-1] += ask(server)
            assert [each.cached_tokens for each in answers[-1]] == [0, 0, 0, *HITS, *HITS]
            assert bool(server.metric("spec_draft_tokens_total")) == bool(drafts)
            assert server.metric("resume_refusals_total") == 0
    assert distance(*answers) <= TOLERANCE
