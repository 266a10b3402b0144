from functools import partial

import pytest
import torch
from torch.func import hessian, jacfwd, jacrev
from torch.utils.checkpoint import checkpoint

from tests.transforms.subject import assert_agrees


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(op, reentrant):
    recomputed = partial(checkpoint, op.call, use_reentrant=reentrant)
    op.check(lambda *args: op.backward(recomputed, args), plain=lambda *args: op.backward(op.call, args))


def test_autocast(any_op):
    """Only matmuls follow it."""
    args = any_op.args()
    with torch.autocast(args[0].device.type, torch.float16):
        outputs, gradients = any_op.backward(any_op.call, args)
    follows = any_op.record.follows_autocast
    expected = any_op.backward(any_op.call, args)
    assert [out.dtype for out in outputs] == [torch.float16 if follows else out.dtype for out in expected[0]]
    assert [gradient.dtype for gradient in gradients] == [torch.float32] * any_op.count
    assert_agrees((outputs, gradients), expected, 1e-2 if follows else 0)


@pytest.mark.parametrize("transform", [jacfwd, hessian, lambda f: jacrev(jacrev(f))], ids=["fwd", "hessian", "rev-rev"])
def test_differentiated_references_ignore_autocast(traced_differentiable_op, transform):
    op = traced_differentiable_op
    curve, origin = op.along(op.args())
    with torch.autocast("cpu", torch.float16):
        found = transform(curve)(origin)
    follows = op.record.follows_autocast
    assert_agrees(found, transform(curve)(origin), 1e-2 if follows else 0)


@pytest.mark.parametrize("mode", [torch.inference_mode, torch.no_grad])
def test_without_gradients(any_op, mode):
    any_op.check(mode()(any_op.call))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_meta_tensors(traced_op, dtype):
    def described(args):
        outputs, gradients = traced_op.backward(traced_op.call, args)
        return [(t.shape, t.dtype, t.stride(), t.requires_grad) for t in (*outputs, *gradients)]

    args = traced_op.args(dtype)
    assert described([arg.to("meta") for arg in args]) == described(args)
