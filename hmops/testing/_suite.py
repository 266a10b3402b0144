"""Every check, on calls that Hypothesis draws."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import torch

from hmops.core.op import Op
from hmops.testing._backends import check_backends
from hmops.testing._call import Call
from hmops.testing._flat import FlatCall, failing_as, map_tensors
from hmops.testing._grads import check_grads
from hmops.testing._transforms import check_transforms

if TYPE_CHECKING:
    from hypothesis import settings as Settings
    from hypothesis.strategies import SearchStrategy

_COMPILED_EXAMPLES = 3  # each costs a compilation


def check_op(
    op: Op, arguments: SearchStrategy[Sequence[Any]], *, order: int = 2, settings: Settings | None = None
) -> None:
    """Give an op made with `define_op` the whole suite, on each tuple of `arguments` that Hypothesis draws.

    That is `check_grads` up to `order`, `check_backends` and `check_transforms`, of which a few examples are compiled.
    `settings` default to Hypothesis's current profile. A failure is shrunk, and printed as a `Call`.
    """
    from hmops.testing.strategies._blocks import hypothesis  # which explains itself if it is missing

    if not isinstance(op, Op):
        raise TypeError(f"check_op: op is a {type(op).__name__}, expected the result of define_op")
    calls = arguments.map(lambda args: Call(op, *args))

    def explore(check: Callable[[Call], None], **limits: Any) -> None:
        @hypothesis.settings(
            settings,
            deadline=None,
            report_multiple_bugs=False,
            suppress_health_check=[hypothesis.HealthCheck.too_slow],
            **limits,
        )
        @hypothesis.given(calls)
        def suite(call: Call) -> None:
            check(call)

        suite()

    def check_eagerly(call: Call) -> None:
        if differentiable := _with_its_gradients(call):
            check_grads(differentiable, order=order)
        check_backends(call)
        check_transforms(call, transforms=("fake", "vmap", "adjoint"))

    explore(check_eagerly)
    explore(lambda call: check_transforms(call, transforms=("compile",)), max_examples=_COMPILED_EXAMPLES)


def _with_its_gradients(call: Call) -> Call | None:
    """The call with requires_grad on just the inputs that the op differentiates, or None if there is none."""
    flat = FlatCall(call, (), None)
    with torch.enable_grad(), failing_as(flat.name):
        leaves = flat.leaves(flat.tensors)
        sums = [output.sum() for output in flat(*leaves) if output.requires_grad]
        if sums:
            torch.autograd.backward(sums)
    marked = iter([leaf.detach().requires_grad_(leaf.grad is not None) for leaf in leaves])
    if all(leaf.grad is None for leaf in leaves):
        return None
    return Call(call.func, *map_tensors(lambda _: next(marked), call.args))
