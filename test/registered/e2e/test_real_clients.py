"""guidellm and lm-eval, as they are published. Install them elsewhere, and put them on PATH."""

import json
import os
import shutil
import subprocess

import pytest
import yaml

from devtools.models.oracle import TOLERANCE

pytestmark = pytest.mark.soak

QUESTIONS = [
    ("The capital of France is", ["Paris", "a kind of cheese", "Berlin"]),
    ("One, two, three, four,", ["five, six", "nine", "banana"]),
    ("Water freezes at zero degrees", ["Celsius", "of separation", "north"]),
    ("A week has seven", ["days", "months", "legs"]),
    ("In the café, Zoë ordered a", ["crème brûlée", "龘 🙂", "tractor"]),
    ("The opposite of hot is", ["cold", "warm", "blue"]),
    ("The sum of 17 and 26 is", ["43", "33", "42"]),
    ("The ship sailed on, day after day. " * 12 + "At last the crew saw", ["land", "Tuesday"]),
]


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


def run(folder, command):
    env = os.environ | {"HF_DATASETS_CACHE": str(folder / "datasets")}
    done = subprocess.run(command.split(), cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]


def evaluate(folder, model, arguments):
    """The task's metrics, and for each choice its log-likelihood and whether it is greedy."""
    run(
        folder,
        f"lm_eval --model {model} --model_args {arguments} --tasks facts --include_path . "
        f"--device cpu --batch_size 4 --log_samples --output_path {model}",
    )
    (results,), (samples,) = ((folder / model).rglob(f"{n}_*") for n in ("results", "samples"))
    metrics = json.loads(results.read_text())["results"]["facts"]
    rows = sorted(map(json.loads, samples.read_text().splitlines()), key=lambda row: row["doc_id"])
    scores, greedy = zip(*(each for row in rows for each in row["filtered_resps"]), strict=True)
    return (metrics["acc,none"], metrics["acc_norm,none"]), [*map(float, scores)], greedy


@needs("lm_eval")
def test_lm_eval_scores_as_with_transformers(smollm, tmp_path):
    lines = [json.dumps({"text": text, "choices": choices}) for text, choices in QUESTIONS]
    (tmp_path / "facts.jsonl").write_text("\n".join(lines))
    task = {
        "task": "facts",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "facts.jsonl"}},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": 0,
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "facts.yaml").write_text(yaml.safe_dump(task))
    served = f"model={smollm.model},base_url={smollm.url}/v1/completions"
    metrics, scores, greedy = evaluate(tmp_path, "local-completions", served)
    expected = evaluate(tmp_path, "hf", f"pretrained={smollm.model},dtype=float32")
    worst = max(abs(a - b) for a, b in zip(scores, expected[1], strict=True))
    print(f"acc and acc_norm {metrics}; {len(scores)} scores differ by at most {worst:.1e}")
    assert (metrics, greedy) == (expected[0], expected[2])
    assert len(set(greedy)) == 2
    assert worst <= TOLERANCE


@needs("guidellm")
@pytest.mark.parametrize("route", ["/v1/completions", "/v1/chat/completions"])
def test_guidellm_gets_the_tokens_that_it_asks_for(smollm, tmp_path, route):
    run(
        tmp_path,
        f"guidellm run --backend kind=openai_http,target={smollm.url},request_format={route} "
        "--profile kind=concurrent,streams=2 --constraint kind=max_requests,count=6 "
        "--data kind=synthetic_text,prompt_tokens=32,output_tokens=8 --disable-progress",
    )
    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert (requests["errored"], requests["incomplete"]) == ([], [])
    assert [each["output_tokens"] for each in requests["successful"]] == [8] * 6
    assert all(each["time_to_first_token_ms"] > 0 for each in requests["successful"])
