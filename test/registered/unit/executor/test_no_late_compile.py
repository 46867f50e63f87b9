"""No kernel compiles after the boot: a random load on meta tensors."""

import json
from pathlib import Path
from random import Random

import pytest

from devtools.model_maker import cached_model
from launcher.worker.warm_up import largest_batches
from runtime.protocol.messages import AbortRequest, SubmitRequest
from runtime.protocol.plan import Sampling
from runtime.scheduler.settings import SpeculationSettings

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parent)
    from test_device_steps import QWEN_27B, MetaDevice, Ranks, open_without_weights, triton

FLAGS = (
    "--max-total-tokens 65536 --max-num-seqs 20 --max-mamba-cache-size 96 "
    "--chunked-prefill-size 1024"
)
SAMPLINGS = [
    Sampling(0.0),
    Sampling(),
    Sampling(0.0, top_logprobs=3),
    Sampling(top_p=0.9),
    Sampling(top_k=1),
    Sampling(top_k=20, top_p=0.9, min_p=0.1),
    Sampling(top_k=5000),
    Sampling(presence_penalty=1.0),
    Sampling(repetition_penalty=1.2, logit_bias=((7, 1.0),)),
    Sampling(grammar="start: /.*/s", min_tokens=2, stop_tokens=(258,)),
]


@pytest.fixture
def variants(monkeypatch):
    """Every kernel that Triton would compile for an H100, by its own key."""
    from triton.backends.compiler import GPUTarget
    from triton.compiler import make_backend
    from triton.runtime.jit import create_function_from_signature

    backend, binders, seen = make_backend(GPUTarget("cuda", 90, 32)), {}, set()

    def note(kernel, *arguments, grid, warmup, **options):
        if kernel.fn not in binders:
            bind = create_function_from_signature(kernel.signature, kernel.params, backend)
            binders[kernel.fn] = bind
        seen.add((kernel.__name__, repr(binders[kernel.fn](*arguments, **options)[1:])))

    monkeypatch.setattr(triton.runtime.JITFunction, "run", note)
    return seen


def open_the_27b(folder, monkeypatch):
    """Later layers repeat the shapes of the first four, so each of two stages gets only those."""
    config = json.loads(QWEN_27B.read_text())
    config.get("text_config", config)["num_hidden_layers"] = 8
    (path := folder / "config.json").write_text(json.dumps(config))
    open_without_weights(path, monkeypatch)


@pytest.mark.soak
@pytest.mark.parametrize(
    ("model", "algorithm"), [("27B", None), ("27B", "NEXTN"), ("tiny-gemma4-moe", "NGRAM")], ids=str
)
def test_a_random_load_launches_only_kernels_that_the_boot_did(
    model, algorithm, variants, hybrid, tmp_path, monkeypatch
):
    """This boot is the real one's warm-up, graphs and check of the mover."""
    folder = hybrid if model == "27B" else cached_model(model)
    if model == "27B":
        open_the_27b(tmp_path, monkeypatch)

    def capture(_, step):
        output = step()
        return lambda: output

    monkeypatch.setattr(MetaDevice, "capture", capture)
    flags = FLAGS.split() + (["--speculative-algorithm", algorithm] if algorithm else [])
    ranks = Ranks(folder, *flags, speculation=algorithm and SpeculationSettings(algorithm, 3, 1000))
    for stage in ranks.stages:
        for batch in largest_batches(ranks.job):
            stage.forward(batch)
    for executor in ranks.executors:
        for pool in executor.pools.values():
            for phase in "tp", "pp":
                executor._mover.move(pool.memory, pool.shape.axis, [pool.scratch], phase)
    booted, random, keys = set(variants), Random(0), iter(range(1 << 20))

    longest = min(4096, ranks.job.context_length - 41)
    for _ in range(160):
        for _ in range(random.choice([0] * 9 + [1, 1, 1, 6])):
            key, length = next(keys), int(longest ** random.random())
            request = key, str(key), [key % 7] * length, random.randint(1, 40)
            logprobs = random.random() < 0.1
            ranks.leader.receive(
                SubmitRequest(*request, random.choice(SAMPLINGS), wants_prompt_logprobs=logprobs)
            )
            if random.random() < 0.1:
                ranks.leader.receive(AbortRequest(random.randint(0, key)))
        if random.random() < 0.08:
            ranks.flip(random.choice(["pp", "tp"]))
        ranks.step()

    assert not variants - booted
    stats = ranks.leader.stats()
    assert all(count for kinds in stats.computed_tokens.values() for count in kinds.values())
    assert stats.cached_tokens["device"] and stats.moved_bytes["flip"]["kv"] and not stats.refusals
    assert bool(stats.accepted_tokens) == bool(algorithm)
