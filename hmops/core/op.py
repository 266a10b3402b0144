"""The callable that `define_op` returns."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch

from hmops.core import backends
from hmops.core.execution import forget_plans
from hmops.core.primitive import Primitive
from hmops.core.torch_internals import OpOverload
from hmops.kernels.interface import Kernel

Function = TypeVar("Function", bound=Callable[..., Any])
Declines = Callable[..., str | None]


class Op:
    """Call it like its forward. `primitive` is its `torch.ops` entry."""

    def __init__(
        self,
        forward: Primitive,
        backward: Primitive | None,
        output_count: int,
        defaults: dict[str, Any],
        passthrough: tuple[OpOverload, int] | None,
    ) -> None:
        self.primitive = forward.op
        self.__name__ = forward.name
        self.__doc__ = forward.reference.__doc__
        self._forward, self._backward = forward, backward
        self._names = forward.names
        self._output_count = output_count
        self._defaults = defaults
        self._passthrough = passthrough

    def __repr__(self) -> str:
        return f"<hmops op {self._forward.qualname}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._names):
            args = self._positional(args, kwargs)
        # Read here and passed as an argument, the name reaches backward, and compiled code guards on it.
        backend = backends.forced.name
        fused = self._passthrough is not None and torch.is_grad_enabled()
        op = self._passthrough[0] if self._passthrough is not None and fused else self.primitive
        try:
            results = op(*args) if backend == backends.AUTO else op(*args, backend=backend)
        except RuntimeError:  # which is how the dispatcher reports a wrong type
            for parameter, value in zip(self._forward.parameters, args, strict=True):
                parameter.check_type(self.__name__, value)
            raise
        if not isinstance(results, (tuple, list)):
            results = (results,)
        if self._passthrough is not None:
            return *results[: self._output_count], results[-1] if fused else args[self._passthrough[1]]
        return results[0] if self._output_count == 1 else tuple(results[: self._output_count])

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        rest = self._names[len(args) :]
        given = {**self._defaults, **kwargs}
        if (
            len(args) > len(self._names)
            or any(key not in rest for key in kwargs)
            or any(key not in given for key in rest)
        ):
            raise TypeError(
                f"{self.__name__} takes {', '.join(self._names)}; got {len(args)} by position and {list(kwargs)}"
            )
        return *args, *[given[name] for name in rest]

    def register_kernel(
        self, backend: str, *, device: str | None = None, declines: Declines | None = None
    ) -> Callable[[Function], Function]:
        """Decorate a forward kernel. It is opaque to every transform, and asks for its arguments by name.

        It returns the outputs and residuals, or fills them in if it asks for `out`. `backend` is a built-in name or
        your own, which is then tried first. `device` is the device type that it serves; the default is any, or "cpu"
        for the backend "cpu". `declines` sees Specs in place of tensors and returns a reason, or None to accept.
        """
        return _registrar(self._forward, backend, device, declines)

    def register_vjp_kernel(
        self, backend: str, *, device: str | None = None, declines: Declines | None = None
    ) -> Callable[[Function], Function]:
        """Decorate a backward kernel. It may ask for what the VJP rule asks for, and for residuals."""
        if self._backward is None:
            raise TypeError(f"{self.__name__} has no backward primitive")
        return _registrar(self._backward, backend, device, declines)


def _registrar(
    primitive: Primitive, backend: str, device: str | None, declines: Declines | None
) -> Callable[[Function], Function]:
    if not isinstance(backend, str) or backend == backends.AUTO:
        raise ValueError(f"{primitive.name}: backend is {backend!r}, expected a backend's name")

    def register(kernel: Function) -> Function:
        primitive.rule(kernel)  # a misspelt parameter fails here, not at the first call
        primitive.kernels[backend] = Kernel(kernel, declines), device or {"cpu": "cpu", "cann": "npu"}.get(backend)
        backends.known_names.add(backend)
        forget_plans()
        return kernel

    return register
