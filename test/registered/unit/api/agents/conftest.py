import asyncio
import json
from functools import cache, partial

import anthropic
import httpx2
import openai
import pytest
import tokenizers

from runtime.api.chat.tokenizer import Tokenizer
from runtime.grammar import load_vocabulary

TAGS = ["<think>", "</think>", "<tool_call>", "</tool_call>"]

# With the habits of Qwen's templates: one system message, first, and reasoning that the generation
# prompt opens or closes. Only the form of a call differs between the two.
TEMPLATE = r"""
{%- for tool in tools or [] %}
    {{- '<|im_start|>tool\n' + tool | tojson + '<|im_end|>\n' }}
{%- endfor %}
{%- for m in messages %}
    {%- if m.role == 'system' and not loop.first %}{{ raise_exception('system first') }}{% endif %}
    {{- '<|im_start|>' + m.role + '\n' }}
    {{- '<think>\n' + m.reasoning_content + '\n</think>\n\n' if m.reasoning_content }}
    {{- m.content }}
    {%- for call in m.tool_calls or [] %}
        {{- '<tool_call>\n' }}CALL{{ '\n</tool_call>' }}
    {%- endfor %}
    {{- '<|im_end|>\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\n' }}
    {%- if enable_thinking is defined %}
        {{- '<think>\n' if enable_thinking else '<think>\n\n</think>\n\n' }}
    {%- endif %}
{%- endif %}
""".strip()
CALLS = {
    "hermes": "{{ call.function | tojson }}",
    "xml": r"""{{ '<function=' + call.function.name + '>\n' }}
        {%- for key, value in call.function.arguments.items() %}
            {{- '<parameter=' + key + '>\n' ~ value ~ '\n</parameter>\n' }}
        {%- endfor %}</function>""",
}


class Model:
    """A tokenizer with a token for each byte. Its tags are "added" tokens, "special" or "plain"."""

    def __init__(self, folder, form, tags):
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(
            tokenizers.models.BPE({symbol: at for at, symbol in enumerate(alphabet)}, [])
        )
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(["<|im_start|>", "<|im_end|>", *TAGS * (tags == "special")])
        backend.add_tokens(TAGS * (tags == "added"))
        backend.save(str(folder / "tokenizer.json"))
        self.folder = folder
        self.end = backend.token_to_id("<|im_end|>")
        template = TEMPLATE.replace("CALL", CALLS[form]) if form in CALLS else form
        self.tokenizer = Tokenizer(json.loads(backend.to_str()), template, {}, [self.end])
        self.vocabulary = load_vocabulary(folder, backend.get_vocab_size())

    def encode(self, text):
        return self.tokenizer.encode(text, 1 << 20)


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    """By the form of its calls, or else its whole template."""
    return cache(lambda form, tags="added": Model(tmp_path_factory.mktemp("model"), form, tags))


class Puppet:
    """The real front end and the official clients, with a model that says what it is told."""

    def __init__(self, rig, model):
        self.rig, self.model = rig, model
        http = httpx2.AsyncClient(transport=httpx2.ASGITransport(rig.app))
        options = {"api_key": "none", "max_retries": 0, "http_client": http}
        self.openai = openai.AsyncOpenAI(base_url="http://flipserve/v1", **options)
        self.anthropic = anthropic.AsyncAnthropic(base_url="http://flipserve", **options)

    async def answer(self, asking, text, finish="stop", step=9):
        """What a client gets when the model writes `text`, `step` tokens at a time."""
        asked = asyncio.ensure_future(asking)
        hearing = asyncio.ensure_future(self._submit())
        await asyncio.wait([asked, hearing], return_when=asyncio.FIRST_COMPLETED)
        if not hearing.done():
            hearing.cancel()
            pytest.fail(f"no request was made: {asked.result()}")
        self.submit = hearing.result()
        self.prompt = self.model.tokenizer.decode(self.submit.prompt, False)
        tokens = self.model.encode(text) + [self.model.end] * (finish == "stop")
        for start in range(0, len(tokens), step):
            self.rig.emit(self.submit, tokens[start : start + step])
            await asyncio.sleep(0.001)
        self.rig.emit(self.submit, [], finish, "rank 0 failed" if finish == "error" else None)
        return await asked

    async def _submit(self):
        while type(message := await self.rig.hear()).__name__ != "SubmitRequest":
            pass
        return message


@pytest.fixture
def puppet(unbooted, model):
    async def boot(form, tags="added", **facts):
        chosen = model(form, tags)
        unbooted.announce = partial(unbooted.announce, context_length=8192)
        await unbooted.boot(chosen.tokenizer, chosen.folder, **facts)
        return Puppet(unbooted, chosen)

    return boot
