"""Each backend's kernels against the float64 reference: forward, backward and tangents."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from hmops.core.dispatch.backends import AUTO, BUILT_IN, REFERENCE, known_names
from hmops.testing._comparison import Comparison
from hmops.testing._flat import FlatCall
from hmops.testing._kernel_check import KernelCheck, MakeCotangents


def check_backends(
    op: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: Sequence[str] | None = None,
    cotangents: MakeCotangents | None = None,
    rounds_once: bool = True,
    reference: Callable[..., Any] | None = None,
    variants: bool = True,
) -> list[Comparison]:
    """Assert that `op(*args, **kwargs)` and its gradients agree with the float64 reference on every backend.

    So must the JVP and HVP kernels of the ops that it calls. A kernel also fails if it leaves an element unwritten,
    changes an input or a cotangent, or stores outside a tensor.

    Args:
        op: A function or `Call` that takes all of its tensors as arguments. Without `reference`, it must use ops
            made with `define_op`.
        args: Its arguments. Tensors that require grad are differentiated, or if none does, all float tensors.
        kwargs: Its keyword arguments.
        backends: Backends that must serve the call. By default all are tried, and any may decline. "auto" stands for
            the library's own choice.
        cotangents: Maps the outputs to a cotangent or None for each. By default they are normal numbers.
        rounds_once: False allows intermediate results in the narrowest dtype of the call. That is always allowed
            where a kernel declares `rounds_inside`, and where one op's narrow result feeds another.
        reference: The same function in plain torch. It gets the arguments in float64 on the CPU.
        variants: Whether to repeat the call with strided, expanded and absent cotangents, and with inputs frozen.

    Returns:
        A `Comparison` for each backend.

    Raises:
        AssertionError: If a backend fails, or one that `backends` names declines.
        ValueError: If `reference` is needed and missing.
    """
    check = KernelCheck(FlatCall(op, args, kwargs, reference), cotangents, rounds_once)
    comparisons = _independent_comparisons(check, backends, variants)
    raise_for(check, [c for c in comparisons if c.failed or (backends is not None and c.declined is not None)])
    return comparisons


def compare_backends(
    op: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: Sequence[str] | None = None,
    cotangents: MakeCotangents | None = None,
    rounds_once: bool = True,
    reference: Callable[..., Any] | None = None,
    variants: bool = True,
) -> list[Comparison]:
    """Measure as `check_backends` does, with the same arguments, but raise nothing for a backend that fails.

    Returns:
        A `Comparison` for each backend: that of the first variant that fails, or else of the call as given.
    """
    check = KernelCheck(FlatCall(op, args, kwargs, reference), cotangents, rounds_once)
    return _independent_comparisons(check, backends, variants)


def _independent_comparisons(check: KernelCheck, backends: Sequence[str] | None, variants: bool) -> list[Comparison]:
    comparisons = list(comparisons_of(check, backends, variants))
    opaque = sorted(primitive.name for primitive, _ in check.kernels_run if primitive.is_opaque)
    if opaque and not check.has_reference:
        raise ValueError(
            f"{opaque[0]} was made with custom_vjp, and would be compared with itself. "
            "Pass reference=, the same function in plain torch."
        )
    return comparisons


def raise_for(check: KernelCheck, failures: Sequence[Comparison]) -> None:
    if failures:
        message = "\n".join(f"{check.call.name}: {failure}" for failure in failures)
        raise AssertionError(message) from failures[0].exception


def comparisons_of(check: KernelCheck, backends: Sequence[str] | None, variants: bool) -> Iterator[Comparison]:
    def in_every_variant(as_given: Comparison) -> Comparison:
        for variant in check.variants() if variants and as_given.deviations and not as_given.failed else ():
            if (comparison := check.compare(as_given.backend, variant)).failed:
                return comparison
        return as_given

    def if_it_reaches_a_new_kernel(name: str) -> Iterator[Comparison]:
        measured, comparison = set(check.kernels_run), check.compare(name)
        if comparison.failed or check.kernels_run != measured:
            yield in_every_variant(comparison)

    if isinstance(backends, str):
        raise TypeError(f"backends is a str, expected a list such as [{backends!r}]")
    others = sorted(known_names - {AUTO, REFERENCE})
    if backends is not None:
        yield from (in_every_variant(check.compare(name)) for name in backends)
    elif check.has_reference:
        yield in_every_variant(check.compare(AUTO))
        for name in [REFERENCE, *others] if check.kernels_run else ():
            yield from if_it_reaches_a_new_kernel(name)
    else:
        yield in_every_variant(check.compare(REFERENCE))
        declined = set()
        for name in others:
            yield (comparison := in_every_variant(check.compare(name)))
            declined |= {name} if comparison.declined else set()
        if declined == set(others) or declined - set(BUILT_IN):
            # A backend may have only some of the kernels. Their mixture counts if it reaches one that has not yet run.
            yield from if_it_reaches_a_new_kernel(AUTO)
