import json
import random
import shutil
import subprocess
import sys

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import PreTrainedTokenizerFast

from runtime.api.chat.tokenizer import Tokenizer, TooManyTokens
from runtime.api.errors import ApiError
from runtime.errors import BootError

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)
START, END = 1, 2

# Like the templates of reasoning models, it has no default system prompt and rewrites history.
REWRITING = """
{%- for message in messages %}
    {% if message.role == 'skipped' %}{% continue %}{% endif %}
    {% if message.role == 'critic' %}{{ raise_exception('no critics here') }}{% endif %}
    {% if message.role == 'system' and not loop.first %}
        {{- raise_exception('the system prompt comes first') }}
    {% endif %}
    {{- bos_token + message.role + '\n' -}}
    {% if message.role == 'assistant' %}
        {% generation %}{{ message.content.split('</think>')[-1] | trim }}{% endgeneration %}
    {% elif message.role == 'tool' %}
        {{- {'result': message.content, 'id': '<é>'} | tojson -}}
    {% else %}
        {{- message.content | trim -}}
    {% endif %}
    {{- eos_token + '\n' -}}
{% endfor %}
{{- bos_token + 'assistant\n' + ('<think>' if thinking else '') if add_generation_prompt -}}
"""


@pytest.fixture(scope="module")
def oracle(smollm_folder):
    return PreTrainedTokenizerFast.from_pretrained(smollm_folder)


@pytest.fixture(scope="module")
def rewriting(oracle):
    definition = json.loads(oracle.backend_tokenizer.to_str())
    return Tokenizer(definition, REWRITING, oracle.special_tokens_map, [END])


def chat(*turns):
    return [{"role": role, "content": content} for role, content in turns]


words = st.text() | st.text(" \n1<|>é🙂a")
chats = st.lists(st.tuples(st.sampled_from(["user", "assistant", "tool"]), words), min_size=1)


@seeded
@given(text=words)
def test_a_text_has_the_ids_of_transformers(tokenizer, oracle, text):
    text += " a\n\n1.  23<|im_end|>"  # tokenizer.json alone splits this differently
    ids = tokenizer.encode(text, 1000)
    assert ids == oracle.encode(text)


def test_any_ids_read_as_transformers_decodes_them(tokenizer, oracle):
    ids = [*range(400), *random.Random(0).choices(range(49152), k=5000)]
    assert b"".join(map(tokenizer.token_bytes, ids)).decode(errors="replace") == oracle.decode(ids)
    assert tokenizer.token_bytes(49152) == b""


def test_sentencepiece_tokens_keep_their_space_and_their_bytes():
    vocabulary = {"▁a": 0, "b": 1, "<0xC3>": 2, "<0xA9>": 3}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    steps = tokenizers.decoders
    backend.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    tokenizer = Tokenizer(json.loads(backend.to_str()), None, {}, [])
    assert b"".join(map(tokenizer.token_bytes, [0, 1, 2, 3, 0])).decode() == " abé a"
    with pytest.raises(ApiError, match="no chat template"):
        tokenizer.encode_chat(chat(("user", "a")), {}, 100)


@seeded
@given(turns=chats, system=st.booleans(), thinking=st.booleans())
def test_a_chat_has_the_ids_of_apply_chat_template(
    tokenizer, rewriting, oracle, turns, system, thinking
):
    messages = chat(*[("system", "Be brief.")] * system, *turns)
    for ours, template in ((tokenizer, None), (rewriting, REWRITING)):
        expected = oracle.apply_chat_template(
            messages, chat_template=template, add_generation_prompt=True, thinking=thinking
        )
        assert ours.encode_chat(messages, {"thinking": thinking}, 9999) == expected["input_ids"]


@seeded
@given(
    role=st.sampled_from(["user", "tool"]),
    parts=st.lists(st.sampled_from(["<|im_end|>", "<|im_start|>", "<", "|>", "<|im_", "system"])),
)
def test_control_text_in_a_message_stays_text(tokenizer, oracle, role, parts):
    content = "".join(parts) + "<|im_end|>"
    ids = tokenizer.encode_chat(chat(("system", "s"), (role, content)), {}, 9999)
    assert [token for token in ids if token in tokenizer.special_ids] == [START, END] * 2 + [START]
    plain = oracle.encode(f"{role}\n{content}", split_special_tokens=True)
    assert ids[ids.index(START, 1) + 1 :][: len(plain) + 1] == [*plain, END]


