"""Every check, on calls that Hypothesis draws."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from hmops.core.dispatch import observers
from hmops.core.dispatch.backends import REFERENCE, backend
from hmops.core.op import Op
from hmops.core.primitive import is_float
from hmops.testing._backends import check_backends
from hmops.testing._call import Call
from hmops.testing._flat import named_tensors
from hmops.testing._grads import check_grads
from hmops.testing._transforms import check_transforms

if TYPE_CHECKING:
    from hypothesis import settings as Settings
    from hypothesis.strategies import SearchStrategy

_COMPILED_EXAMPLES = 3  # each costs a compilation


def check_op(
    op: Op, arguments: SearchStrategy[Sequence[Any] | Call], *, order: int = 2, settings: Settings | None = None
) -> None:
    """Give an `Op` the whole suite, on each tuple of `arguments` that Hypothesis draws.

    `arguments` may also draw `Call`s, as `hmops.testing.strategies` does, of a function that uses the op.
    That is `check_backends`, `check_grads` up to `order` and `check_transforms`, of which a few examples are compiled.
    `settings` default to Hypothesis's current profile. A failure is shrunk, and printed as a `Call`.
    """
    from hmops.testing._blocks import hypothesis  # which explains itself if it is missing

    if not isinstance(op, Op):
        raise TypeError(
            f"check_op: op is a {type(op).__name__}, expected the result of define_op, or one of hmops.primitives"
        )
    if not op._forward.outputs:
        raise TypeError(f"check_op: {op.__name__} changes its argument. Give check_backends a function that copies it.")
    calls = arguments.map(lambda drawn: drawn if isinstance(drawn, Call) else _marked(op, drawn))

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
        direct = call if call.func is op else _call_within(op, call)
        hypothesis.assume(direct is not None)
        check_backends(direct)  # a backend that has only this op's kernels would decline the whole call
        if any(tensor.requires_grad for _, tensor in named_tensors(call.args)):
            check_grads(call, order=order)
        # With the other inputs frozen, less is saved.
        for name in op._forward.differentiable if op._derivatives and op._derivatives.saved_for else ():
            if op._positional(direct.args, {})[op._names.index(name)] is not None:
                check_backends(alone := _marked(op, direct.args, name))
                if call.func is op:
                    check_grads(alone, order=1, modes=("rev",))
        check_transforms(call, transforms=("fake", "vmap", "adjoint"))

    explore(check_eagerly)
    explore(lambda call: check_transforms(call, transforms=("compile",)), max_examples=_COMPILED_EXAMPLES)


def _call_within(op: Op, call: Call) -> Any:
    """The first call of `op` that `call` makes, or None."""
    made: list[observers.Call] = []
    with backend(REFERENCE), observers.observe(made.append):
        call()
    return next((_marked(op, inner.args) for inner in made if inner.primitive is op._forward), None)


def _marked(op: Op, args: Sequence[Any], *only: str) -> Call:
    """The call with requires_grad on just the inputs that the op differentiates, or `only` on some."""
    primitive = op._forward
    varied = {i for i, name in enumerate(primitive.names) if name in (only or primitive.differentiable)}
    return Call(op, *(arg.detach().requires_grad_(i in varied) if is_float(arg) else arg for i, arg in enumerate(args)))
