"""A derivative is right or raises. It is never a silent zero."""

import pytest
import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from torch.utils.dlpack import from_dlpack, to_dlpack

import hmops
from tests.core.test_define_op import fresh_name, like_x


@torch.library.custom_op("test_lost::cube", mutates_args=())
def opaque_cube(x: Tensor) -> Tensor:
    return x**3


@torch.library.custom_op("test_lost::cube_vjp", mutates_args=())
def opaque_cube_vjp(d_y: Tensor, x: Tensor) -> Tensor:
    return 3 * x * x * d_y


def over_custom_ops(x: Tensor) -> Tensor:
    return opaque_cube(x)


def over_numpy(x: Tensor) -> Tensor:
    return torch.from_numpy(x.detach().numpy() ** 3)


def numpy_vjp(d_y, x):
    return torch.from_numpy(3 * x.detach().numpy() ** 2 * d_y.detach().numpy())


def with_dual_tensors(function, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, x))).tangent


def through_cpp(x):
    """As an extension would, it reads the memory where no torch function mode can see."""
    return from_dlpack(to_dlpack(x.detach()))


def over_cpp(x: Tensor) -> Tensor:
    return through_cpp(x) ** 3


def detached(x: Tensor) -> Tensor:
    return x.detach() ** 3


RULES = {
    "custom ops": (over_custom_ops, lambda d_y, x: opaque_cube_vjp(d_y, x)),
    "numpy": (over_numpy, numpy_vjp),
    "c++": (over_cpp, lambda d_y, x: 3 * through_cpp(x) ** 2 * through_cpp(d_y)),
    "detach": (detached, lambda d_y, x: 3 * x.detach() ** 2 * d_y),
}
DERIVATIVES = {
    "jvp": lambda f, x: jvp(f, (x,), (x,))[1],
    "dual tensors": with_dual_tensors,
    "jacfwd": lambda f, x: jacfwd(f)(x),
    "hessian": lambda f, x: hessian(f)(x),
    "reverse twice": lambda f, x: jacrev(grad(f))(x),
    "double backward": torch.autograd.functional.hessian,
}


@pytest.mark.parametrize("rules", RULES)
@pytest.mark.parametrize("name", DERIVATIVES)
def test_differentiating_an_opaque_rule_raises(rules, name):
    op, x = hmops.define_op(fresh_name(), *RULES[rules], like_x), torch.randn(3)
    assert_close(grad(lambda x: op(x).sum())(x), 3 * x * x)
    with pytest.raises(NotImplementedError, match="passes on no"):
        DERIVATIVES[name](lambda x: op(x).sum(), x)


@pytest.mark.parametrize("name", DERIVATIVES)
def test_opaque_rules_do_beside_a_jvp_and_an_hvp(name):
    rules = {"jvp": lambda vjp, d_x: vjp(d_y=d_x), "hvp": lambda t_x, d_y, x: 6 * x * t_x * d_y}
    op, x = hmops.define_op(fresh_name(), *RULES["custom ops"], like_x, **rules), torch.randn(3)
    assert_close(DERIVATIVES[name](lambda x: op(x).sum(), x), DERIVATIVES[name](lambda x: (x**3).sum(), x))


@pytest.mark.parametrize("name", DERIVATIVES)
def test_a_rule_may_detach_a_part(name):
    def normalise(x: Tensor) -> Tensor:
        weights = (x - x.max().detach()).exp()
        return weights / weights.sum()

    op = hmops.define_op(fresh_name(), normalise, lambda d_y, x: (y := normalise(x)) * (d_y - y @ d_y), like_x)
    x, derivative = torch.randn(3), DERIVATIVES[name]
    assert_close(derivative(lambda x: op(x)[0], x), derivative(lambda x: x.softmax(0)[0], x))


def test_double_backward_through_a_rule_under_no_grad_raises():
    op = hmops.define_op(fresh_name(), detached, torch.no_grad()(lambda d_y, x: 3 * x * x * d_y), like_x)
    with pytest.raises(NotImplementedError, match="no_grad"):
        torch.autograd.functional.hessian(lambda x: op(x).sum(), torch.randn(3))


@pytest.mark.parametrize("maker", ["define_op", "custom_vjp"])
@pytest.mark.parametrize("starts_frozen", [False, True])
def test_a_parameter_that_a_rule_closes_over_raises(maker, starts_frozen):
    weight, x = torch.nn.Parameter(torch.randn(3), requires_grad=not starts_frozen), torch.randn(3)

    def forward(x: Tensor) -> Tensor:
        return x * weight

    def fwd(x: Tensor):
        return x * weight, ()

    if maker == "define_op":
        op = hmops.define_op(fresh_name(), forward, lambda d_y: d_y * weight, like_x)
    else:
        op = hmops.custom_vjp(fresh_name(), fwd, lambda _, d_y: (d_y * weight,))
    if starts_frozen:
        assert_close(grad(lambda x: op(x).sum())(x), weight)
    weight.requires_grad_()
    with pytest.raises(RuntimeError, match=r"closes over a Parameter of shape \[3\]"):
        op(x)


@pytest.mark.parametrize("use", [lambda saved: saved, lambda saved: tree_map(torch.clone, saved)])
def test_an_input_changed_between_fwd_and_bwd_raises(use):
    x = torch.randn(2, 4)
    y, saved = hmops.primitives.swiglu.fwd(x, None)
    x[0].mul_(2)
    with pytest.raises(RuntimeError, match="x has been modified by an inplace operation"):
        hmops.primitives.swiglu.bwd(use(saved), y)


def test_a_kernel_that_changes_its_cotangent_raises():
    """The other term of the sum has the same cotangent."""
    op = hmops.define_op(fresh_name(), *RULES["custom ops"], like_x)
    op.register_vjp_kernel("in_place")(lambda d_y, x: d_y.mul_(3 * x * x))
    x = torch.randn(3, requires_grad=True)
    with pytest.raises(RuntimeError, match="changed d_y in place"):
        (2 * x + op(x)).square().sum().backward()
