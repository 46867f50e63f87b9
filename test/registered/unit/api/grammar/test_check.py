"""The front end's trials: a costly grammar ends only its own process, and holds up no other."""

import asyncio
import gc
from types import SimpleNamespace

import psutil
import pytest
from llguidance import LLMatcher

from runtime.api.errors import ApiError
from runtime.api.grammar.check import MAX_SLOW_WAITING, GrammarChecker
from runtime.grammar import MAX_GRAMMAR_CHARACTERS

regex, schema = LLMatcher.grammar_from_regex, LLMatcher.grammar_from_json_schema
SLOW = regex(".?" * 60_000 + "1")


def chain(length):
    links = {str(at): {"items": {"$ref": f"#/$defs/{at + 1}"}} for at in range(length)}
    return schema({"$ref": "#/$defs/0", "$defs": links | {str(length): {"type": "null"}}})


def checker(folder):
    check = GrammarChecker(
        SimpleNamespace(model_folder=folder, vocabulary=259, max_open_requests=100)
    )
    return lambda *texts: check(dict.fromkeys(texts, "response_format"))


@pytest.fixture
def children():
    """Those of the test, with theirs."""
    before = set(psutil.Process().children(recursive=True))
    return lambda: [it for it in psutil.Process().children(recursive=True) if it not in before]


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0.005)


def test_costly_grammars_are_refused_and_the_next_one_is_judged(hybrid, children):
    async def run(check):
        await check(chain(40))
        for grammar, said in [
            (chain(20_000), "chain of references"),
            (SLOW, "takes over (1 s|128 MiB)"),
            (regex("(é\n"), "unclosed group"),
            ("a" * (MAX_GRAMMAR_CHARACTERS + 1), "over the limit"),
        ]:
            with pytest.raises(ApiError, match=f"response_format cannot be enforced .*{said}"):
                await check(grammar)
        await until(lambda: len(children()) == 1)
        children()[0].kill()
        await until(lambda: children()[0].status() == psutil.STATUS_ZOMBIE)
        await check(schema({"type": "object"}))

    asyncio.run(run(checker(hybrid)))
    gc.collect()
    assert not children()


def test_neither_many_grammars_nor_slow_ones_hold_up_another_client(hybrid, children):
    async def run(check):
        many = asyncio.create_task(check(*(regex(f"a{at}") for at in range(1000))))
        slow = [asyncio.create_task(check(SLOW)) for _ in range(6)]
        await asyncio.sleep(0)
        await check(regex("b"))
        assert not many.done() and sum(each.done() for each in slow) < 2
        for task in many, *slow:  # their clients leave
            task.cancel()
        await asyncio.wait([many, *slow])
        await check(regex("c"))
        await until(lambda: len(children()) == 1)

    asyncio.run(run(checker(hybrid)))


def test_slow_grammars_beyond_their_queue_are_told_to_retry(hybrid, monkeypatch):
    async def run(check):
        slow = [asyncio.create_task(check(SLOW)) for _ in range(MAX_SLOW_WAITING + 1)]
        for each in asyncio.as_completed(slow):
            with pytest.raises(ApiError) as rejection:
                await each
            if rejection.value.status == 429:
                return
        pytest.fail("all were queued")

    monkeypatch.setattr("runtime.api.grammar.check._QUICK_SECONDS", 0.002)
    monkeypatch.setattr("runtime.api.grammar.check._SLOW_SECONDS", 60)
    asyncio.run(run(checker(hybrid)))


def test_an_unusable_tokenizer_is_no_fault_of_the_grammar(tmp_path):
    (tmp_path / "tokenizer.json").write_text('{"model": {"vocab": {"a": 0}}}')
    with pytest.raises(ApiError, match=r"^constrained output .*neither byte-level BPE nor"):
        asyncio.run(checker(tmp_path)(regex("a")))
