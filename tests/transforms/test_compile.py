import io
from functools import partial

import pytest
import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap

import hmops
from hmops.core.dispatch import backends
from hmops.core.dispatch.observers import observe
from hmops.testing._catalogue import RECORDS
from tests.conftest import EXHAUSTIVE
from tests.repeats import is_another_form, repeats
from tests.transforms.subject import Subject, pattern


def compiled(function, backend="aot_eager", **options):
    return torch.compile(function, backend=backend, fullgraph=True, **options)


def per_sample_gradients(op):
    return vmap(grad(op.loss, op.argnums))


def tangents(op):
    def program(*args):
        primals = args[: op.count]
        return jvp(lambda *xs: op.floats(*xs, *args[op.count :]), primals, tuple(pattern(x) for x in primals))

    return program


def dual_tangents(op):
    def program(*args):
        with forward_ad.dual_level():
            duals = [forward_ad.make_dual(x, pattern(x)) for x in args[: op.count]]
            return [forward_ad.unpack_dual(out).tangent for out in op.floats(*duals, *args[op.count :])]

    return program


def check_backward(op, function, args=None):
    op.check(lambda *xs: op.backward(function, xs), args, plain=lambda *xs: op.backward(op.call, xs))


def test_forward_and_backward(any_op):
    with observe((calls := []).append):
        check_backward(any_op, compiled(any_op.call))
    assert {call.backend for call in calls} == {backends.forced.name}


@repeats("opcheck and dynamic shapes, on every record", lambda traced_op: is_another_form(traced_op))
def test_forward_and_backward_with_inductor(traced_op):
    check_backward(traced_op, compiled(traced_op.call, "inductor"))


def test_dual_tensors_inside_a_graph(traced_differentiable_op):
    """Nothing requires a gradient, and the graph enters its dual level unknown to `forward_ad`."""
    op = traced_differentiable_op
    op.check(compiled(dual_tangents(op), "eager"), plain=dual_tangents(op))


@pytest.mark.parametrize("transform", [per_sample_gradients, tangents])
def test_transforms(traced_differentiable_op, transform):
    op = traced_differentiable_op
    args = op.stacked(2) if transform is per_sample_gradients else op.args()
    op.check(compiled(transform(op)), args, plain=transform(op))


@pytest.mark.parametrize("transform", [per_sample_gradients, tangents])
def test_transforms_with_inductor(transform):
    """All in one graph, since each costs a run of the C++ compiler. The two have both kinds of derivative rule."""
    few = "mega_gate", "grouped_matmul"
    ops = [Subject(record) for record in RECORDS if record.differentiable and (EXHAUSTIVE or record.name in few)]
    programs = [transform(op) for op in ops]
    operands = [op.stacked(2) if transform is per_sample_gradients else op.args() for op in ops]
    results = compiled(lambda: [f(*args) for f, args in zip(programs, operands, strict=True)], "inductor")()
    for op, program, args, result in zip(ops, programs, operands, results, strict=True):
        op.check(lambda *_, result=result: result, args, plain=program)


def test_token_counts_and_group_lists_change_without_a_recompile(traced_op):
    function = compiled(traced_op.call, dynamic=True)
    for seed, tokens in enumerate((17, 23, 40)):  # no other axis has the first size, or the two would be tied
        with torch.compiler.set_stance("fail_on_recompile" if seed else "default"):
            check_backward(traced_op, function, traced_op.args(tokens=tokens, seed=seed))


@repeats("opcheck and dynamic shapes, on every record", lambda traced_op: is_another_form(traced_op))
def test_each_operand_may_have_an_unbacked_token_count_of_its_own(traced_op):
    """As after a mask or an all-to-all. That they are equal is then asserted when the graph runs."""

    def program(keep, *args):
        def cut(arg):
            axis = next((axis for axis, size in enumerate(arg.shape) if size in (17, 34)), None)
            return arg if axis is None else arg.index_select(axis, keep.repeat(arg.shape[axis] // 17).nonzero()[:, 0])

        return traced_op.call(*map(cut, args))

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        function = partial(compiled(program), torch.ones(17, dtype=torch.bool))
        check_backward(traced_op, function, traced_op.args(tokens=17))


def test_unbacked_token_counts_that_differ_raise():
    def program(x, mask, *others):
        return hmops.mhc_post(x[mask[0]], *(other[mask[1]] for other in others), 1)

    operands = (
        torch.ones(3, 2),
        torch.tensor([[1, 1, 1], [1, 0, 1]]).bool(),
        *map(torch.ones, [(3, 2), (3, 1), (3, 1, 1)]),
    )
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True), pytest.raises(RuntimeError, match="Eq"):
        compiled(program)(*operands)


def test_an_unsaved_operand_may_have_an_unbacked_stride():
    def program(x, weight, mask):
        kept = mask.nonzero()[:, 0]
        return hmops.grouped_matmul(x[:, kept].contiguous(), weight[kept], None, torch.tensor([1, 2]), group_type=2)

    x = torch.ones(2, 3, requires_grad=True)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        compiled(program)(x, torch.ones(3, 4), torch.tensor([True, False, True])).sum().backward()
    assert x.grad.tolist() == [[4, 0, 4]] * 2


@repeats("opcheck and dynamic shapes, on every record", lambda traced_op: is_another_form(traced_op))
def test_export_save_load_and_backward(traced_op):
    class Module(torch.nn.Module):
        def forward(self, args):
            return traced_op.call(*args)

    first, other = traced_op.args(tokens=17), traced_op.args(tokens=23, seed=1)
    halves = 23 // 2 in traced_op.call(*other)[0].shape
    tokens = torch.export.Dim("tokens", min=4 if halves else None)  # torch takes every dynamic size to be at least 2
    sizes = {17: tokens, 34: 2 * tokens}
    varying = [{axis: sizes[size] for axis, size in enumerate(arg.shape) if size in sizes} for arg in first]
    exported = torch.export.export(Module(), (first,), dynamic_shapes=(tuple(varying),))
    torch.export.save(exported, stored := io.BytesIO())
    stored.seek(0)
    program = torch.export.load(stored)
    assert any(getattr(node.target, "namespace", "") == "hmops" for node in program.graph.nodes)
    check_backward(traced_op, lambda *args: program.module()(args), other)
    traced_op.check(lambda *args: exported.run_decompositions({}).module()(args), other, plain=traced_op.call)


def test_opcheck(traced_op):
    with observe((calls := []).append):
        traced_op.backward(traced_op.call, traced_op.args())
    for primitive, call in {call.primitive: call for call in calls}.items():
        is_forward = not primitive.vectors  # opcheck would ask a backward primitive for second derivatives
        args = [
            arg.detach().requires_grad_(is_forward and name in primitive.differentiable)
            if torch.is_tensor(arg)
            else arg
            for name, arg in zip(primitive.names, call.args, strict=True)
        ]
        assert set(torch.library.opcheck(primitive.op, args).values()) == {"SUCCESS"}
