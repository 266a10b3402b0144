"""An option has the value that it was given, or is refused."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import hmops
from hmops.core.dispatch import choice
from hmops.core.dispatch.execution import forget_plans
from tests.ops.test_errors import KL, VALID

COUNTS = [
    ("mega_gate", "top_k"),
    ("mega_gate_route", "top_k"),
    ("mhc_pre", "num_stream"),
    ("sinkhorn", "sinkhorn_iters"),
]
COUNTS += [("mhc_pre", "sinkhorn_iters"), ("mhc_post", "num_stream"), ("mhc_head", "num_stream")]
FACTORS = [("mega_gate", "routed_scaling_factor"), (KL, "scale"), ("swiglu", "limit"), ("sinkhorn", "eps")]
FACTORS += [("mhc_pre", "norm_eps"), ("mhc_head", "hc_eps")]


def call(op, **changes):
    return getattr(hmops, op)(**VALID[op] | changes)


@pytest.mark.parametrize(("op", "name"), COUNTS)
def test_a_count_keeps_its_value(op, name):
    for fraction in (np.float32(2.7), torch.tensor(2.7)):
        with pytest.raises(TypeError, match=f"{op}: {name} is"):
            call(op, **{name: fraction})
    assert_close(call(op, **{name: np.int64(2)}), call(op, **{name: 2}))


def test_other_whole_numbers_keep_working():
    for two in (np.float32(2), torch.tensor(2), np.array(2)):
        assert_close(call("mega_gate", top_k=two), call("mega_gate"))
    with pytest.raises(TypeError, match=r"group_list_type is 0\.5"):
        call("grouped_matmul", group_list_type=np.float32(0.5))
    with pytest.raises(TypeError, match="dim is"):
        call("swiglu", dim=np.float32(-1.5))


@pytest.mark.parametrize(("op", "name"), FACTORS)
def test_a_factor_that_needs_a_derivative_is_refused(op, name):
    parameter, expected = torch.nn.Parameter(torch.tensor(0.5)), call(op, **{name: 0.5})
    with pytest.raises(TypeError, match=f"{name} is a tensor that needs a derivative"):
        call(op, **{name: parameter})
    for transform in (torch.func.jacrev, torch.func.jacfwd):
        with pytest.raises(TypeError, match=f"{name} is a tensor that needs a derivative"):
            transform(lambda value: call(op, **{name: value}))(torch.tensor(0.5))
    for constant in (parameter.detach(), np.float16(0.5)):
        assert_close(call(op, **{name: constant}), expected)


def test_a_narrow_loss_coefficient_is_not_divided_in_its_own_dtype():
    tokens = 70_000
    ends = list(range(2, tokens + 1, 2))
    operands = [torch.randn(tokens, *shape) for shape in [(1, 2), (1, 2), (1,), (1, 2), (1, 2)]]
    options = {"scale": 1.0, "query_lengths": ends, "key_lengths": ends}
    losses = [
        hmops.dsa_dense_indexer_kl_loss(*operands, None, None, None, loss_coefficient=one, **options)
        for one in (1.0, np.float16(1), torch.ones((), dtype=torch.float16))
    ]
    assert losses[0] == losses[1] > 0
    assert_close(losses[2], losses[0])
    compiled = torch.compile(hmops.dsa_dense_indexer_kl_loss, backend="eager")
    options |= dict.fromkeys(("query_lengths", "key_lengths"), torch.tensor(ends))
    assert_close(compiled(*operands, None, None, None, loss_coefficient=np.float16(1), **options), losses[0])


def test_a_limit_of_zero_is_kept_with_a_warning(monkeypatch):
    monkeypatch.setattr(choice, "_warned", set())
    forget_plans()
    with pytest.warns(UserWarning, match="limit=0, which makes every output zero"):
        assert not hmops.swiglu(torch.randn(3, 4), limit=0).any()


@pytest.mark.parametrize("op", ["sinkhorn", "mhc_pre"])
def test_an_absurd_count_of_iterations_is_refused_at_once(op):
    with pytest.raises(ValueError, match=f"{op}: sinkhorn_iters is 1099511627776, expected .* to 65536"):
        call(op, sinkhorn_iters=2**40)
