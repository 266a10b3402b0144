"""custom_vjp over kernels that no transform can see into."""

import copy
import io
import pickle

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.func import grad, hessian, jacrev, jvp, vmap
from torch.testing import assert_close

import hmops
from hmops import Spec
from tests.core.test_define_op import fresh_name


def plain(x, weight, cap=2.0):
    return cap * torch.tanh(x * weight / cap)


def numpy_fwd(x: Tensor, weight: Tensor, cap: float = 2.0):
    t = torch.from_numpy(np.tanh(x.numpy(force=True) * weight.numpy(force=True) / cap))
    return cap * t, {"operands": (x, weight), "t": t}


def numpy_bwd(saved, d_y):
    x, weight = (tensor.numpy(force=True) for tensor in saved["operands"])
    d_product = d_y.numpy(force=True) * (1 - saved["t"].numpy(force=True) ** 2)
    return torch.from_numpy(d_product * weight), torch.from_numpy(d_product * x)


def numpy_shapes(x, weight):
    return Spec(x.shape, x.dtype), {"operands": (x, weight), "t": Spec(x.shape, x.dtype)}


@torch.library.custom_op("test_custom::forward", mutates_args=())
def opaque_forward(x: Tensor, weight: Tensor, cap: float) -> Tensor:
    return plain(x, weight, cap)


opaque_forward.register_fake(lambda x, weight, cap: torch.empty_like(x))


def custom_op_fwd(x: Tensor, weight: Tensor, cap: float = 2.0):
    y = opaque_forward(x, weight, cap)
    return y, (x, weight, y, cap)


def custom_op_bwd(saved, d_y):
    x, weight, y, cap = saved
    return numpy_bwd({"operands": (x, weight), "t": y / cap}, d_y)


OPS = {
    "shapes": hmops.custom_vjp("test_custom::shapes", numpy_fwd, numpy_bwd, shapes=numpy_shapes),
    "output shape only": hmops.custom_vjp("test_custom::rerun", numpy_fwd, numpy_bwd, shapes=lambda x: x),
    "fake tensors": hmops.custom_vjp("test_custom::fake", custom_op_fwd, custom_op_bwd),
}
each_op = pytest.mark.parametrize("op", OPS.values(), ids=OPS)


def operands():
    return torch.randn(3, 4).T, torch.randn(4, 3)


def gradients(function):
    return grad(lambda x, weight: function(x, weight, 3.0).square().sum(), (0, 1))


def backward(function, *args):
    args = [arg.detach().requires_grad_() for arg in args]
    return torch.autograd.grad(function(*args).square().sum(), args)


TRANSFORMS = {
    "call": lambda f: f,
    "autograd": lambda f: lambda *args: backward(f, *args),
    "jacrev": lambda f: jacrev(f, (0, 1)),
    "vmap of grad": lambda f: vmap(gradients(f)),
    "grad of vmap": lambda f: gradients(vmap(f, (0, 0, None))),
}


@each_op
@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(op, name):
    args = operands()
    assert_close(TRANSFORMS[name](op)(*args), TRANSFORMS[name](plain)(*args))


@each_op
def test_fwd_and_bwd(op):
    args = operands()
    y, saved = op.fwd(*args)
    assert_close(op.bwd(saved, 2 * y), backward(plain, *args))


@pytest.mark.parametrize("op", [OPS["shapes"], OPS["fake tensors"]], ids=repr)
def test_one_graph_takes_every_size(op):
    compiled = torch.compile(lambda x, weight: op(x, weight), backend="aot_eager", fullgraph=True, dynamic=True)
    for rows in (3, 6):
        args = torch.randn(rows, 4), torch.randn(rows, 4)
        with torch.compiler.set_stance("default" if rows == 3 else "fail_on_recompile"):
            assert_close(backward(compiled, *args), backward(plain, *args))


def test_an_exported_program_is_stored_and_trains():
    class Model(torch.nn.Module):
        def forward(self, x, weight):
            return OPS["shapes"](x, weight)

    args, file = operands(), io.BytesIO()
    torch.export.save(torch.export.export(Model(), args), file)
    assert_close(backward(torch.export.load(file).module(), *args), backward(plain, *args))


