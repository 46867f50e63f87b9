from functools import cache, partial
from pathlib import Path

import pytest

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parent)
    import catalogue

CASES = [
    pytest.param(name, marks=() if name in catalogue.QUICK else pytest.mark.soak)
    for name in catalogue.CASES
]


@pytest.fixture(scope="module")
def interpret(run_script):
    return cache(partial(run_script, "interpret.py", interpret=True))


@pytest.fixture
def check(interpret, request):
    outcomes = interpret("soak" if request.node.get_closest_marker("soak") else "quick")

    def report(name):
        if outcomes[name] is not None:
            pytest.fail(outcomes[name], pytrace=False)

    return report


@pytest.mark.parametrize("case", CASES)
def test_float32_matches_the_reference_with_no_race_or_stray_access(check, case):
    check(f"{case}, float32")


@pytest.mark.parametrize("case", [it for it in CASES if it.values[0] in catalogue.IN_BFLOAT16])
def test_bfloat16_matches_the_reference_with_programs_in_reverse(check, case):
    check(f"{case}, bfloat16")


@pytest.mark.soak
@pytest.mark.parametrize("case", catalogue.CASES)
def test_float16_matches_the_reference_with_programs_in_reverse(check, case):
    check(f"{case}, float16")


def test_offsets_into_a_large_pool_do_not_overflow(check):
    check("far_apart")


def test_races_and_stray_accesses_would_be_noticed(check):
    check("watcher")


def test_the_cpu_is_refused_without_the_interpreter_or_in_its_own_bfloat16(check):
    check("refusals")


def test_a_missing_c_compiler_is_named_before_any_weight_is_loaded(check):
    check("no_compiler")


def test_a_short_turn_on_a_long_context_fills_a_large_card(check):
    check("agents_turn")


def test_the_benchmark_fails_attention_that_is_much_slower_than_torchs(check):
    check("verdict")


@pytest.mark.soak
def test_the_benchmark_times_the_kernels_and_reports_a_broken_peer(check):
    check("benchmark")


@pytest.mark.soak
def test_the_benchmark_of_matmuls_times_every_format(check):
    check("products_benchmark")
