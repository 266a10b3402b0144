"""When a kernel's result equals the exact one. `hmops check`, the test kit and replays all measure with this.

docs/guides/testing.md has the formula.
"""

from hmops.tolerance.between_runs import agree_as_nan, mismatches_between_runs
from hmops.tolerance.choices import tied_rows
from hmops.tolerance.measure import errors, magnitude, noise_between, tolerances
from hmops.tolerance.noise import NOISY_RUNS, NoisyArithmetic
from hmops.tolerance.precision import NARROW_DTYPES, Precision
from hmops.tolerance.rows import row_scale, token_axes

__all__ = [
    "NARROW_DTYPES",
    "NOISY_RUNS",
    "NoisyArithmetic",
    "Precision",
    "agree_as_nan",
    "errors",
    "magnitude",
    "mismatches_between_runs",
    "noise_between",
    "row_scale",
    "tied_rows",
    "token_axes",
    "tolerances",
]
