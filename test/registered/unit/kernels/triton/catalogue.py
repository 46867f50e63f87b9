"""Every case by name. `make test` interprets those in QUICK, and `make soak` the others."""

import cases
import finite_cases
import graph_cases
import rounded_cases
import sampling_cases
import weight_cases
import window_cases

QUICK = (
    cases.CASES
    | weight_cases.CASES
    | rounded_cases.CASES
    | finite_cases.SAMPLED
    | sampling_cases.CASES
    | graph_cases.CASES
    | window_cases.CASES
)
CASES = QUICK | weight_cases.MATRIX | rounded_cases.MATRIX
CASES |= finite_cases.EVERYWHERE | sampling_cases.LARGE | window_cases.LARGE
# Sampling is in float32 whatever the model's dtype.
IN_BFLOAT16 = {name for name in CASES if not name.startswith("sampling:")}
