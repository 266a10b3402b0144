"""Every check, on calls that Hypothesis draws."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from hmops.core.dispatch import observers
from hmops.core.dispatch.backends import REFERENCE, backend
from hmops.core.op import Op
from hmops.core.primitive import Primitive, is_float
from hmops.testing._backends import comparisons_of, raise_for
from hmops.testing._call import Call
from hmops.testing._comparison import Comparison
from hmops.testing._flat import FlatCall, name_of, named_tensors
from hmops.testing._grads import check_grads
from hmops.testing._kernel_check import KernelCheck
from hmops.testing._transforms import TRANSFORMS, check_transforms

if TYPE_CHECKING:
    from hypothesis import settings as Settings
    from hypothesis.strategies import SearchStrategy

_COMPILED_EXAMPLES = 3  # each costs a compilation
_OWN_FLOAT64 = "The op's own kernels in float64 were the reference. If they have no float64, pass reference=."


def check_op(
    op: Callable[..., Any],
    arguments: SearchStrategy[Sequence[Any] | Call],
    *,
    reference: Callable[..., Any] | None = None,
    order: int = 2,
    transforms: Sequence[str] | None = None,
    rounds_once: bool = True,
    may_decline: Collection[str] = (),
    settings: Settings | None = None,
) -> None:
    """Property-test an op and its kernels on calls that Hypothesis draws, and shrink a call that fails.

    Every call goes through `check_backends`. Without `reference`, `check_grads` and `check_transforms` follow.

    Args:
        op: An `Op` from `define_op` or `custom_vjp`, or with `reference` any callable, such as a `custom_op` or an
            `autograd.Function`'s `apply`.
        arguments: A strategy for tuples of the op's arguments, or for `Call`s. A `Call` may be of another function
            that uses the `Op`, as those of `hmops.testing.strategies` are.
        reference: The same function in plain torch. The op's values and first gradients are held to its own in
            float64, so the op need not take float64.
        order: The highest derivative that is compared with finite differences. A `custom_vjp` has only the first, and
            with a `reference` none is compared.
        transforms: Those for `check_transforms`. By default all that the op has, or none if there is a `reference`.
            Only a few calls are compiled.
        rounds_once: False allows intermediate results in the narrowest dtype of the call.
        may_decline: Backends whose kernels need not run, such as one for a device that this machine lacks.
        settings: Hypothesis's, by default its current profile.

    Raises:
        AssertionError: If a check fails, with the smallest such `Call` as a note. Also if a kernel that was registered
            for the op declines every call.
    """
    from hmops.testing._blocks import hypothesis, st  # which explains itself if it is missing

    _check_arguments(op, reference, transforms, may_decline)
    if not isinstance(arguments, st.SearchStrategy):
        raise TypeError(f"check_op: arguments is a {type(arguments).__name__}, expected a Hypothesis strategy")
    calls = arguments.map(lambda drawn: _as_call(op, drawn, keeps_marks=reference is not None))
    is_opaque = not isinstance(op, Op) or op._forward.is_opaque
    modes = ("rev",) if is_opaque else ("fwd", "rev")
    if transforms is None:
        possible = [name for name in TRANSFORMS if not (is_opaque and name == "adjoint")]
        transforms = possible if reference is None else ()

    # Each check has a search of its own, so that shrinking a failure never pays for the others.
    def search(subject: str, check: Callable[[Call], None], **limits: Any) -> None:
        def test(call: Call) -> None:
            check(call)

        test.__name__ = re.sub(r"\W", "_", f"{subject}_of_{name_of(op)}")  # Hypothesis files failures under it
        _adapted(settings, **limits)(hypothesis.given(calls)(test))()

    def check_kernels(call: Call) -> None:
        direct = _call_of(op, call)  # a backend that has only this op's kernels would decline a larger function
        hypothesis.assume(direct is not None)
        kernels.check(direct)

    def check_derivatives(call: Call) -> None:
        if _marks_a_tensor(call):
            check_grads(call, order=1 if is_opaque else order, modes=modes)

    kernels = _KernelSearch(op, reference, rounds_once)
    try:
        search("kernels", check_kernels)
        if reference is None:
            search("derivatives", check_derivatives)
    except AssertionError as failure:
        if is_opaque and reference is None:
            failure.args = (f"{failure}\n{_OWN_FLOAT64}",)
        raise
    kernels.check_that_all_ran(may_decline)
    for transform in transforms:
        limits = {"max_examples": _COMPILED_EXAMPLES} if transform == "compile" else {}
        search(transform, partial(check_transforms, transforms=[transform], modes=modes), **limits)


def _adapted(settings: Settings | None, **limits: Any) -> Settings:
    """A check is slow. Hypothesis's explain phase would trace it hundreds of times, and point to lines of the kit."""
    from hmops.testing._blocks import hypothesis

    settings = hypothesis.settings(settings)
    return hypothesis.settings(
        settings,
        deadline=None,
        report_multiple_bugs=False,
        suppress_health_check=[*settings.suppress_health_check, hypothesis.HealthCheck.too_slow],
        phases=[phase for phase in settings.phases if phase is not hypothesis.Phase.explain],
        **limits,
    )