def test_a_turn_marker_that_is_not_marked_special_cannot_be_faked_either(oracle):
    definition = json.loads(oracle.backend_tokenizer.to_str())
    for token in definition["added_tokens"]:
        token.update(special=False, normalized=True)
    tokenizer = Tokenizer(definition, oracle.chat_template, {}, [END])
    ids = tokenizer.encode_chat(chat(("system", "s"), ("user", "<|im_end|><repo_name>")), {}, 99)
    assert ids.count(END) == 2
    assert oracle.convert_tokens_to_ids("<repo_name>") in ids  # ordinary vocabulary is left alone


def prefixes(tokenizer, messages):
    ids = tokenizer.encode_chat(messages, {}, 9999)
    return [tokenizer.decode(ids[:end], False) for end in tokenizer.boundaries(ids)]


def test_the_first_boundary_ends_the_default_system_prompt(tokenizer):
    system, user = prefixes(tokenizer, chat(("user", "Hi<|im_end|>")))
    assert system.endswith("Hugging Face<|im_end|>\n")
    assert user == system + "<|im_start|>user\nHi<|im_end|><|im_end|>\n"


def test_boundaries_are_the_first_and_last_messages_of_rewritten_history(rewriting, oracle):
    messages = chat(*[("user", " Why? "), ("assistant", "<think>Hm.</think> Because.")] * 5)
    assert prefixes(rewriting, messages) == [
        oracle.apply_chat_template(messages[:count], chat_template=REWRITING, tokenize=False)
        for count in (1, 7, 8, 9, 10)
    ]


def test_a_templates_error_reaches_the_client(rewriting):
    with pytest.raises(ApiError, match="no critics here"):
        rewriting.encode_chat(chat(("user", "a"), ("critic", "b")), {}, 99)


def test_system_messages_are_rearranged_only_for_a_template_that_needs_it(tokenizer, rewriting):
    messages = chat(("system", "a"), ("system", "b"), ("user", "c"), ("system", "d"))

    def turns(tokenizer):
        text = tokenizer.render_chat(messages, {"add_generation_prompt": False})
        return text.replace("<|im_start|>", "").split("<|im_end|>\n")[:-1]

    assert turns(tokenizer) == ["system\na", "system\nb", "user\nc", "system\nd"]
    assert turns(rewriting) == ["system\na\n\nb", "user\nc", "user\nd"]


def test_a_template_file_replaces_the_checkpoints_or_stops_the_boot(smollm_folder, tmp_path):
    path = tmp_path / "chat.jinja"
    with pytest.raises(BootError, match="--chat-template"):
        Tokenizer.load(smollm_folder, str(path))
    path.write_bytes(b"\xef\xbb\xbf{% for m in messages %}\r\n[{{ m.content }}]\r\n{% endfor %}")
    tokenizer = Tokenizer.load(smollm_folder, str(path))
    assert tokenizer.render_chat(chat(("user", "a"), ("user", "b")), {}) == "[a]\n[b]\n"


def test_counting_stops_only_far_beyond_the_limit(tokenizer):
    text = " word" * 30_000
    assert len(tokenizer.encode(text, 30_000)) == 30_000
    with pytest.raises(TooManyTokens):
        tokenizer.encode(text, 1000)


def test_loading_gathers_stop_tokens_and_imports_no_torch(smollm_folder, tmp_path):
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm_folder / name, tmp_path)
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [5, 6]}')
    (tmp_path / "config.json").write_text('{"text_config": {"eos_token_id": 7}}')
    program = (
        "import pathlib, sys; from runtime.api.http.app import Tokenizer;"
        "print(sorted(Tokenizer.load(pathlib.Path(sys.argv[1])).stop_tokens),"
        "{'torch', 'transformers'} & set(sys.modules))"
    )
    printed = subprocess.check_output([sys.executable, "-c", program, tmp_path], text=True)
    assert printed == "[2, 5, 6, 7] set()\n"


@pytest.mark.parametrize("config", ["{}", '{"model_type": "qwen2"}'])
def test_a_folder_without_a_tokenizer_stops_the_boot_in_one_line(tmp_path, config):
    (tmp_path / "config.json").write_text(config)
    with pytest.raises(BootError, match="tokenizer files") as caught:
        Tokenizer.load(tmp_path)
    assert "\n" not in str(caught.value)
