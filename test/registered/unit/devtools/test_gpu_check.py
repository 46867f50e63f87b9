from pathlib import Path

from devtools.bench.gpu_decode import QWEN3_8B, bytes_per_second, judge
from devtools.gpu_check import PARTS, CheckPart, check


def test_the_report_keeps_every_part_whatever_becomes_of_the_others(tmp_path):
    report, good = tmp_path / "report.md", CheckPart("Good", ["-c", "print('fine')"], 60)
    assert check([good], report)
    parts = [
        CheckPart("Hung", ["-c", "import time; time.sleep(600)"], 0.2),
        CheckPart("Bad", ["-c", "1/0"], 60),
    ]
    assert not check([*parts, good], report)
    for said in "Hung: UNFINISHED", "Bad: FAILED", "ZeroDivisionError", "Good: passed", "torch 2.":
        assert said in report.read_text()


def test_the_decode_benchmark_writes_a_model_that_serves():
    sizes = dict.fromkeys(QWEN3_8B, 16) | {"vocab_size": 320, "num_hidden_layers": 1}
    speed, rate = bytes_per_second(sizes, "--device", "cpu")
    matrices = 4 * 16 * 256 + 3 * 16 * 16 + 320 * 16
    assert round(speed / rate) == 2 * (matrices + 5 * 16)


def test_a_part_gets_the_time_that_others_left_and_leaves_no_files(tmp_path):
    report = tmp_path / "report.md"
    litter = "import tempfile, time; print(tempfile.mkdtemp()); time.sleep(0.2)"
    assert check(
        [CheckPart("Quick", ["-c", ""], 60), CheckPart("Slow", ["-c", litter], 0.01)], report
    )
    left = Path(report.read_text().splitlines()[-2])
    assert left.is_absolute() and not left.exists()
    assert sum(part.seconds for part in PARTS) < 8 * 60


def test_decode_fails_below_its_share_of_the_bandwidth():
    assert judge(701e9, 1000e9)[0]
    passed, verdict = judge(699e9, 1000e9)
    assert not passed and "FAILED: 69.9%" in verdict
