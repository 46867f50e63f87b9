"""From a request's options and the checkpoint's defaults to what the ranks sample with."""

import hashlib
import json
from math import inf
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import structs

from runtime.api.facts import ServerFacts
from runtime.api.request import GenerationRequest, SamplingOptions
from runtime.errors import BootError
from runtime.protocol.plan import Sampling

_T = TypeVar("_T")

_DEFAULTED = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_SAMPLED = (*_DEFAULTED, "presence_penalty", "frequency_penalty")
_GREEDY_BELOW = 1e-5  # dividing logits by less can overflow


class _Suppressed(msgspec.Struct):
    """A generation config's list of tokens that are never sampled, whatever a request asks for."""

    suppress_tokens: list[int] | None


def checkpoint_defaults(folder: Path) -> dict[str, Any]:
    return _given(_generation_config(folder, _DEFAULTED, SamplingOptions))


def suppressed_tokens(folder: Path) -> tuple[int, ...]:
    """The tokens that a checkpoint never draws, such as Gemma 4 12B's marks of audio and images,
    which it would else write into plain text."""
    config = _generation_config(folder, _Suppressed.__struct_fields__, _Suppressed)
    return tuple(config.suppress_tokens or ())


def _generation_config(folder: Path, names: tuple[str, ...], kind: type[_T]) -> _T:
    path = folder / "generation_config.json"
    try:
        content = json.loads(path.read_bytes()) if path.exists() else {}
        config = msgspec.convert(content, dict[str, Any])
        return msgspec.convert({name: config.get(name) for name in names}, kind)
    except (OSError, ValueError, msgspec.ValidationError) as error:
        raise BootError(f"cannot read sampling defaults from {path} ({error}); repair it") from None


class SamplingDefaults(NamedTuple):
    """What a request samples with unless it says otherwise. The operator's values win."""

    checkpoint: dict[str, Any]
    operator: dict[str, Any]
    suppressed: tuple[int, ...]


def server_defaults(facts: ServerFacts) -> SamplingDefaults:
    defaults = checkpoint_defaults(facts.model_folder) if facts.reads_generation_config else {}
    suppressed = (it for it in suppressed_tokens(facts.model_folder) if 0 <= it < facts.vocabulary)
    return SamplingDefaults(defaults, dict(facts.generation_overrides), tuple(suppressed))


def sampling_for(
    request: GenerationRequest,
    defaults: SamplingDefaults,
    stop_tokens: frozenset[int],
    vocabulary: int,
    default_seed: int,
) -> Sampling:
    """Resolve the sampling parameters of a request's first choice."""
    options = request.options
    # Whoever asks for greedy decoding means the model's best token, not the checkpoint's penalty.
    greedy = options.temperature is not None and options.temperature < _GREEDY_BELOW
    given = ({} if greedy else defaults.checkpoint) | defaults.operator | _given(options)
    temperature, top_k = given.get("temperature", 1.0), given.get("top_k", 0)
    bias = {int(token): amount for token, amount in options.logit_bias.items()}
    bias |= dict.fromkeys(defaults.suppressed, -inf)
    holds_back_stops = options.min_tokens > 0 or request.grammar is not None
    return Sampling(
        temperature=temperature if temperature >= _GREEDY_BELOW else 0.0,
        top_p=given.get("top_p", 1.0),
        top_k=top_k if 0 < top_k < vocabulary else 0,
        seed=default_seed if options.seed is None else options.seed % 2**63,
        top_logprobs=min(request.top_logprobs or 0, vocabulary),
        min_p=given.get("min_p", 0.0),
        presence_penalty=given.get("presence_penalty", 0.0),
        frequency_penalty=given.get("frequency_penalty", 0.0),
        repetition_penalty=given.get("repetition_penalty", 1.0),
        logit_bias=tuple(bias.items()),
        min_tokens=options.min_tokens,
        stop_tokens=tuple(sorted(stop_tokens)) if holds_back_stops else (),
        grammar=request.grammar,
    )


def for_choice(first: Sampling, choice: int) -> Sampling:
    """Derive a choice's seed by hash. With `seed + choice`, nearby seeds would share choices."""
    if choice == 0:
        return first
    digest = hashlib.blake2b(b"%d %d" % (first.seed, choice), digest_size=8).digest()
    return structs.replace(first, seed=int.from_bytes(digest) >> 1)


def _given(options: SamplingOptions) -> dict[str, Any]:
    return {name: value for name in _SAMPLED if (value := getattr(options, name)) is not None}