@each_op
@pytest.mark.parametrize(
    "derivative",
    [
        lambda f, x: jvp(f, (x,), (x,)),
        lambda f, x: hessian(f)(x),
        lambda f, x: jacrev(grad(f))(x),
        lambda f, x: torch.autograd.functional.hessian(f, x),
        lambda f, x: torch.autograd.functional.jvp(f, x, x),
    ],
)
def test_a_derivative_that_the_pair_cannot_give_raises(op, derivative):
    x, weight = operands()
    with pytest.raises(NotImplementedError, match="was made by custom_vjp"):
        derivative(lambda x: op(x, weight).sum(), x.contiguous())


def test_several_outputs_an_index_and_an_absent_input():
    def fwd(x: Tensor, shift: Tensor | None = None):
        best, index = (x if shift is None else x + shift).max(-1, keepdim=True)
        return (best, index, x.sum(-1, keepdim=True)), (index, x.shape, shift is not None)

    def bwd(saved, cotangents):
        (index, shape, is_shifted), (d_best, d_index, d_sum) = saved, cotangents
        assert d_index is None
        d_shifted = d_best.new_zeros(shape).scatter(-1, index, d_best)
        return d_shifted + d_sum, d_shifted if is_shifted else None

    op, (x, shift) = hmops.custom_vjp(fresh_name(), fwd, bwd), operands()
    assert_close(op(x), fwd(x)[0])
    assert_close(backward(lambda x: op(x)[2], x), backward(lambda x: fwd(x)[0][2], x))
    assert_close(backward(lambda *args: op(*args)[0], x, shift), backward(lambda *args: fwd(*args)[0][0], x, shift))


def test_only_what_fwd_saves_is_kept():
    def fwd(x: Tensor):
        return (y := x.exp()), y

    op, x = hmops.custom_vjp(fresh_name(), fwd, lambda y, d_y: (d_y * y,)), torch.randn(64, requires_grad=True)
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        y = op(x)
    assert [tensor.data_ptr() for tensor in kept if tensor.untyped_storage().nbytes() > 4] == [y.data_ptr()]


@pytest.mark.parametrize("maker", ["custom_vjp", "register_vjp_kernel"])
@pytest.mark.parametrize(("takes_samples", "shapes"), [(False, [(3,)] * 4), (True, [(4, 3)])])
def test_takes_samples_makes_one_launch(maker, takes_samples, shapes):
    def sine(x: Tensor) -> Tensor:
        return x.sin()

    def fwd(x: Tensor):
        return x.sin(), x

    def kernel(x, d_y):
        launches.append(d_y.shape)
        return (d_y * x.cos(),)

    if maker == "custom_vjp":
        op = hmops.custom_vjp(fresh_name(), fwd, kernel, takes_samples=takes_samples)
    else:
        op = hmops.define_op(fresh_name(), sine, lambda d_y, x: d_y * x.cos(), lambda x: x)
        op.register_vjp_kernel("mine", takes_samples=takes_samples)(kernel)
    launches, x = [], torch.randn(4, 3)
    assert_close(vmap(grad(lambda row: op(row).sum()))(x), x.cos())
    assert launches == shapes


@pytest.mark.parametrize(
    ("bwd", "shapes", "message"),
    [
        (numpy_bwd, None, "give custom_vjp its `shapes`"),
        (numpy_bwd, lambda x: (Spec(x.shape, x.dtype), (x,)), "fwd saved .* expected"),
        (numpy_bwd, lambda x: Spec((5,), x.dtype), "but the shape rule says"),
        (lambda saved, d_y: d_y, numpy_shapes, "bwd gave 1 gradients"),
        (lambda saved, d_y: (d_y.T, None), numpy_shapes, r"gave d_x as torch.float32 \[3, 4\]"),
    ],
)
def test_a_slip_is_reported(bwd, shapes, message):
    with pytest.raises((TypeError, RuntimeError), match=message):
        backward(hmops.custom_vjp(fresh_name(), numpy_fwd, bwd, shapes=shapes), *operands())


