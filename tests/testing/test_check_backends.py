import pytest
import torch
from torch import Tensor

import hmops
from hmops.testing import check_backends, compare_backends
from tests.testing import planted

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


def widened(x, w):
    return planted.forward(x.double(), w.double())


def widened_vjp(d_y, x, w):
    return planted.vjp(d_y.double(), x.double(), w.double())


def compare(op, args, **options):
    (comparison,) = compare_backends(op, args, backends=["planted"], **options)
    return comparison


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_right_kernel_passes_with_figures_for_every_result(dtype):
    comparison = compare(planted.defined(kernel=widened, vjp_kernel=widened_vjp), planted.operands(dtype))
    assert [(found.name, found.is_gradient) for found in comparison.deviations] == [
        ("output 0", False),
        ("the gradient of x", True),
        ("the gradient of w", True),
    ]
    assert not comparison.failed
    assert "agrees" in str(comparison)


def test_a_small_error_in_float64():
    """A registered kernel never gets float64, but a function with a reference does."""
    args = planted.operands(torch.float64, rows=20)
    check_backends(widened, args, reference=planted.forward)
    with pytest.raises(AssertionError, match="output 0"):
        check_backends(lambda x, w: widened(x, w) * (1 + 1e-12), args, reference=planted.forward)


@pytest.mark.parametrize(("dtype", "error"), [(torch.float32, 1e-4), (torch.float16, 1e-3), (torch.bfloat16, 1e-2)])
def test_a_small_error_in_either_direction(dtype, error):
    args = planted.operands(dtype, rows=20)
    op = planted.defined(kernel=lambda x, w: widened(x, w) * (1 + error), vjp_kernel=widened_vjp)
    assert compare(op, args).worst.name == "output 0"
    assert compare(op, args).failed
    op = planted.defined(kernel=widened, vjp_kernel=lambda d_y, x, w: widened_vjp(d_y.double() * (1 + error), x, w))
    assert compare(op, args).worst.is_gradient
    assert compare(op, args).failed


def test_rounding_twice_fails_unless_allowed():
    op, args = planted.defined(kernel=planted.forward, vjp_kernel=widened_vjp), planted.operands(torch.bfloat16, 20)
    assert compare(op, args).failed
    assert not compare(op, args, rounds_once=False).failed


def test_an_uninitialised_tail():
    def kernel(x, w, out):
        whole = x.shape[1] // 4 * 4
        out.y[:, :whole] = planted.forward(x, w)[:, :whole]

    op = planted.defined(kernel=kernel)
    check_backends(op, planted.operands(columns=8))
    with pytest.raises(AssertionError, match=r"backend planted: output 0 at \[0, 4\] is nan"):
        check_backends(op, (torch.zeros(3, 5), torch.zeros(5)))  # fresh pages would hold the right answer
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_nan_gradient():
    op = planted.defined(kernel=widened, vjp_kernel=lambda d_y, x, w: planted.vjp(d_y * x / x, x, w))
    with pytest.raises(AssertionError, match=r"the gradient of x at \[0, 0\] is nan"):
        check_backends(op, (torch.zeros(1, 1), torch.ones(1)))


def test_a_changed_input_is_blamed_on_its_backend_alone():
    op = planted.defined(kernel=lambda x, w: planted.forward(x.clone(), w) + 0 * x.data.neg_())
    bad, good = compare_backends(op, planted.operands(), backends=["planted", "reference"])
    assert "changed its input x" in str(bad)
    assert not good.failed


def test_a_kernel_that_ignores_strides():
    op = planted.defined(kernel=lambda x, w: planted.forward(x.as_strided(x.shape, (x.shape[1], 1)), w))
    check_backends(op, planted.operands())
    with pytest.raises(AssertionError, match="output 0"):
        check_backends(op, (torch.randn(5, 3).T, torch.randn(5)))


def test_a_result_of_the_wrong_shape():
    with pytest.raises(AssertionError, match=r"backend planted raised RuntimeError: .* but the shape rule says"):
        check_backends(planted.defined(kernel=lambda x: x[:1]), planted.operands())


def test_integers_must_match_exactly():
    def forward(x: Tensor) -> Tensor:
        return x.argmax(-1)

    op = hmops.define_op(planted.fresh_name(), forward, None, lambda x: hmops.Spec(x.shape[:-1], torch.int64))
    op.register_kernel("planted")(lambda x: x.shape[-1] - 1 - x.flip(-1).argmax(-1))
    check_backends(op, (torch.tensor([[1.0, 2.0]]),))
    with pytest.raises(AssertionError, match="is 1, expected 0"):
        check_backends(op, (torch.tensor([[2.0, 2.0]]),))


