import functorch
import pytest
import torch
from torch.autograd import forward_ad
from torch.func import functionalize, grad, hessian, jacfwd, jacrev, jvp, vjp

from tests.conftest import EXHAUSTIVE
from tests.repeats import repeats
from tests.transforms.subject import pattern


def closed_over(op, args):
    return lambda *varied: op.floats(*varied, *args[op.count :]), args[: op.count]


@pytest.mark.hands_kernels_something_new
def test_backward(any_op):
    any_op.check(lambda *args: any_op.backward(any_op.call, args))


def test_backward_through_one_output_to_one_input(op):
    def program(*args):
        leaf = args[op.count - 1].detach().requires_grad_()
        out = op.floats(*args[: op.count - 1], leaf, *args[op.count :])[0]
        return torch.autograd.grad(out.sum(), leaf)  # the cotangent has stride 0

    op.check(program)


def test_outputs_may_be_changed_in_place(op):
    op.check(lambda *args: op.backward(lambda *leaves: [op.floats(*leaves)[0].mul_(2)], args))


def test_grad(op):
    op.check(grad(op.loss, op.argnums))


def test_vjp(op):
    def program(*args):
        function, primals = closed_over(op, args)
        outputs, pull_back = vjp(function, *primals)
        return outputs, pull_back(tuple(map(pattern, outputs)))

    op.check(program)


@pytest.mark.hands_kernels_something_new
def test_jvp(op):
    def program(*args):
        function, primals = closed_over(op, args)
        return jvp(function, primals, tuple(map(pattern, primals)))

    op.check(program)


def test_jvp_of_one_input(op):
    def program(*args):
        last = op.count - 1
        return jvp(lambda x: op.floats(*args[:last], x, *args[op.count :]), (args[last],), (pattern(args[last]),))

    op.check(program)


def test_dual_tensors(op):
    def program(*args):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x, pattern(x)) for x in args[: op.count]]
            return [tuple(forward_ad.unpack_dual(out)) for out in op.floats(*duals, *args[op.count :])]

    op.check(program)


TOWERS = {
    "jacrev": jacrev,
    "jacfwd": jacfwd,
    "hessian": hessian,
    "jacrev-jacrev": lambda f: jacrev(jacrev(f)),
    "jacrev-jacfwd": lambda f: jacrev(jacfwd(f)),
    "jacfwd-jacfwd": lambda f: jacfwd(jacfwd(f)),
    "third-reverse": lambda f: jacrev(jacrev(grad(lambda t: f(t)[0]))),
    "third-mixed": lambda f: jacfwd(hessian(lambda t: f(t)[0])),
}


@pytest.mark.parametrize("tower", TOWERS)
@repeats("the same rules on the C++ backend", lambda target: target.backend == "reference")
def test_jacobians(op, tower):
    def program(*args):
        curve, origin = op.along(args)
        return TOWERS[tower](curve)(origin)

    op.check(program, tolerance=2e-4)  # each entry sums a few hundred terms of either sign


def test_functionalize(any_op):
    any_op.check(functionalize(any_op.call), plain=any_op.call)


def test_grad_of_functionalize(op):
    op.check(grad(functionalize(op.loss), op.argnums), plain=grad(op.loss, op.argnums))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@repeats("the same rules on the C++ backend", lambda target: target.backend == "reference")
def test_functorch_names(op):
    def program(*args):
        gradient = functorch.grad(op.loss, op.argnums)
        curve, origin = op.along([arg[0] for arg in args])
        return functorch.vmap(gradient)(*args), functorch.jacfwd(curve)(origin)

    op.check(program, op.stacked(2), tolerance=2e-4)


def test_gradcheck_and_gradgradcheck(float64_op):
    function, primals = closed_over(float64_op, float64_op.leaves(float64_op.args(torch.float64, tokens=5)))
    assert torch.autograd.gradcheck(
        function, primals, check_forward_ad=True, check_batched_grad=True, fast_mode=not EXHAUSTIVE
    )
    assert torch.autograd.gradgradcheck(function, primals, check_fwd_over_rev=True, fast_mode=True)
