"""What real kernels get wrong, planted in a kernel pair that is bound in each way that the kit takes."""

import ctypes
import itertools

import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from torch import Tensor

import hmops
from hmops.testing import check_backends, check_op, compare_backends, strategies
from tests.testing import planted

BRIEFLY = settings(max_examples=4, derandomize=True, database=None, phases=[Phase.generate])


def right_forward(x, w, y):
    y.copy_(planted.forward(x.double(), w.double()))


def right_backward(d_y, x, w, d_x, d_w):
    """A gradient that is not needed is None."""
    for target, gradient in zip((d_x, d_w), planted.vjp(d_y.double(), x.double(), w.double()), strict=True):
        if target is not None:
            target.copy_(gradient)


def allocating(forward, backward):
    def run_forward(x: Tensor, w: Tensor) -> Tensor:
        forward(x, w, y := x.new_empty(x.shape))
        return y

    def run_backward(d_y, x, w, wanted):
        gradients = [t.new_empty(t.shape) if is_wanted else None for t, is_wanted in zip((x, w), wanted, strict=True)]
        backward(d_y, x, w, *gradients)
        return tuple(gradients)

    return run_forward, run_backward


def filling_out(forward, backward):
    return planted.defined(
        kernel=lambda x, w, out: forward(x, w, out.y), vjp_kernel=lambda d_y, x, w, out: backward(d_y, x, w, *out)
    )


def returning_results(forward, backward):
    kernel, vjp_kernel = allocating(forward, backward)
    return planted.defined(kernel=kernel, vjp_kernel=vjp_kernel)


def custom_op(forward, backward):
    run_forward, run_backward = allocating(forward, backward)
    op = torch.library.custom_op(planted.fresh_name(), run_forward, mutates_args=())
    op.register_autograd(
        lambda ctx, d_y: run_backward(d_y, *ctx.saved_tensors, ctx.needs_input_grad),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
    )
    return op


