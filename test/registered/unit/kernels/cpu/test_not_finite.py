"""Inf and NaN at every position of a batch. Triton's tests run the same cases."""

from pathlib import Path

import pytest

from runtime.kernels.cpu import CpuKernels

with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(Path(__file__).parents[1] / "triton")
    import finite_cases

CASES = finite_cases.cases(stride=1) | finite_cases.OVERFLOWS


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_a_planted_value_spoils_its_token_and_no_other_sequence_or_earlier_token(
    reference, backend, case
):
    CASES[case](CpuKernels(1) if backend == "cpu" else reference, "cpu")
