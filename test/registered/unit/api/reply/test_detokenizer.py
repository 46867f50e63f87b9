import json
import random
from functools import cache

import pytest
import tokenizers
from tokenizers import decoders, models, pre_tokenizers

from devtools.models.chat_templates import byte_backend
from runtime.api.chat.tokenizer import Tokenizer
from runtime.api.reply.detokenizer import ReplyDecoder

BYTES = [f"<0x{byte:02X}>" for byte in "\n é🙂".encode()]
PIECES = ["<unk>", "▁", "▁▁", "▁Hi", "▁there", "s", ".", "▁é", *BYTES]
LLAMA = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
KINDS = {
    "sentencepiece": (PIECES, decoders.Sequence([*LLAMA, decoders.Strip(" ", 1, 0)])),
    "no first space": (PIECES, decoders.Sequence(LLAMA)),
    "metaspace": (PIECES, decoders.Metaspace()),
    "wordpiece": (["<unk>", "Hi", "##s", "##", ".", "n't", "é"], decoders.WordPiece()),
    "word ends": (["<unk>", "Hi</w>", "s", ".</w>", "</w>"], decoders.BPEDecoder()),
    "no decoder": (["<unk>", "Hi", "there"], None),
    "byte-level": None,
}
TEMPLATE = "{% for m in messages %}{{ m.content }}{% endfor %}"


@cache
def backend_of(kind):
    if KINDS[kind] is None:
        return byte_backend(["<s>", "</s>"], ["<tag>"])
    names, decoder = KINDS[kind]
    backend = tokenizers.Tokenizer(models.Unigram([(each, -1.0) for each in names], 0, True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace()
    if decoder:
        backend.decoder = decoder
    backend.add_special_tokens(["<s>", "</s>"])
    backend.add_tokens(["<tag>"])
    return backend


def ours(backend):
    return Tokenizer(json.loads(backend.to_str()), TEMPLATE, {}, [backend.token_to_id("</s>")])


def ids(*names):
    return [backend_of("sentencepiece").token_to_id(each) for each in names]


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("skip", [True, False])
def test_a_reply_is_what_the_tokenizer_decodes_alone_or_after_its_prompt(kind, skip):
    rng, backend = random.Random(0), backend_of(kind)
    tokenizer, size = ours(backend), backend.get_vocab_size()
    word = backend.encode("Hi").ids if kind == "byte-level" else [3 if size > 15 else 1]
    for _ in range(200):
        reply = rng.choices(range(size + 1), k=rng.randrange(10))  # the last id is padding
        prompt = rng.choice([[], [*word, size - 3]])
        decoder = ReplyDecoder(tokenizer, prompt, tokenizer.special_ids if skip else ())
        text = "".join(map(decoder.push, reply)) + decoder.flush()
        assert backend.decode(prompt, skip) + text == backend.decode(prompt + reply, skip)


def test_bytes_are_held_until_their_run_ends_unless_a_stop_may_end_with_them():
    def pushed(*stops):
        decoder = ReplyDecoder(ours(backend_of("sentencepiece")), [], (), stops)
        reply = ids("▁Hi", "<0xC3>", "<0xA9>", "<0x0A>", "s")
        return [(decoder.push(token), decoder.offset) for token in reply]

    assert pushed() == [("Hi", 0), ("", 2), ("", 2), ("", 3), ("é\ns", 4)]
    assert pushed("x\n") == [("Hi", 0), ("", 2), ("", 2), ("é\n", 3), ("s", 4)]


@pytest.mark.anyio
@pytest.mark.parametrize("stream", [False, True])
async def test_a_chats_reply_stands_alone_and_a_completion_goes_on(unbooted, stream):
    await unbooted.boot(ours(backend_of("sentencepiece")))

    async def text(route, **body):
        asked = unbooted.post(route, stream=stream, **body)
        unbooted.emit(await unbooted.hear(), ids("▁there", "<0x0A>", "<0xF0>"), "length")
        lines = (await asked).text.splitlines()
        chunks = [json.loads(it.removeprefix("data: ")) for it in lines if "choices" in it]
        choices = [each["choices"][0] for each in chunks]
        parts = [each.get("delta") or each.get("message") or each for each in choices]
        return "".join(each.get("content") or each.get("text", "") for each in parts)

    user, begun = ({"role": role, "content": "Hi"} for role in ("user", "assistant"))
    assert await text("/v1/chat/completions", messages=[user]) == "there\ufffd\ufffd"
    going_on = {"messages": [user, begun], "continue_final_message": True}
    assert await text("/v1/chat/completions", **going_on) == " there\ufffd\ufffd"
    assert await text("/v1/completions", prompt="Hi") == " there\ufffd\ufffd"
