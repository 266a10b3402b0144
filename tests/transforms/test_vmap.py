import pytest
import torch
from torch.func import grad, jvp, vmap

from hmops.core.dispatch import backends
from hmops.core.dispatch.observers import observe
from tests.transforms.subject import pattern


def only(op, mapped, size=3):
    """Arguments of which those in `mapped` have a leading axis, and the in_dims that say so."""
    pairs = list(enumerate(zip(op.stacked(size), op.args(), strict=True)))
    return [many if i in mapped else one for i, (many, one) in pairs], tuple(
        0 if i in mapped else None for i, _ in pairs
    )


def test_every_argument(any_op):
    any_op.check(vmap(any_op.call), any_op.stacked(3))


def test_each_argument_on_its_last_axis(any_op):
    for position in range(len(any_op.args())):
        args, in_dims = only(any_op, {position}, size=2)
        args[position] = args[position].movedim(0, -1)
        any_op.check(vmap(any_op.call, tuple(dim if dim is None else -1 for dim in in_dims)), args)


def test_nested_over_different_arguments(any_op):
    inner_args, inner = only(any_op, range(1, 99), size=2)
    args = [any_op.stacked(3, 2)[0], *inner_args[1:]]
    outer = (0, *[None] * (len(args) - 1))
    any_op.check(vmap(vmap(any_op.call, (0, *inner[1:])), outer), args)
    any_op.check(vmap(vmap(any_op.call, outer)), [args[0].transpose(0, 1), *args[1:]])


@pytest.mark.hands_kernels_something_new
def test_empty_batch(any_op):
    found = vmap(any_op.call)(*any_op.stacked(0))
    assert [(out.shape, out.dtype) for out in found] == [
        ((0, *out.shape), out.dtype) for out in any_op.call(*any_op.args())
    ]


def test_an_empty_batch_of_cotangents_after_an_eager_forward(op):
    first, *rest = op.args()
    leaf = first.detach().requires_grad_()
    out = op.floats(leaf, *rest)[0]
    found = vmap(lambda cotangent: torch.autograd.grad(out, leaf, cotangent)[0])(out.new_empty(0, *out.shape))
    assert found.shape == (0, *leaf.shape)


def test_gradients_of_an_empty_batch(op):
    found = vmap(grad(op.loss, op.argnums))(*op.stacked(0))
    assert [gradient.shape for gradient in found] == [(0, *arg.shape) for arg in op.args()[: op.count]]


def test_per_sample_gradients_of_shared_weights(op):
    args, in_dims = only(op, {0})
    op.check(vmap(grad(op.loss, op.argnums), in_dims), args)


def test_gradients_of_an_ensemble(op):
    op.check(vmap(grad(op.loss, op.argnums)), op.stacked(2))


def test_grad_of_vmap(op):
    for mapped in ({0}, {op.count - 1}):
        args, in_dims = only(op, mapped, size=2)
        op.check(grad(lambda *xs, in_dims=in_dims: vmap(op.loss, in_dims)(*xs).square().sum(), op.argnums), args)


def test_backward_through_vmap(op):
    op.check(lambda *args: op.backward(vmap(op.call), args), op.stacked(2))


def test_jvp_of_vmap(op):
    def program(*args):
        primals = args[: op.count]
        return jvp(lambda *xs: vmap(op.floats)(*xs, *args[op.count :]), primals, tuple(map(pattern, primals)))

    op.check(program, op.stacked(2))


def test_first_order_and_vmap_stay_on_the_kernels(op, monkeypatch):
    """Neither an opaque nor a differentiated reference may run in their place."""
    monkeypatch.setattr("hmops.core.autodiff.reference.run_reference", None)
    args, in_dims = only(op, {0}, size=2)
    programs = [
        lambda: op.backward(op.call, op.args()),
        lambda: grad(op.loss, op.argnums)(*op.args()),
        lambda: vmap(grad(op.loss, op.argnums), in_dims)(*args),
        lambda: grad(lambda *xs: vmap(op.loss, in_dims)(*xs).sum(), op.argnums)(*args),
    ]
    with observe((forward := []).append):
        op.call(*op.args())
    for program in programs:
        with observe((calls := []).append):
            program()
        assert len(calls) > len(forward)
        assert {call.backend for call in calls} == {backends.forced.name}
