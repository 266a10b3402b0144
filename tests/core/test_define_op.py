"""define_op as a user meets it: another namespace, NumPy kernels, and rules that know nothing of batch axes."""

import itertools
from collections.abc import Sequence

import numpy as np
import pytest
import torch
from torch import Tensor
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import hmops
from hmops.core.dispatch.observers import observe

_numbers = itertools.count()


def fresh_name():
    return f"test_define::op{next(_numbers)}"


def like_x(x):
    return x


def centred_cube(x: Tensor, weight: Tensor, scale: float = 2.0) -> Tensor:
    return scale * (x - x.mean(0)) ** 3 * weight


def centred_cube_vjp(d_y, x, weight, scale):
    centred = x - x.mean(0)
    d_centred = 3 * scale * centred**2 * weight * d_y
    return d_centred - d_centred.mean(0), (scale * centred**3 * d_y).sum(0)


cube = hmops.define_op("test_define::cube", centred_cube, centred_cube_vjp, like_x)


@cube.register_kernel("numpy", device="cpu", declines=lambda x: "needs two rows" if x.shape[0] < 2 else None)
def cube_kernel(x, weight, scale):
    x = x.detach().numpy()
    return torch.from_numpy(scale * np.power(x - x.mean(0), 3) * weight.detach().numpy())


@cube.register_vjp_kernel("numpy", device="cpu")
def cube_vjp_kernel(out, d_y, x, weight, scale):
    for target, gradient in zip(out, centred_cube_vjp(d_y, x, weight, scale), strict=True):
        if target is not None:
            target.copy_(gradient)


def operands(*batch, dtype=torch.float64):
    return torch.randn(*batch, 4, 3, dtype=dtype), torch.randn(3, dtype=dtype)


