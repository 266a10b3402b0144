"""Hypothesis runs seeded and briefly, unless HMOPS_TEST_EXAMPLES asks for that many fresh examples of each op."""

import os

import pytest
from hypothesis import HealthCheck, Phase, settings

import hmops
from hmops.testing import strategies
from tests.conftest import EXHAUSTIVE

EXAMPLES = int(os.environ.get("HMOPS_TEST_EXAMPLES", "0"))
OPS = [name for name in strategies.__all__ if name in (*hmops.__all__, *hmops.primitives.__all__)]
each_op = pytest.mark.parametrize("op", OPS)


def profile(quick, share=1.0):
    """Half of `quick` examples, all of them in `make test-all`, and `share` of the number asked for in a long run."""
    return settings(
        max_examples=max(quick if EXHAUSTIVE else quick // 2, int(EXAMPLES * share)),
        derandomize=not EXAMPLES,
        database=None,
        deadline=None,
        report_multiple_bugs=False,
        phases=[Phase.generate, Phase.shrink],
        suppress_health_check=[HealthCheck.too_slow],
    )
