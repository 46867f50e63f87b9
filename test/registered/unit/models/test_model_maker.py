import pytest
import torch
import transformers
from safetensors.torch import load_file

from devtools.model_maker import cached_model, make_model
from devtools.models.oracle import TOLERANCE, Oracle
from runtime.layout import Axis
from runtime.models.checkpoint.checkpoint import Checkpoint

PROMPT = list(range(40, 240, 5))


def greedy(model, length):
    """Returns the tokens and their logprobs."""
    tokens, logprobs, cache = [], [], None
    with torch.no_grad():
        for _ in range(length):
            step = model(torch.tensor([tokens[-1:] or PROMPT]), cache=cache)
            best, token = step.logits[0, -1].log_softmax(-1).max(-1)
            cache = step.cache
            tokens.append(int(token))
            logprobs.append(float(best))
    return tokens, logprobs


def resumed_logprobs(model, output, zeroed_layer):
    """Of output[1:], when one layer loses its recurrent state at the end of the prompt."""
    with torch.no_grad():
        cache = model(torch.tensor([PROMPT]), logits_to_keep=1).cache
        if zeroed_layer is not None:
            cache.get_recurrent_state(zeroed_layer, state_idx=0).zero_()
        logits = model(torch.tensor([output[:-1]]), cache=cache).logits[0]
    return logits.log_softmax(-1)[range(len(output) - 1), output[1:]]


@pytest.mark.parametrize(
    "name", ["tiny-hybrid", "tiny-hybrid-tied", pytest.param("hybrid-0.8b", marks=pytest.mark.soak)]
)
def test_a_hybrid_notices_a_zeroed_state_in_any_one_layer(name):
    oracle = Oracle(cached_model(name))
    output, logprobs = greedy(oracle.model, 12)
    oracle.check(PROMPT, output, logprobs)

    def moved(layer):
        resumed = resumed_logprobs(oracle.model, output, layer)
        return float((resumed - torch.tensor(logprobs[1:])).abs().max())

    mixers = Checkpoint.open(str(cached_model(name))).spec.geometry.mixers
    moves = {layer: moved(layer) for layer, mixer in enumerate(mixers) if mixer is Axis.STATE_HEAD}
    assert moved(None) < TOLERANCE / 10
    assert min(moves.values()) > 50 * TOLERANCE, moves


@pytest.mark.parametrize("name", ["tiny-qwen3-moe", "tiny-qwen3-next"])
def test_a_model_notices_any_one_dropped_expert(name):
    oracle = Oracle(cached_model(name))
    sound = oracle.logprobs(PROMPT[:1], PROMPT[1:])
    *_, last = (it for key, it in oracle.model.named_parameters() if "experts.down_proj" in key)
    for expert in last.data:  # the last layer's have the least effect
        kept = expert.clone()
        expert.zero_()
        moved = (oracle.logprobs(PROMPT[:1], PROMPT[1:]).amax(1) - sound.amax(1)).abs().max()
        assert moved > 20 * TOLERANCE
        expert.copy_(kept)


def test_the_tiny_llama_notices_its_rope_scaling_in_a_short_prompt():
    oracle = Oracle(cached_model("tiny-llama"))
    output, logprobs = greedy(oracle.model, 8)
    rotary = oracle.model.model.rotary_emb
    rotary.inv_freq.copy_(rotary.compute_default_rope_parameters(oracle.model.config)[0])
    unscaled = oracle.logprobs(PROMPT, output)[range(len(output)), output]
    assert (unscaled - torch.tensor(logprobs)).abs().max() > 50 * TOLERANCE


@pytest.mark.parametrize("name", ["tiny-hybrid-tied", "tiny-llama"])
def test_a_fresh_model_equals_the_cached_one_and_has_no_constant_tensor(tmp_path, name):
    """If they differ, the maker changed and its revision was not raised."""
    fresh = load_file(make_model(name, tmp_path) / "model.safetensors")
    torch.testing.assert_close(fresh, load_file(cached_model(name) / "model.safetensors"))
    assert ("lm_head.weight" in fresh) == (name == "tiny-llama")
    assert all(tensor.float().std() > 0.01 for tensor in fresh.values())


def test_a_model_is_cached_once_and_whole(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    folder = cached_model("tiny-qwen3")
    made = (folder / "model.safetensors").stat().st_mtime_ns
    assert folder.is_relative_to(tmp_path)
    assert list(folder.parent.iterdir()) == [folder]
    assert (cached_model("tiny-qwen3") / "model.safetensors").stat().st_mtime_ns == made


@pytest.mark.parametrize("name", ["tiny-hybrid-published", "tiny-qwen2"])
def test_the_tokenizer_covers_the_vocabulary_and_ends_a_turn_with_eos(name):
    folder = cached_model(name)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template([{"role": "user", "content": "é 世界"}], tokenize=False)
    tokens = tokenizer.encode(text)
    assert tokenizer.decode(tokens) == "<|im_start|>user\né 世界<|im_end|>\n"
    assert tokens[-2] == transformers.GenerationConfig.from_pretrained(folder).eos_token_id
    assert len(tokenizer) == Checkpoint.open(str(folder)).spec.vocabulary