TRANSFORMS = {
    "call": lambda f: f,
    "jacrev": lambda f: jacrev(f, (0, 1)),
    "jacfwd": lambda f: jacfwd(f, (0, 1)),
    "hessian": lambda f: hessian(f, (0, 1)),
    "reverse twice": lambda f: jacrev(jacrev(f), 1),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms_of_a_mapped_call_keep_samples_apart(name):
    # Small integers keep float32 exact, and only float32 goes to the kernels.
    args = torch.randint(-3, 4, (2, 4, 3)).float(), torch.randint(1, 4, (3,)).float()
    found, expected = (TRANSFORMS[name](vmap(f, (0, None)))(*args) for f in (cube, centred_cube))
    torch.testing.assert_close(found, expected)


def test_float64_goes_to_the_reference(recwarn):
    with observe((calls := []).append):
        grad(lambda x, weight: cube(x, weight).sum())(*operands())
    assert [call.backend for call in calls] == ["reference"] * 2
    assert not recwarn


def test_it_is_a_torch_op_that_compiles_and_runs_on_its_kernels():
    x, weight = operands(dtype=torch.float32)
    assert cube.primitive is torch.ops.test_define.cube.default
    with observe((calls := []).append):
        found = torch.compile(grad(lambda x: cube(x, weight, scale=3).sum()), backend="aot_eager", fullgraph=True)(x)
    torch.testing.assert_close(found, grad(lambda x: centred_cube(x, weight, 3).sum())(x))
    assert (calls[-1].primitive.name, calls[-1].backend) == ("cube_backward", "numpy")
    assert calls[-1].outputs[1] is None


def test_a_declined_call_falls_back_and_warns_once(recwarn):
    for width in (3, 5):
        x, weight = torch.randn(1, width), torch.randn(width)
        torch.testing.assert_close(cube(x, weight), centred_cube(x, weight))
    assert [str(warning.message) for warning in recwarn] == [
        "test_define::cube falls back to the slow reference: numpy needs two rows"
    ]


def test_wrong_arguments():
    x, weight = operands()
    for args, kwargs in [((x,), {}), ((x, weight), {"size": 1}), ((x, weight, 1.0), {"scale": 1.0})]:
        with pytest.raises(TypeError, match="cube takes x, weight, scale"):
            cube(*args, **kwargs)
    with pytest.raises(TypeError, match="cube: scale is a str, expected float"):
        cube(x, weight, "2")


def test_an_output_never_aliases_an_input():
    def identity(x: Tensor) -> Tensor:
        return x

    op = hmops.define_op(fresh_name(), identity, lambda d_y: d_y, like_x)
    x = torch.ones(3, requires_grad=True)
    op(x).mul_(2).sum().backward()
    assert (x.tolist(), x.grad.tolist()) == ([1, 1, 1], [2, 2, 2])


def test_options_of_every_type():
    def total(x: Tensor, dims: Sequence[int], dtype: torch.dtype, offset: int | None = None) -> Tensor:
        return x.sum(dims) + (offset or 0)

    def shapes(x, dims, dtype):
        return hmops.Spec([size for axis, size in enumerate(x.shape) if axis not in dims], dtype)

    op = hmops.define_op(fresh_name(), total, None, shapes)
    y = vmap(lambda x: op(x, (0, 2), torch.float16, offset=1))(torch.ones(5, 2, 3, 4, requires_grad=True))
    torch.testing.assert_close(y, torch.full((5, 3), 9, dtype=torch.float16))
    assert not y.requires_grad


def test_derivatives_follow_the_kernels_choice_on_a_tie():
    def largest(x: Tensor, *, index: Tensor | None = None):
        index = x.argmax(0, keepdim=True) if index is None else index
        return x.gather(0, index), index

    def largest_vjp(d_value, index, x):
        return torch.zeros_like(x).scatter(0, index, d_value)

    def shapes(x):
        return hmops.Spec((1,), x.dtype), hmops.Spec((1,), torch.int64)

    op = hmops.define_op(fresh_name(), largest, largest_vjp, shapes, outputs=("value", "index"))
    op.register_kernel("cpu")(lambda x: (x[-1:], torch.tensor([2])))
    for jacobian in (jacfwd, jacrev):
        assert jacobian(lambda x: op(x)[0])(torch.ones(3)).tolist() == [[0, 0, 1]]


def test_a_passthrough_is_no_copy_and_its_cotangent_reaches_the_kernel():
    def square(x: Tensor) -> Tensor:
        return x * x

    def square_vjp(d_y, d_same, x):
        return 2 * x * d_y + d_same

    op = hmops.define_op(fresh_name(), square, square_vjp, like_x, passthrough={"same": "x"}, rows=["x"])
    x = torch.randn(2, 3, requires_grad=True)
    y, same = op(x)
    with observe((calls := []).append):
        (y + 5 * same).sum().backward()
    assert same.data_ptr() == x.data_ptr()
    torch.testing.assert_close(calls[0].outputs[0], 2 * x + 5)
    torch.testing.assert_close(jvp(op, (x,), (torch.ones_like(x),))[1], (2 * x, torch.ones_like(x)))


def test_mapping_only_rows_is_one_kernel_call():
    def scaled(x: Tensor, weight: Tensor) -> Tensor:
        return x * weight

    op = hmops.define_op(fresh_name(), scaled, None, like_x, rows=["x"])
    seen = []
    op.register_kernel("cpu")(lambda x, weight: seen.append(tuple(x.shape)) or x * weight)
    vmap(vmap(op, (0, None)), (0, None))(torch.ones(2, 3, 4, 5), torch.ones(5))
    assert seen == [(24, 5)]


def sine(x: Tensor) -> Tensor:
    return x.sin()


def sine_and_cosine(x: Tensor):
    return x.sin(), x.cos()


@pytest.mark.parametrize(
    ("forward", "vjp", "options", "complaint"),
    [
        (lambda x: x, None, {}, "annotate x as Tensor"),
        (sine, lambda dy, x: dy, {}, "asks for dy; it may ask for d_y"),
        (sine, lambda x: x, {}, "must take the cotangent d_y"),
        (sine, None, {"rows": ["z"]}, "z is not a tensor parameter"),
        (sine, None, {"rows": "x"}, "expected a list of names"),
        (sine, None, {"jvp": lambda d_x: d_x}, "jvp needs a vjp"),
        (sine, None, {"outputs": ["out"]}, "out is reserved"),
        (sine_and_cosine, lambda d_y, cos: d_y * cos, {"residuals": ["cos"]}, "stale in second derivatives"),
    ],
)
def test_a_faulty_definition_is_refused(forward, vjp, options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        hmops.define_op(fresh_name(), forward, vjp, like_x, **options)


def test_a_float_output_without_a_cotangent_is_refused():
    op = hmops.define_op(fresh_name(), sine_and_cosine, lambda d_s: d_s, lambda x: (x, x), outputs=["s", "c"])
    with pytest.raises(TypeError, match="must take the cotangent d_c"):
        op(torch.ones(2))


def test_a_kernel_that_disagrees_with_the_shape_rule_is_caught():
    op = hmops.define_op(fresh_name(), sine, None, like_x)
    op.register_kernel("cpu")(lambda x: x[:1])
    with pytest.raises(RuntimeError, match=r"cpu kernel gave y as torch.float32 \[1\], but the shape rule says"):
        op(torch.ones(2))


def test_dynamo_stays_out_of_kernels_that_run_eagerly_in_a_compiled_region():
    graphs = []

    @torch.compiler.disable(recursive=False)
    def untraced(x, weight):
        return cube.primitive(x, weight, 2.0)

    def count(graph, _):
        graphs.append(graph)
        return graph

    x, weight = operands()
    for mode in (torch.enable_grad, torch.inference_mode):
        with mode():
            found = torch.compile(lambda x, weight: untraced(x, weight), backend=count)(x, weight)
        torch.testing.assert_close(found, centred_cube(x, weight))
    assert graphs == []


def test_complex_derivatives_are_refused_rather_than_dropped():
    op = hmops.define_op(fresh_name(), sine, lambda d_y, x: d_y * x.cos().conj(), like_x)
    with pytest.raises(TypeError, match="is complex"):
        op(torch.ones(2, dtype=torch.complex64))


def test_a_shape_rule_must_give_specs():
    with pytest.raises(TypeError, match=r"expected a hmops\.Spec"):
        hmops.define_op(fresh_name(), sine, None, lambda x: x.shape)(torch.ones(2))


@pytest.mark.parametrize("layout", [torch.sparse_coo, torch.sparse_csr], ids=str)
def test_an_operand_may_be_sparse(layout):
    def product(matrix: Tensor, x: Tensor) -> Tensor:
        return matrix @ x

    op = hmops.define_op(fresh_name(), product, lambda d_y, matrix: matrix.t() @ d_y, like_x, differentiable=["x"])
    op.register_kernel("sparse_product")(lambda matrix, x, out: out.y.copy_(matrix @ x))
    x = torch.randn(3, 2)
    torch.testing.assert_close(op((2 * torch.eye(3)).to_sparse(layout=layout), x), 2 * x)


@pytest.mark.parametrize("requires_grad", [False, True])
def test_a_rule_cannot_leave_gradients_off(requires_grad):
    def careless(x: Tensor) -> Tensor:
        torch.set_grad_enabled(False)
        return x + 1

    with torch.enable_grad():
        hmops.define_op(fresh_name(), careless, lambda d_y: d_y, like_x)(torch.ones(2, requires_grad=requires_grad))
        assert torch.is_grad_enabled()
