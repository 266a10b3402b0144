"""Giving an op a kernel from outside the built-in backends."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from hmops.core.autodiff.first_order import of_derivative
from hmops.core.autodiff.reference import FromReference
from hmops.core.autodiff.second_order import ByTransposing
from hmops.core.dispatch import backends
from hmops.core.dispatch.execution import forget_plans
from hmops.core.primitive import Primitive
from hmops.core.torch_glue.compile_cache import key_by_presence
from hmops.core.torch_glue.registration import entries, forget_compiled_code
from hmops.kernels.interface import Kernel

Function = TypeVar("Function", bound=Callable[..., Any])
Declines = Callable[..., str | None]


class Decorator(Protocol):
    def __call__(self, kernel: Function, /) -> Function: ...


def registrar(
    forward: Primitive,
    derivatives: FromReference | None,
    kind: str,
    backend: str,
    device: str | None,
    declines: Declines | None,
    takes_samples: bool,
    rounds_inside: bool,
) -> Decorator:
    """`kind` is "forward", "backward", "jvp" or "hvp"."""
    if forward.is_opaque:
        raise TypeError(f"{forward.name} was made by custom_vjp, and runs only its fwd and bwd. Use define_op for more")
    primitive = forward if kind == "forward" else getattr(forward, kind)
    if primitive is None:
        missing = "backward primitive" if kind == "backward" else f"{kind} rule beside a backward primitive"
        raise TypeError(f"{forward.name} has no {missing}")
    if not isinstance(backend, str) or backend == backends.AUTO:
        raise ValueError(f"{primitive.name}: backend is {backend!r}, expected a backend's name")

    def register(run: Function, /) -> Function:
        primitive.rule(run)  # a misspelt parameter fails here, not at the first call
        if primitive.is_tangent and not primitive.is_registered:
            register_tangent_primitive(primitive, derivatives)
            forget_compiled_code()
        kernel = Kernel(
            run, _declining_unknown_options(primitive, run, declines), takes_samples, rounds_inside=rounds_inside
        )
        primitive.kernels[backend] = kernel, device or {"cpu": "cpu", "cann": "npu"}.get(backend)
        backends.known_names.add(backend)
        forget_plans()
        return run

    return register


def register_tangent_primitive(tangent: Primitive, of_forward: FromReference | None) -> None:
    """From now on graphs call this `jvp` or `hvp` primitive, which can have kernels, in place of its rule."""
    assert of_forward is not None
    entry = entries[of_forward.primitive.qualname]
    entry.register_derivative(tangent, ByTransposing(**of_derivative(of_forward, tangent), forward=of_forward))
    entry.publish()
    key_by_presence(tangent.qualname)


def _declining_unknown_options(primitive: Primitive, run: Callable[..., Any], declines: Declines | None) -> Any:
    """A kernel that was written before an option existed would silently ignore it. Our own grow with their ops."""
    if str(getattr(run, "__module__", "")).startswith("hmops."):
        return declines
    named = {name for function in (run, declines) if function for name in inspect.signature(function).parameters}
    unknown = [name for name in primitive.opt_in if name not in named]

    def declines_those_too(wanted: Any, **call: Any) -> str | None:
        for name in unknown:
            if call[name] != primitive.defaults[name]:
                return f"does not take {name}"
        return declines and primitive.rule(declines)(call | {"wanted": wanted})

    return declines_those_too if unknown else declines