def test_cancellation_widens_the_tolerance_by_no_more_than_it_must():
    def forward(x: Tensor) -> Tensor:
        return x.softmax(-1).sum(-1) - 1

    op = hmops.define_op(planted.fresh_name(), forward, None, lambda x: hmops.Spec(x.shape[:-1], x.dtype))
    op.register_kernel("planted")(forward)
    worst = compare(op, (torch.randn(50, 9),)).worst
    assert 0 < worst.error < worst.tolerance < 1e-5


def test_conditioning_is_measured_although_a_probability_underflows():
    def forward(x: Tensor) -> Tensor:
        p = (x / 3 - 1000).exp()
        return torch.xlogy(p, p).sum(-1)

    op = hmops.define_op(planted.fresh_name(), forward, None, lambda x: hmops.Spec(x.shape[:-1], x.dtype))
    worst = check_backends(op, (torch.tensor([[3001.0] + [2400.0] * 20]),), backends=["reference"])[0].worst
    assert 1e-5 < worst.error < worst.tolerance < 0.05


def test_a_kernel_may_use_a_saved_log_sum_exp():
    def forward(x: Tensor, lse: Tensor) -> Tensor:
        return x.log_softmax(-1).exp()

    op = hmops.define_op(planted.fresh_name(), forward, None, lambda x: x)
    op.register_kernel("planted")(lambda x, lse: (x - lse).exp())
    x = torch.tensor([100.0, 0.0])
    assert not compare(op, (x, torch.tensor(100.00001))).failed  # one unit in its last place
    assert compare(op, (x, torch.tensor(100.01))).failed


def test_declining_fails_only_a_backend_that_was_named():
    op = planted.defined()
    op.register_kernel("planted", declines=lambda x: "needs 8 columns")(widened)
    reasons = {comparison.backend: comparison.declined for comparison in check_backends(op, planted.operands())}
    assert reasons["reference"] is None
    assert reasons["planted"].endswith("needs 8 columns")
    with pytest.raises(AssertionError, match=r"declined: .* needs 8 columns"):
        check_backends(op, planted.operands(), backends=["planted"])


def test_a_forward_is_measured_although_its_backward_declines():
    comparison = compare(planted.defined(kernel=lambda x: x + 1), planted.operands())
    assert "_backward" in comparison.declined
    assert comparison.failed


def test_a_mixture_of_backends_is_tried_where_no_one_serves_the_call():
    op = planted.defined(kernel=lambda x: x + 1)
    with pytest.raises(AssertionError, match="backend auto: output 0"):
        check_backends(lambda x, w: hmops.swiglu(op(x, w)), planted.operands(columns=4))


def test_a_function_with_no_backends_is_refused():
    with pytest.raises(ValueError, match="no result of an op made with define_op"):
        check_backends(torch.sin, (torch.ones(2),))


def exponential(x: Tensor) -> Tensor:
    return x.double().exp()


def test_a_backward_kernel_with_no_forward_kernel_is_measured():
    op = hmops.define_op("test_backends::backward_only", exponential, lambda d_y, y: d_y * y, lambda x: x)
    op.register_vjp_kernel("planted")(lambda d_y, y: 2 * d_y * y)
    with pytest.raises(AssertionError, match="the gradient of x"):
        check_backends(op, [torch.randn(9)])


def test_a_saved_output_does_not_excuse_a_forward_that_rounds_twice():
    op = hmops.define_op("test_backends::saves_output", exponential, lambda d_y, y: d_y * y, lambda x: x)
    op.register_kernel("planted")(lambda x: (x / 2).exp().square())
    op.register_vjp_kernel("planted")(lambda d_y, y: d_y * y)
    comparison = compare(op, [torch.rand(200).bfloat16()])
    assert comparison.failed
    assert comparison.worst.name == "output 0"


def test_the_largest_float_is_not_an_infinity():
    def logarithm(x: Tensor) -> Tensor:
        return x.log()

    op = hmops.define_op("test_backends::logarithm", logarithm, None, lambda x: x)
    op.register_kernel("planted")(lambda x: x.log().nan_to_num())
    assert compare(op, [torch.tensor([0.0, 1.0])]).failed
