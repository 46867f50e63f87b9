"""`flipserve bench` against a real server, whose metrics must agree with its counts."""

import json

from launcher.tools.bench.command import main


def bench(server, capsys, flags, status=0):
    assert main([server.url, "--json", "-", *flags.split()]) == status
    return json.loads(capsys.readouterr().out)


def test_fixed_lengths_are_exact_and_only_a_repeated_seed_hits_the_cache(smollm, capsys):
    flags = "--requests 3 --clients 2 --input-tokens 20 --output-tokens 4"
    before = smollm.metric("computed_tokens_total", kind="prefill")
    first, second = bench(smollm, capsys, flags), bench(smollm, capsys, flags)
    assert smollm.metric("computed_tokens_total", kind="prefill") - before == 2 * 60
    for report in first, second:
        counts = [report["summary"][f"{kind}_tokens"] for kind in ("prompt", "cached", "output")]
        assert counts == [60, 0, 12]
        assert report["settings"]["model"] == smollm.model
    again = bench(smollm, capsys, f"{flags} --seed {first['settings']['seed']}")
    assert again["summary"]["cached_tokens"] >= 3 * 16


def test_a_later_turn_finds_the_earlier_ones_in_the_cache(smollm, capsys):
    report = bench(smollm, capsys, "--requests 1 --turns 2 --input-tokens 32 --output-tokens 3")
    first, second = report["requests"]
    assert second["prompt_tokens"] > first["prompt_tokens"] + 32
    assert second["cached_tokens"] > first["prompt_tokens"] - 16 > first["cached_tokens"]


def test_a_refused_line_of_a_file_fails_the_run_and_spares_the_rest(smollm, capsys, tmp_path):
    lines = [
        {"prompt": "Once upon a time", "max_tokens": 2},
        {"prompt": "Too much", "max_tokens": 100_000},
        {"messages": [{"role": "user", "content": "Hello"}]},
    ]
    (file := tmp_path / "requests.jsonl").write_text("\n".join(map(json.dumps, lines)))
    report = bench(smollm, capsys, f"--file {file} --output-tokens 3 --rate 100", status=1)
    assert [each.get("output_tokens") for each in report["requests"]] == [2, None, 3]
    assert report["requests"][1]["error"].startswith("HTTP 400: ")
    assert (report["summary"]["completed"], report["summary"]["failed"]) == (2, 1)