def test_a_random_forward_is_saved_and_never_run_again():
    def dropout(x: Tensor):
        keep = torch.rand_like(x) > 0.5
        return x * keep, keep

    def bwd(keep, d_y):
        return (d_y * keep,)

    x = torch.ones(64, requires_grad=True)
    y = hmops.custom_vjp(fresh_name(), dropout, bwd)(x)
    assert_close(torch.autograd.grad(y.sum(), x)[0], y)
    with pytest.raises(RuntimeError, match="fwd draws random numbers"):
        hmops.custom_vjp(fresh_name(), dropout, bwd, shapes=lambda x: x)(x)


def test_the_pair_is_its_only_backend():
    args = operands()
    with hmops.backend("cpu"):
        assert_close(backward(OPS["shapes"], *args), backward(plain, *args))
    with pytest.raises(TypeError, match="runs only its fwd and bwd"):
        OPS["shapes"].register_kernel("mine")


def test_a_random_forward_is_not_compiled():
    """The compiler takes two calls with the same arguments for one."""

    def noisy(x: Tensor):
        return x + torch.rand_like(x), ()

    op, x = hmops.custom_vjp(fresh_name(), noisy, lambda _, d_y: (d_y,)), torch.ones(8, requires_grad=True)
    assert (op(x) != op(x)).any()
    with pytest.raises(RuntimeError, match="fwd draws random numbers"):
        torch.compile(lambda x: op(x) - op(x), backend="aot_eager")(x)


def sine_fwd(x: Tensor):
    return x.sin(), x.cos()


def doubling_fwd(x: Tensor):
    return x.mul_(2).sin(), x


def one_in_a_tuple(x: Tensor):
    return (x.sin(),), x.cos()


def starred(*tensors: Tensor):
    return tensors[0], ()


def by_autograd(x, d_y):
    with torch.enable_grad():
        return torch.autograd.grad(x.requires_grad_().sin(), x, d_y)


@pytest.mark.parametrize(
    ("fwd", "bwd", "message"),
    [
        (doubling_fwd, lambda x, d_y: (2 * d_y * x.cos(),), "changed x in place"),
        (sine_fwd, lambda cos, d_y: (d_y.mul_(cos),), "changed d_y0 in place"),
        (sine_fwd, lambda cos, d_y: (cos.mul_(d_y),), "changed saved0 in place"),
        (one_in_a_tuple, lambda cos, cotangents: (cotangents[0] * cos,), "a single output bare"),
        (sine_fwd, lambda cos, d_y: ((d_y * cos).numpy(),), "gave d_x as ndarray"),
        (sine_fwd, by_autograd, "Use torch.func.vjp"),
        (starred, None, "tensors cannot be starred"),
    ],
)
def test_a_pair_that_breaks_the_rules_is_told_how(fwd, bwd, message):
    for x in operands():
        with pytest.raises((TypeError, RuntimeError), match=message):
            backward(hmops.custom_vjp(fresh_name(), fwd, bwd), x)


def test_fwd_sees_the_same_tensors_under_every_transform():
    def fwd(x: Tensor, fill: float = float("nan")):
        assert not x.requires_grad
        return x.sin(), (x, fill)

    op, x = hmops.custom_vjp(fresh_name(), fwd, lambda saved, d_y: (d_y * saved[0].cos(),)), torch.randn(3)
    assert_close(backward(op, x), backward(torch.sin, x))


def test_an_integer_argument_may_be_a_dynamic_size():
    def fwd(x: Tensor, length: int):
        return x / length, length

    op = hmops.custom_vjp(fresh_name(), fwd, lambda length, d_y: (d_y / length,))
    compiled = torch.compile(lambda x: op(x, len(x)), backend="aot_eager", fullgraph=True, dynamic=True)
    for x in (torch.randn(3), torch.randn(5)):
        with torch.compiler.set_stance("default" if len(x) == 3 else "fail_on_recompile"):
            assert_close(backward(compiled, x), backward(lambda x: x / len(x), x))


@pytest.mark.parametrize("op", [OPS["shapes"], hmops.primitives.swiglu], ids=repr)
def test_a_model_that_holds_an_op_is_pickled_and_copied(op):
    model = torch.nn.Module()
    model.op = op
    assert pickle.loads(pickle.dumps(model)).op is op
    assert copy.deepcopy(model).op is op
    with pytest.raises(RuntimeError, match="Import the module that defines it"):
        pickle.loads(pickle.dumps(model).replace(b"::s", b"::z"))
