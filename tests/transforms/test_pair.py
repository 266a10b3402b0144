"""`op.fwd` and `op.bwd`, on every built-in op."""

import functools

import pytest
import torch
from torch import Tensor
from torch.func import grad, vmap
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves, tree_map

import hmops
from hmops.core.dispatch.observers import observe
from hmops.core.primitive import registry
from hmops.core.signature import as_tuple
from hmops.testing._catalogue import RECORDS
from tests.transforms.subject import pattern

PURE = [name for name in hmops.primitives.__all__ if not name.endswith("_")]
each_op = pytest.mark.parametrize("op", [getattr(hmops.primitives, name) for name in PURE], ids=PURE)


@functools.cache
def arguments(op, seed=0):
    """Those of the op's first call in the catalogue."""
    with hmops.backend("reference"), observe((calls := []).append):
        for record in RECORDS:
            record.call(*record.args(seed=seed))
    return next(call.args for call in calls if call.primitive.op is op.primitive)


def cotangents_for(outputs):
    return tree_map(lambda out: pattern(out) if out.is_floating_point() else None, outputs)


def pulled_back(op, saved, outputs):
    """An absent input's gradient is None, which vmap could not return."""
    return tuple(gradient for gradient in op.bwd(saved, cotangents_for(outputs)) if gradient is not None)


def both_ways(op, *args):
    outputs, saved = op.fwd(*args)
    return outputs, pulled_back(op, saved, outputs)


def by_autograd(op, *args):
    primitive = registry[op.primitive.name()]
    args = dict(zip(primitive.names, args, strict=True))
    leaves = {name: args[name].detach().requires_grad_() for name in primitive.differentiable if args[name] is not None}
    outputs = op(**args | leaves)
    live = [out for out in as_tuple(outputs) if out.requires_grad]
    return outputs, torch.autograd.grad(live, list(leaves.values()), cotangents_for(live)) if live else ()


def test_every_primitive_is_public_under_its_name():
    names = [p.name for p in registry.values() if p.is_built_in and p.kind == "forward"]
    assert sorted(names) == hmops.primitives.__all__
    for name in names:
        assert getattr(hmops.primitives, name).primitive is getattr(torch.ops.hmops, name).default


@each_op
def test_the_pair_is_autograd_on_the_kernels(op):
    args = arguments(op)
    with observe((calls := []).append):
        found = both_ways(op, *args)
    assert {call.backend for call in calls} == {"cpu"}
    assert_close(found, by_autograd(op, *args), rtol=0, atol=0)
    assert_close(both_ways(op, *args), found, rtol=0, atol=0)


@each_op
def test_saved_crosses_from_one_vmap_to_another(op):
    samples = [arguments(op, seed) for seed in (0, 1)]
    stacked = [torch.stack(pair) if isinstance(pair[0], Tensor) else pair[0] for pair in zip(*samples, strict=True)]
    outputs, saved = vmap(op.fwd, tuple(0 if isinstance(arg, Tensor) else None for arg in stacked))(*stacked)
    assert all(isinstance(leaf, Tensor) and len(leaf) == 2 for leaf in tree_leaves(saved))
    gradients = vmap(functools.partial(pulled_back, op))(saved, outputs)
    for i, args in enumerate(samples):
        assert_close(tree_map(lambda leaf, i=i: leaf[i], (outputs, gradients)), both_ways(op, *args))


@each_op
def test_each_half_compiles(op):
    args, compiled = arguments(op), functools.partial(torch.compile, backend="aot_eager", fullgraph=True)
    outputs, saved = compiled(op.fwd)(*args)
    gradients = compiled(op.bwd)(saved, cotangents_for(outputs))
    assert_close((outputs, tuple(g for g in gradients if g is not None)), both_ways(op, *args))


def test_per_sample_gradients_by_the_pair_compile_as_one_graph():
    gate, bias = hmops.primitives.mega_gate, torch.zeros(5)

    def d_weight(hidden, weight):
        (_, weights, _, _), saved = gate.fwd(hidden, weight, bias, None, None, 2, 1.5, "sigmoid", True)
        return gate.bwd(saved, (None, 2 * weights, None, None))[1]

    def loss(hidden, weight):
        return gate(hidden, weight, bias, None, None, 2, 1.5, "sigmoid", True)[1].square().sum()

    args = torch.randn(3, 4, 6), torch.randn(5, 6)
    assert_close(torch.compile(vmap(d_weight, (0, None)), fullgraph=True)(*args), vmap(grad(loss, 1), (0, None))(*args))


def test_absent_inputs_and_cotangents():
    op = hmops.primitives.grouped_matmul
    y, saved = op.fwd(torch.ones(3, 2), torch.ones(1, 2, 4), None, torch.tensor([3]), 0)
    assert_close(op.bwd(saved, y), (torch.full((3, 2), 8.0), torch.full((1, 2, 4), 6.0), None))
    assert_close(op.bwd(saved, None), (torch.zeros(3, 2), torch.zeros(1, 2, 4), None))


def test_bwd_stays_on_the_backend_that_fwd_was_forced_onto():
    with hmops.backend("reference"):
        y, saved = hmops.primitives.swiglu.fwd(torch.ones(2, 4), None)
    with observe((calls := []).append):
        hmops.primitives.swiglu.bwd(saved, y)
    assert [call.backend for call in calls] == ["reference"]


@pytest.mark.parametrize("op", [hmops.primitives.swiglu, hmops.primitives.grouped_matmul], ids=repr)
def test_wrong_cotangents_or_saved_values_are_refused(op):
    y, saved = op.fwd(*arguments(op))
    with pytest.raises(ValueError, match="d_y has shape"):
        op.bwd(saved, y[1:])
    with pytest.raises(TypeError, match=r"cotangents are \(Tensor, Tensor\), expected 1"):
        op.bwd(saved, (y, y))
    with pytest.raises(TypeError, match=f"saved is from {op.primitive.name()}"):
        hmops.primitives.sinkhorn.bwd(saved, y)


def test_an_op_that_mutates_has_no_pair():
    with pytest.raises(TypeError, match="changes its first argument"):
        hmops.primitives.grouped_matmul_accumulate_.fwd()


def test_an_option_given_as_a_tensor_is_no_leaf():
    op, x = hmops.primitives.swiglu, torch.randn(3, 2, 4)
    y, saved = torch.vmap(op.fwd, (0, None))(x, torch.tensor(0.5))
    torch.testing.assert_close(torch.vmap(op.bwd)(saved, y), op.bwd(op.fwd(x, 0.5)[1], y))
