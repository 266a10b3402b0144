import subprocess
import sys

import pytest
import torch
from torch import Tensor

from hmops.testing import check_backends, check_grads
from tests.testing import planted


def test_right_rules_pass():
    check_grads(planted.defined(), planted.operands())
    check_grads(planted.function(), planted.operands(), modes=("rev",))
    check_grads(planted.function(), planted.operands(), order=1)


def test_third_order():
    check_grads(planted.defined(), planted.operands(), order=3)


def test_reverse_mode_alone_serves_a_custom_op():
    check_grads(planted.raw(), planted.operands(), modes=("rev",))


@pytest.mark.parametrize(("factors", "name"), [((1.001, 1), "x"), ((1, 1.001), "w")])
@pytest.mark.parametrize("seed", range(5))
def test_a_vjp_off_by_a_thousandth(factors, name, seed):
    def vjp(d_y: Tensor, x: Tensor, w: Tensor):
        return [factor * gradient for factor, gradient in zip(factors, planted.vjp(d_y, x, w), strict=True)]

    with pytest.raises(AssertionError, match=rf"order 1, mode rev: .* respect to {name} differs .* by \d\S+, against"):
        check_grads(planted.defined(vjp), planted.operands(), seed=seed)


def test_a_wrong_backward_kernel_under_a_right_rule_is_left_to_check_backends():
    op = planted.defined(vjp_kernel=lambda d_y, x, w: planted.vjp(d_y * 1.001, x, w))
    check_grads(op, planted.operands())  # in float64, which no kernel gets
    with pytest.raises(AssertionError, match="the gradient of"):
        check_backends(op, planted.operands(torch.float32))


def test_a_fault_in_an_argument_of_little_weight():
    def lopsided(x, w):
        return 1e3 * x + (w + 0.01 * (w - w.detach())).sin()

    with pytest.raises(AssertionError, match="respect to w"):
        check_grads(lopsided, planted.operands(), order=1)


def _detaching_vjp(d_y: Tensor, x: Tensor, w: Tensor):
    growth = (w * x).exp().detach()
    return d_y * growth * (1 + w * x), (d_y * growth * x * x).sum(0)


@pytest.mark.parametrize(
    ("make", "modes", "found_in"),
    [
        (lambda: planted.defined(_detaching_vjp), ("fwd", "rev"), "fwd of rev"),
        (lambda: planted.defined(_detaching_vjp), ("rev",), "rev of rev"),
        (lambda: planted.function(stale=True), ("rev",), "rev of rev"),
    ],
)
def test_a_stale_residual_shows_only_at_second_order(make, modes, found_in):
    op, args = make(), planted.operands()
    check_grads(op, args, order=1, modes=modes)
    with pytest.raises(
        AssertionError, match=f"order 2, mode {found_in}: the derivative with respect to (x|argument 0)"
    ):
        check_grads(op, args, order=2, modes=modes)


def test_a_detached_cotangent_shows_only_at_second_order():
    op = planted.defined(lambda d_y, x, w: planted.vjp(d_y.detach(), x, w))
    with pytest.raises(AssertionError, match=r"order 2, .* respect to cotangent 0"):
        check_grads(op, planted.operands())


def test_a_nan_gradient():
    x = torch.tensor([-1.0, 4.0])
    with pytest.raises(AssertionError, match=r"order 1, mode rev: .* by nan"):
        check_grads(lambda x: torch.where(x > 0, x.sqrt(), 0), (x,))


def test_a_wrong_jvp():
    with pytest.raises(AssertionError, match="order 1, mode fwd"):
        check_grads(planted.function(jvp_factor=1.001), planted.operands())


def test_a_dropped_jvp():
    with pytest.raises(AssertionError, match="order 1, mode fwd"):
        check_grads(planted.raw(), planted.operands())


def test_only_tensors_that_require_grad_are_varied():
    x, w = planted.operands()
    check_grads(lambda x, *, w: x * w.detach(), (x.clone().requires_grad_(),), kwargs={"w": w})
    with pytest.raises(AssertionError, match="respect to w"):
        check_grads(lambda x, *, w: x * w.detach(), (x,), kwargs={"w": w})


@pytest.mark.parametrize(
    ("fn", "scale"),
    [(torch.sin, 1e3), (lambda x: x.abs().log(), 1e-9), (lambda x: x.softmax(-1).sum(), 1), (lambda x: x + 1e9, 1)],
    ids=["sharp", "tiny", "constant", "offset"],
)
def test_hard_but_right_functions_pass(fn, scale):
    check_grads(fn, (scale * torch.tensor([1.0, -2.0, 3.0]),))


def test_integer_outputs_and_constant_infinities_are_left_out():
    check_grads(lambda x: (x.masked_fill(x < 0, -torch.inf), x.argmax()), (torch.tensor([1.0, -2.0]),))


@pytest.mark.parametrize(("fn", "message"), [(torch.argmax, "no float output"), (torch.log, "is NaN")])
def test_nothing_to_compare_is_no_pass(fn, message):
    with pytest.raises(AssertionError, match=message):
        check_grads(fn, (-torch.ones(2),))


@pytest.mark.parametrize(
    "options", [{"order": 0}, {"modes": ()}, {"modes": "rev"}, {"args": (torch.arange(2),)}], ids=str
)
def test_options_that_would_check_nothing_are_refused(options):
    with pytest.raises(ValueError, match="check_grads"):
        check_grads(torch.sin, **{"args": (torch.ones(2),)} | options)


def test_the_global_seed_is_left_alone():
    args, state = planted.operands(), torch.get_rng_state()
    check_grads(planted.forward, args)
    assert torch.equal(torch.get_rng_state(), state)


def test_hypothesis_is_not_needed():
    script = """
import sys
sys.modules["hypothesis"] = None
import torch, hmops.testing
hmops.testing.check_grads(torch.sin, (torch.ones(2),), modes=("rev",))
from hmops.testing import strategies
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.stderr.endswith("ImportError: property tests need Hypothesis: pip install 'hmops[testing]'\n")