def autograd_function(forward, backward):
    run_forward, run_backward = allocating(forward, backward)

    class Growth(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            return run_forward(x, w)

        @staticmethod
        def backward(ctx, d_y):
            return run_backward(d_y, *ctx.saved_tensors, ctx.needs_input_grad)

    return Growth.apply


def custom_vjp(forward, backward):
    run_forward, run_backward = allocating(forward, backward)

    def fwd(x: Tensor, w: Tensor):
        return run_forward(x, w), (x, w)

    def bwd(saved, d_y):
        return run_backward(d_y, *saved, (True, True))

    return hmops.custom_vjp(planted.fresh_name(), fwd, bwd, shapes=lambda x, w: (x, (x, w)))


TOLD_WHAT_IS_FROZEN = [filling_out, returning_results, custom_op, autograd_function]


@pytest.fixture(params=[*TOLD_WHAT_IS_FROZEN, custom_vjp], ids=lambda bind: bind.__name__)
def check(request):
    def run(forward=right_forward, backward=right_backward, dtype=torch.float32):
        op = request.param(forward, backward)
        is_defined = request.param in (filling_out, returning_results)
        options = {"backends": ["planted"]} if is_defined else {"reference": planted.forward}
        check_backends(op, planted.operands(dtype), **options)

    return run


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_right_pair_passes(check, dtype):
    check(dtype=dtype)


def element(tensor, offset):
    """A float32 as a kernel sees it, at any distance from the tensor's first."""
    return ctypes.c_float.from_address(tensor.data_ptr() + 4 * offset)


def read_with_strides(tensor, row, column):
    rows, columns = map(range, tensor.shape)
    return torch.tensor([[element(tensor, i * row + j * column).value for j in columns] for i in rows])


@pytest.mark.parametrize(
    ("strides", "layout"),
    [
        (lambda d_y: (d_y.shape[1], 1), "transposed"),
        (lambda d_y: (d_y.shape[1], 1) if d_y.stride(1) == 1 else d_y.stride(), "padded"),
        (lambda d_y: d_y.stride() if 1 in d_y.stride() else (d_y.stride(0), 1), "stepped"),
        (lambda d_y: [stride or 1 for stride in d_y.stride()], "expanded"),
    ],
)
def test_a_backward_that_misreads_its_cotangents_strides(check, strides, layout):
    with pytest.raises(AssertionError, match=f"with {layout} cotangents: the gradient of x"):
        check(backward=lambda d_y, *rest: right_backward(read_with_strides(d_y, *strides(d_y)), *rest))


@pytest.mark.parametrize("check", TOLD_WHAT_IS_FROZEN, indirect=True)
@pytest.mark.parametrize(("frozen", "unwritten"), ["wx", "xw"])
def test_a_gradient_left_unwritten_when_another_input_is_frozen(check, frozen, unwritten):
    def backward(d_y, x, w, d_x, d_w):
        if {"x": d_x, "w": d_w}[frozen] is not None:
            right_backward(d_y, x, w, d_x, d_w)

    with pytest.raises(AssertionError, match=f"with {frozen} frozen: the gradient of {unwritten} at .* is nan"):
        check(backward=backward)


@pytest.mark.parametrize(
    ("offset", "place"), [(15, "1 element past the end"), (-1, "1 element before the start"), (1038, "1024 elements")]
)
def test_a_store_outside_the_output(check, offset, place):
    def forward(x, w, y):
        right_forward(x, w, y)
        element(y, offset).value = 0

    with pytest.raises(AssertionError, match=f"wrote {place}.* of (output 0|a torch.float32 tensor of shape .3, 5.)"):
        check(forward)


def test_an_atomic_addition_past_a_gradient(check):
    def backward(d_y, x, w, d_x, d_w):
        right_backward(d_y, x, w, d_x, d_w)
        element(d_w, len(w)).value += 1e-6

    with pytest.raises(AssertionError, match="wrote 1 element past the end"):
        check(backward=backward)


@pytest.mark.parametrize("allocate", [torch.zeros_like, torch.clone, lambda x: x * 2, lambda x: x.T.contiguous()])
def test_a_copy_past_the_end_of_any_new_tensor(allocate):
    def doubled(x):
        source, y = x + 0, allocate(x)
        element(y, y.numel()).value = element(source, x.numel()).value
        return 2 * x

    with pytest.raises(AssertionError, match=r"wrote 1 element past the end of a torch\.float32 tensor"):
        check_backends(doubled, [torch.ones(2, 3)], reference=lambda x: 2 * x)


def test_a_load_past_an_input(check):
    def forward(x, w, y):
        right_forward(x, w, y)
        y += 0 * element(w, len(w)).value

    with pytest.raises(AssertionError, match=r"output 0 at \[0, 0\] is nan"):
        check(forward)


def test_a_backward_that_overwrites_its_cotangent(check):
    def backward(d_y, *rest):
        right_backward(d_y, *rest)
        element(d_y, 0).value = 0

    with pytest.raises(AssertionError, match="changed the cotangent of output 0"):
        check(backward=backward)


def test_a_backward_that_needs_every_cotangent():
    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        return 2 * x, 3 * x

    def kernel(d_a: Tensor | None, d_b: Tensor | None):
        return None if d_a is None or d_b is None else 2 * d_a + 3 * d_b

    op = hmops.define_op(
        planted.fresh_name(), forward, lambda d_a, d_b: 2 * d_a + 3 * d_b, lambda x: (x, x), outputs=["a", "b"]
    )
    op.register_vjp_kernel("planted")(kernel)
    with pytest.raises(AssertionError, match="with a cotangent for output 0 alone"):
        check_backends(op, [torch.ones(2)])


def test_guarded_tensors_behave_as_others_do():
    def function(x):
        grown = torch.zeros(1).resize_(x.shape)
        assert x.storage_offset() == grown.storage_offset() == x.data_ptr() % 64 == torch.empty(3).data_ptr() % 64 == 0
        return grown.copy_(x).as_strided([2], [1], 0)

    check_backends(function, [torch.ones(4)], reference=lambda x: x[:2])


NON_EMPTY = st.builds(lambda rows: (torch.ones(rows, 3), torch.ones(3)), st.integers(1, 4))


@pytest.mark.filterwarnings("ignore:.*falls back")
@pytest.mark.parametrize("reference", [None, planted.forward], ids=["alone", "with a reference"])
@pytest.mark.parametrize(
    ("direction", "options", "reason"),
    [
        ("forward", {"declines": lambda x: "needs 128 columns"}, "needs 128 columns"),
        ("backward", {"declines": lambda x: "needs 128 columns"}, "needs 128 columns"),
        ("forward", {"device": "cuda"}, "runs on cuda tensors"),
    ],
)
def test_a_kernel_that_never_ran(reference, direction, options, reason):
    op = planted.defined(kernel=planted.forward)
    if direction == "forward":
        op.register_kernel("planted", **options)(lambda x: x)
    else:
        op.register_vjp_kernel("planted", **options)(lambda d_y, w: (d_y, w))
    with pytest.raises(AssertionError, match=f"the planted kernel never ran.*{reason}"):
        check_op(op, NON_EMPTY, reference=reference, settings=BRIEFLY)
    check_op(op, NON_EMPTY, reference=planted.forward, may_decline=["planted"], settings=BRIEFLY)


def test_a_kernel_that_only_met_empty_tensors_never_ran():
    with pytest.raises(AssertionError, match="never ran"):
        check_op(planted.defined(kernel=lambda x: x), st.just((torch.ones(0, 3), torch.ones(3))), settings=BRIEFLY)


@pytest.mark.filterwarnings("ignore:.*falls back")
def test_a_kernel_may_decline_some_calls():
    op = planted.defined()
    op.register_kernel("planted", declines=lambda x: "too short" if x.shape[0] < 2 else None)(planted.forward)
    check_op(op, NON_EMPTY, order=1, transforms=(), settings=BRIEFLY)


def test_a_callable_with_no_float64_is_held_to_its_reference():
    def forward(x, w, y):
        assert x.dtype == torch.float32
        right_forward(x, w, y)

    op = autograd_function(forward, right_backward)
    check_op(op, planted.arguments(), reference=planted.forward, settings=BRIEFLY)
    with pytest.raises(AssertionError, match=r"Growth\.apply: backend auto: output 0"):
        check_op(op, NON_EMPTY, reference=lambda x, w: planted.forward(x, w) * 1.0001, settings=BRIEFLY)
    with pytest.raises(AssertionError, match=r"Growth\.apply: vmap raised"):
        check_op(op, NON_EMPTY, reference=planted.forward, transforms=["vmap"], settings=BRIEFLY)


def doubled_backward(d_y, *rest):
    right_backward(2 * d_y, *rest)


def test_a_custom_vjp_with_no_reference_is_held_to_finite_differences():
    check_op(custom_vjp(right_forward, right_backward), NON_EMPTY, settings=settings(BRIEFLY, max_examples=1))
    with pytest.raises(AssertionError, match=r"(?s)order 1, mode rev.*pass reference="):
        check_op(custom_vjp(right_forward, doubled_backward), NON_EMPTY, settings=BRIEFLY)


def test_a_custom_vjp_is_not_compared_with_itself_alone():
    with pytest.raises(ValueError, match="would be compared with itself"):
        check_backends(custom_vjp(right_forward, doubled_backward), planted.operands())


def test_a_built_in_ops_strategy_draws_for_another_callable():
    calls = strategies.sinkhorn(dtypes=[torch.float32], max_size=4)
    with pytest.raises(AssertionError, match="output 0"):
        check_op(lambda *a, **k: hmops.sinkhorn(*a, **k) + 1e-3, calls, reference=hmops.sinkhorn, settings=BRIEFLY)


@pytest.mark.parametrize(
    ("reference", "message"),
    [(lambda x: (x, x), "reference gives 2"), (lambda x: x[0], "has shape"), (lambda x: x.long(), "has dtype")],
)
def test_results_that_are_unlike_the_references(reference, message):
    with pytest.raises(AssertionError, match=message):
        check_backends(torch.neg, [torch.ones(2, 2)], reference=reference)


def test_a_backward_may_read_its_rounded_output():
    class Tanh(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(y := x.double().tanh().to(x.dtype))
            return y

        @staticmethod
        def backward(ctx, d_y):
            return (d_y * (1 - ctx.saved_tensors[0].double() ** 2)).to(d_y.dtype)

    (comparison,) = compare_backends(Tanh.apply, [torch.randn(4, 50).bfloat16()], reference=torch.tanh)
    assert not comparison.failed


def test_shrinking_costs_no_more_kernel_calls_than_check_backends_does():
    def calls_to_shrink(search):
        calls = itertools.count()

        def counted(function):
            return lambda *args: (next(calls), function(*args))[1]

        def kernel(x, w, y):
            counted(right_forward)(x[:, :4], w[:4], y[:, :4])

        op = filling_out(kernel, counted(right_backward))
        with pytest.raises(AssertionError, match=r"output 0 at \[0, 4\] is nan"):
            search(op, settings(BRIEFLY, max_examples=50, deadline=None, phases=[Phase.generate, Phase.shrink]))
        return next(calls)

    def plainly(op, options):
        options(given(planted.arguments())(lambda args: check_backends(op, args, variants=False) and None))()

    assert calls_to_shrink(lambda op, options: check_op(op, planted.arguments(), settings=options)) < 3 * (
        calls_to_shrink(plainly)
    )
