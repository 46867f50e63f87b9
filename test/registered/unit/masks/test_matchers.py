"""Which tokens a grammar lets through, and what the tokens of each kind of checkpoint spell."""

import codecs
import json
import shutil
import zlib

import numpy as np
import pytest
from llguidance import LLMatcher
from tokenizers import Tokenizer, decoders, models

from runtime.grammar import GrammarError, load_vocabulary
from runtime.masks.matchers import GrammarMatchers
from runtime.protocol.masks import GrammarSpec, MaskRequest

SIZE, START, END = 270, 257, 258
regex, schema = LLMatcher.grammar_from_regex, LLMatcher.grammar_from_json_schema


@pytest.fixture(scope="module")
def vocabulary(hybrid):
    return load_vocabulary(hybrid, SIZE)


@pytest.fixture(scope="module")
def ids(hybrid):
    tokenizer = Tokenizer.from_file(str(hybrid / "tokenizer.json"))
    return lambda text: tokenizer.encode(text).ids


def masks_after(vocabulary, grammar, reply, drafts=(), stops=(END,), min_tokens=0, size=SIZE):
    request = MaskRequest(
        0, GrammarSpec(grammar, 0, 1, tuple(stops), min_tokens), reply, list(drafts)
    )
    answer = GrammarMatchers(vocabulary, size, lambda seconds: None).answer(request)
    if answer.failure:
        raise GrammarError(answer.failure.cause)
    bits = (np.frombuffer(zlib.decompress(mask), np.uint8) for mask in answer.masks)
    return [np.flatnonzero(np.unpackbits(each, bitorder="little")).tolist() for each in bits]


def allowed_after(vocabulary, grammar, reply, stops=(END,), may_stop=True, size=SIZE):
    [allowed] = masks_after(vocabulary, grammar, reply, (), stops, 0 if may_stop else 99, size)
    return allowed


def test_drafts_get_masks_for_as_long_as_they_may_be_drawn(vocabulary, ids):
    masks = masks_after(vocabulary, regex("ab+c?"), ids("a"), ids("bbxb"), min_tokens=3)
    assert masks == [ids("b"), ids("bc"), ids("bc<|im_end|>")]
    assert len(masks_after(vocabulary, regex("a+"), [], ids("a<|im_end|>a"))) == 2


@pytest.mark.parametrize(
    ("grammar", "reply", "may_stop", "expected"),
    [
        (regex("é+"), "", True, "é"),
        (regex("ab?"), "", True, "a"),
        (regex("ab?"), "a", True, "b<|im_end|>"),
        (regex("ab?"), "a", False, "b"),
        (regex("ab?"), "ab", True, "<|im_end|>"),
        (regex("ab?"), "ab", False, "<|im_end|>"),
        ('start: "a" (<|im_end|> | "b") "c"', "a", True, "b<|im_end|>"),
        ('start: "a" (<|im_end|> | "b") "c"', "a", False, "b"),
        ('start: "a" <|im_end|> "c"', "a<|im_end|>", True, "c"),
        (schema({"type": "boolean"}), "", True, "ft"),
        (regex("a{1000000000}"), "aa", True, "a"),
    ],
)
def test_a_reply_may_stop_when_its_grammar_accepts(
    grammar, reply, may_stop, expected, vocabulary, ids
):
    allowed = allowed_after(vocabulary, grammar, ids(reply), may_stop=may_stop)
    assert allowed == (ids(expected) if expected.isascii() else ids(expected)[:1])


def test_a_stop_token_that_is_text_does_not_cut_a_reply_short(vocabulary, ids):
    assert allowed_after(vocabulary, regex("[ab]c"), [], stops=ids("a")) == ids("b")
    assert allowed_after(vocabulary, regex("ac"), [], stops=ids("a")) == ids("a")
    assert allowed_after(vocabulary, regex("c"), ids("c"), stops=[*ids("a"), 269]) == [64, 269]


def test_no_grammar_reaches_padding_or_a_token_that_the_model_lacks(vocabulary, hybrid):
    assert max(allowed_after(vocabulary, "start: <[^1]>*", [], stops=[])) == END
    smaller = load_vocabulary(hybrid, START)
    assert max(allowed_after(smaller, "start: <[^1]>*", [], stops=[], size=START)) == START - 1


def test_text_never_becomes_a_special_token(vocabulary, ids):
    assert allowed_after(vocabulary, 'start: "<|im_start|>"', []) == ids("<")
    assert max(allowed_after(vocabulary, regex("(?s:.)+"), [])) < 256


def test_a_token_outside_the_grammar_is_an_error_and_no_crash(vocabulary, ids):
    for reply in ids("x"), [*ids("ab"), 269], ids("abb"):
        with pytest.raises(GrammarError):
            allowed_after(vocabulary, regex("ab"), reply)


@pytest.mark.parametrize(
    ("grammar", "said"),
    [
        (regex("("), "unclosed group"),
        (schema({"type": "x"}), "Invalid type"),
        (schema("false"), "Unsatisfiable"),
        (schema({"$ref": "#"}), "no text"),
        ("start: <nope>", "unknown special token"),
        ("[" * 100_000, "expecting"),
    ],
    ids=lambda each: each[:20],
)
def test_a_bad_grammar_is_explained_in_one_line(grammar, said, vocabulary):
    with pytest.raises(GrammarError) as refusal:
        allowed_after(vocabulary, grammar, [])
    cause = str(refusal.value)
    assert said in cause and "\n" not in cause and len(cause) <= 300
    assert allowed_after(vocabulary, schema({"type": "object"}), [])


def test_byte_level_tokens_spell_what_the_tokenizer_reads(vocabulary, ids):
    text = "".join(map(chr, range(0x800))) + "€😀"
    assert vocabulary.decode_bytes(ids(text)) == text.encode()


def test_sentence_pieces_and_tokens_added_by_the_configuration(tmp_path):
    pieces = ["<unk>", "<0x0A>", "▁a", "b"]
    tokenizer = Tokenizer(models.Unigram([(each, -1.0) for each in pieces], 0, True))
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    (tmp_path / "tokenizer.json").write_bytes(codecs.BOM_UTF8 + tokenizer.to_str().encode())
    added = {4: {"content": "<think>", "special": False}, 5: {"content": "  "}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": added}))
    vocabulary = load_vocabulary(tmp_path, 8)
    assert vocabulary.decode_bytes([1, 2, 3, 5]) == b"\n ab  "
    assert allowed_after(vocabulary, "start: <think> | /\\s+/", [], [], size=8) == [1, 4, 5]


def test_a_checkpoint_without_tokenizer_json_is_converted(hybrid, vocabulary, tmp_path):
    Tokenizer.from_file(str(hybrid / "tokenizer.json")).model.save(str(tmp_path))
    shutil.copy(hybrid / "config.json", tmp_path)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    text = list(range(128))
    assert load_vocabulary(tmp_path, SIZE).decode_bytes(text) == vocabulary.decode_bytes(text)
