"""A catalogue record under test, beside an oracle that involves no primitive, VJP rule or kernel."""

from contextlib import contextmanager
from unittest import mock

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

import hmops
from hmops.core.autodiff.reference import run_reference
from hmops.ops.moe import experts
from hmops.reference.grouped_matmul import group_ends
from hmops.reference.packed import decode


def _membership(group_list, group_list_type, count, dtype):
    ends = group_ends(group_list, group_list_type, count)
    before = (torch.arange(count)[:, None] < ends).to(dtype)
    return before - torch.nn.functional.pad(before, (1, -1))


def _grouped_matmul(x, weight, bias, group_list, group_list_type):
    member = _membership(group_list, group_list_type, len(x), x.dtype)
    return torch.einsum("mg,mk,gkn->mn", member, x, weight) + (0 if bias is None else member @ bias)


def _grouped_matmul_outer(x, weight, group_list, group_list_type):
    return torch.einsum("kg,mk,kn->gmn", _membership(group_list, group_list_type, len(weight), x.dtype), x, weight)


def _grouped_matmul_packed(x, codes, scales, code_format, block, *others):
    return _grouped_matmul(x, decode(codes, scales, code_format, block, x.dtype).mT, *others)


def _grouped_matmul_packed_transposed(x, codes, scales, code_format, block, *groups):
    return _grouped_matmul(x, decode(codes, scales, code_format, block, x.dtype), None, *groups)


def _plain_call(op, *args):
    """The op's forward as ordinary torch code, which torch itself then transforms."""
    if op.__name__.startswith("grouped_matmul"):
        return globals()[f"_{op.__name__}"](*args)
    results = run_reference(op._forward, op._forward.with_defaults(args), 0, False, {})[: op._output_count]
    if op._forward.backward is None:
        results = [result.detach() for result in results]
    if op._passthrough:
        results.append(args[0])
    return tuple(results) if len(results) > 1 else results[0]


@contextmanager
def plain_torch():
    with (
        mock.patch.object(hmops.Op, "__call__", _plain_call),
        mock.patch.object(experts, "lean_experts", experts._composed),
    ):
        yield


def widened(tree):
    return tree_map_only(torch.Tensor, lambda t: t.detach().cpu().double() if t.is_floating_point() else t.cpu(), tree)


def assert_agrees(actual, expected, tolerance=2e-5):
    """Within `tolerance` of each result's largest element: float32 arithmetic, a few steps deep."""
    actual, expected = tree_leaves(widened(actual)), tree_leaves(widened(expected))
    assert len(actual) == len(expected) > 0
    for found, wanted in zip(actual, expected, strict=True):
        finite = wanted[wanted.isfinite()]
        scale = max(finite.abs().max().item(), 0.1) if finite.numel() and wanted.is_floating_point() else 0
        torch.testing.assert_close(found, wanted, rtol=0, atol=tolerance * scale)


def pattern(like, phase=0):
    """Fixed weights of no special form, the same in every dtype and under every transform."""
    steps = torch.arange(like.numel(), device=like.device, dtype=like.dtype)
    return ((steps * 7 + phase * 3) % 11 - 4.5).reshape(like.shape) / 4


def score(outputs, phase=0):
    """Not linear in the outputs, so that cotangents depend on the inputs."""
    outputs = [out.reshape(out.numel()) for out in outputs]
    return torch.cat([pattern(out, phase) * out.sin() for out in outputs]).sum()


class Subject:
    def __init__(self, record, device="cpu"):
        self.record, self.device = record, device
        self.call = record.call
        self.count = record.differentiable
        self.argnums = tuple(range(self.count))

    def args(self, dtype=torch.float32, **options):
        return self.record.args(dtype, self.device, **options)

    def stacked(self, *batch):
        """Every argument with leading axes `batch`, and different values in each sample."""
        samples = [self.args(seed=seed) for seed in range(max(1, torch.Size(batch).numel()))]
        columns = [torch.stack(column)[: torch.Size(batch).numel()] for column in zip(*samples, strict=True)]
        return tuple(column.unflatten(0, batch) for column in columns)

    def floats(self, *args):
        return tuple(out for out in self.call(*args) if out.is_floating_point())

    def loss(self, *args):
        return score(self.floats(*args))

    def along(self, args):
        """A function from two numbers to two that moves every input and reads every output, and its origin."""

        def curve(t):
            moved = [x + t[0] * pattern(x, 1) / 4 + t[1] * pattern(x, 2) / 4 for x in args[: self.count]]
            outputs = self.floats(*moved, *args[self.count :])
            return torch.stack([score(outputs, 0), score(outputs, 1)])

        return curve, args[0].new_zeros(2)

    def leaves(self, args):
        return [arg.detach().requires_grad_(i < self.count) for i, arg in enumerate(args)]

    def backward(self, function, args):
        """The outputs of `function`, and the gradients that `backward()` leaves."""
        args = self.leaves(args)
        outputs = function(*args)
        if self.count:
            score(out for out in outputs if out.is_floating_point()).backward()
        return outputs, [arg.grad for arg in args[: self.count]]

    def check(self, program, args=None, plain=None, tolerance=2e-5):
        """`program(*args)` must give what it, or `plain`, gives with plain float64 torch in place of the op."""
        args = self.args() if args is None else args
        actual = program(*args)
        with plain_torch():
            expected = (plain or program)(*widened(args))
        assert_agrees(actual, expected, tolerance)