def _check_arguments(op: Any, reference: Any, transforms: Sequence[str] | None, may_decline: Collection[str]) -> None:
    if not callable(op) or not (reference is None or callable(reference)):
        raise TypeError("check_op: op and reference must be callable")
    if reference is None and not isinstance(op, Op):
        raise TypeError(
            f"check_op: op is a {type(op).__name__}, expected the result of define_op or custom_vjp, or one of "
            "hmops.primitives. For any other callable, pass reference=, the same function in plain torch."
        )
    if isinstance(op, Op) and not op._forward.outputs:
        raise TypeError(f"check_op: {op.__name__} changes its argument. Give check_backends a function that copies it.")
    if not set(transforms or ()) <= set(TRANSFORMS):
        raise ValueError(f"check_op: transforms is {transforms!r}, expected a tuple of some of {TRANSFORMS}")
    if isinstance(may_decline, str):
        raise TypeError(f"check_op: may_decline is a str, expected a list such as [{may_decline!r}]")


class _KernelSearch:
    """`check_backends` on one call after another, keeping track of the kernels that have run."""

    def __init__(self, op: Callable[..., Any], reference: Callable[..., Any] | None, rounds_once: bool) -> None:
        self._op, self._reference, self._rounds_once = op, reference, rounds_once
        self._kernels_run: set[tuple[Primitive, str]] = set()
        self._declines: dict[str, str] = {}
        self._failure: Comparison | None = None

    def check(self, call: Call) -> None:
        check = KernelCheck(FlatCall(call, (), None, self._reference), None, self._rounds_once)
        if self._failure is None:
            failure = next((found for found in comparisons_of(check, None, variants=True) if found.failed), None)
            self._failure = failure
        else:  # Hypothesis is shrinking, so only the backend and the variant that failed matter
            failure = check.compare(self._failure.backend, self._failure.variant)
        self._kernels_run |= check.kernels_run
        self._declines |= check.declines
        raise_for(check, [failure] if failure and failure.failed else [])

    def check_that_all_ran(self, may_decline: Collection[str]) -> None:
        """A kernel that declines every call passes every call."""
        primitives = {primitive for primitive, _ in self._kernels_run}
        if isinstance(self._op, Op):
            forward = self._op._forward
            primitives |= set(filter(None, (forward, forward.backward, forward.jvp, forward.hvp)))
        for primitive in sorted(primitives, key=lambda primitive: primitive.qualname):
            for name in primitive.kernels:
                if name not in (REFERENCE, *may_decline) and (primitive, name) not in self._kernels_run:
                    reason = f" ({self._declines[name]})" if name in self._declines else ""
                    raise AssertionError(
                        f"{primitive.name}: the {name} kernel never ran, because it served none of the drawn calls"
                        f"{reason}. Draw calls that it takes, or pass may_decline=[{name!r}]."
                    )


def _as_call(op: Callable[..., Any], drawn: Any, keeps_marks: bool) -> Call:
    if isinstance(drawn, Call):
        return drawn if isinstance(op, Op) else Call(op, *drawn.args, **drawn.keywords)
    if not isinstance(drawn, (tuple, list)):
        raise TypeError(f"check_op: arguments drew a {type(drawn).__name__}, expected a tuple of arguments or a Call")
    call = Call(op, *drawn)
    return _marked(op, drawn) if isinstance(op, Op) and not (keeps_marks and _marks_a_tensor(call)) else call


def _marks_a_tensor(call: Call) -> bool:
    return any(tensor.requires_grad for _, tensor in named_tensors((call.args, call.keywords)))


def _call_of(op: Callable[..., Any], call: Call) -> Any:
    """The first call of `op` that `call` makes, or None."""
    if call.func is op or not isinstance(op, Op):
        return call
    made: list[observers.KernelCall] = []
    with backend(REFERENCE), observers.observe(made.append):
        call()
    return next((_marked(op, inner.args) for inner in made if inner.primitive is op._forward), None)


def _marked(op: Op, args: Sequence[Any]) -> Call:
    """The call with requires_grad on just the inputs that the op differentiates."""
    varied = {i for i, name in enumerate(op._forward.names) if name in op._forward.differentiable}
    return Call(op, *(arg.detach().requires_grad_(i in varied) if is_float(arg) else arg for i, arg in enumerate(args)))
