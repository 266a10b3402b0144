"""The callable that `define_op` returns."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from hmops.core.autodiff.autograd import Options
from hmops.core.autodiff.derivatives import FromReference
from hmops.core.autodiff.explicit import ByTransposing, of_derivative
from hmops.core.autodiff.saved import Saved
from hmops.core.checks import check_convertible
from hmops.core.dispatch import backends
from hmops.core.dispatch.execution import forget_plans
from hmops.core.primitive import Primitive
from hmops.core.signature import as_tuple
from hmops.core.torch_glue.compile_cache import key_by_presence
from hmops.core.torch_glue.registration import entries, forget_compiled_code, is_taken
from hmops.core.torch_glue.torch_internals import OpOverload
from hmops.kernels.interface import Kernel

Function = TypeVar("Function", bound=Callable[..., Any])
Declines = Callable[..., str | None]


class Op:
    """Call it like its forward. `primitive` is its `torch.ops` entry."""

    def __init__(
        self,
        forward: Primitive,
        derivatives: FromReference | None,
        output_count: int,
        defaults: dict[str, Any],
        passthrough: tuple[OpOverload, int] | None,
        edition: int = 1,
    ) -> None:
        self.primitive = forward.op
        self.__name__ = forward.name
        self.__doc__ = forward.reference.__doc__
        self._forward, self._derivatives = forward, derivatives
        self._edition = edition
        self._label = forward.qualname + f" (definition {edition})" * (edition > 1)
        self._names = forward.names
        self._numbers = [(i, p.name, kind) for i, p in enumerate(forward.parameters) if (kind := p.number_type)]
        self._output_count = output_count
        self._defaults = defaults
        self._passthrough = passthrough
        self._add_backward: Callable[[], Op] | None = None

    def __repr__(self) -> str:
        return f"<hmops op {self._forward.qualname}>"

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._names):
            args = self._positional(args, kwargs)
        if self._passthrough is not None and torch.is_grad_enabled():
            results = self._bind(self._passthrough[0], args)
            return *results[: self._output_count], results[-1]
        return self._outputs(self._bind(self.primitive, args), args)

    def fwd(self, *args: Any, **kwargs: Any) -> tuple[Any, Saved]:
        """The op's outputs, and a pytree of what `bwd` needs."""
        if self._derivatives is None:
            raise TypeError(f"{self.__name__} changes its first argument, so it has no pure forward and VJP")
        args = self._positional(args, kwargs)
        results = self._bind(self.primitive, args)
        constants = {i: kind(args[i]) for i, _, kind in self._numbers if isinstance(args[i], Tensor)}
        args = tuple([constants.get(i, arg) for i, arg in enumerate(args)])  # so that no option becomes a leaf
        varied = self._forward.differentiable
        needed = tuple([name in varied and arg is not None for name, arg in zip(self._names, args, strict=True)])
        kept = self._derivatives.save(args, results, needed) if varied else ()
        values = list(zip(self._derivatives.saved_names, kept, strict=False))
        options = tuple([(name, value) for name, value in values if not isinstance(value, Tensor)])
        tensors = {name: value for name, value in values if isinstance(value, Tensor)}
        return self._outputs(results, args), Saved(tensors, self._label, options, needed, backends.forced.name)

    def bwd(self, saved: Saved, cotangents: Any) -> tuple[Tensor | None, ...]:
        """The gradient of each differentiable input, or None for one that was None.

        `cotangents` are shaped like `fwd`'s outputs. None stands for zeros, and goes with an integer output.
        """
        if not isinstance(saved, Saved) or saved.op != self._label or self._derivatives is None:
            found = f"from {saved.op}" if isinstance(saved, Saved) else f"a {type(saved).__name__}"
            raise TypeError(f"{self.__name__}.bwd: saved is {found}, expected what fwd returns for {self._label}")
        seeds = list(cotangents) if isinstance(cotangents, (tuple, list)) else [cotangents]
        count = self._output_count + (self._passthrough is not None)
        if len(seeds) != count or not all(seed is None or isinstance(seed, Tensor) for seed in seeds):
            found = ", ".join(type(seed).__name__ for seed in seeds)
            raise TypeError(f"{self.__name__}.bwd: cotangents are ({found}), expected {count}, each a Tensor or None")
        if not self._forward.differentiable:
            return ()
        values = dict(saved.options) | saved.tensors
        residuals = [None] * (len(self._forward.outputs) - self._output_count)
        forced = backends.forced.name
        gradients = self._derivatives.vjp(
            [values[name] for name in self._derivatives.saved_names],
            [*seeds[: self._output_count], *residuals, *seeds[self._output_count :]],
            saved.needed,
            Options(saved.backend if forced == backends.AUTO else forced, 0),
        )
        return tuple([gradients[self._names.index(name)] for name in self._forward.differentiable])

    def jvp(self, args: Sequence[Any], tangents: Sequence[Tensor | None]) -> tuple[Any, Any]:
        """The op's outputs and their tangents, of which an integer output's is None.

        `tangents` has an entry for each differentiable input, as `bwd`'s result has. None stands for zeros.
        """
        varied = self._forward.differentiable
        if not isinstance(args, (tuple, list)) or not isinstance(tangents, (tuple, list)):
            raise TypeError(f"{self.__name__}.jvp: expected a tuple of arguments and a tuple of tangents")
        if len(tangents) != len(varied) or all(tangent is None for tangent in tangents):
            raise ValueError(f"{self.__name__}.jvp: expected a tangent or None for each of {varied}, not all None")
        given = self._positional(tuple(args), {})
        moved = {self._names.index(name): t for name, t in zip(varied, tangents, strict=True) if t is not None}
        if absent := [self._names[i] for i in moved if given[i] is None]:
            raise ValueError(f"{self.__name__}.jvp: {absent[0]} is None, so its tangent must be None")

        def call(*primals: Tensor) -> tuple[list[Tensor], tuple[Tensor, ...]]:
            changed = dict(zip(moved, primals, strict=True))
            outputs = as_tuple(self(*[changed.get(i, arg) for i, arg in enumerate(given)]))
            return [output for output in outputs if output.is_floating_point()], outputs

        primals = tuple([given[i].contiguous() for i in moved])  # torch gives an expanded tensor no tangent
        _, pushed, outputs = torch.func.jvp(call, primals, tuple(moved.values()), has_aux=True)  # type: ignore[misc]
        results = tuple([pushed.pop(0) if output.is_floating_point() else None for output in outputs])
        return (outputs, results) if len(outputs) > 1 else (outputs[0], results[0])

    def _example(self, draw: Any, tokens: int) -> dict[str, Any]:
        assert self._forward.facts.example is not None
        return dict(
            zip(self._names, self._positional(tuple(self._forward.facts.example(draw, tokens)), {}), strict=True)
        )

    def _bind(self, op: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
        for position, name, kind in self._numbers:
            if type(args[position]) is not kind and args[position] is not None:
                check_convertible(f"{self.__name__}: {name}", args[position], kind)
        # Read here and passed as an argument, the name reaches backward, and compiled code guards on it.
        backend = backends.forced.name
        try:
            results = op(*args) if backend == backends.AUTO else op(*args, backend=backend)
        except RuntimeError:  # which is how the dispatcher reports a wrong type
            for parameter, value in zip(self._forward.parameters, args, strict=True):
                parameter.check_type(self.__name__, value)
            raise
        return results if isinstance(results, (tuple, list)) else (results,)

    def _outputs(self, results: Sequence[Any], args: Sequence[Any]) -> Any:
        if self._passthrough is not None:
            return *results[: self._output_count], args[self._passthrough[1]]
        return results[0] if self._output_count <= 1 else tuple(results[: self._output_count])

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
        return _registrar(self._derivative("backward"), backend, device, declines)

    def register_jvp_kernel(
        self, backend: str, *, device: str | None = None, declines: Declines | None = None
    ) -> Callable[[Function], Function]:
        """Decorate a kernel for the `jvp` rule. It takes every tangent, and may also ask for residuals."""
        return _registrar(self._derivative("jvp"), backend, device, declines)

    def register_hvp_kernel(
        self, backend: str, *, device: str | None = None, declines: Declines | None = None
    ) -> Callable[[Function], Function]:
        """Decorate a kernel for the `hvp` rule, likewise. Of the cotangents' tangents it takes those of the rule."""
        return _registrar(self._derivative("hvp"), backend, device, declines)

    def _derivative(self, kind: str) -> Primitive:
        """The primitive that takes the kernels of this kind. It is made if the op has so far done without."""
        if self._add_backward and kind != "hvp":
            self._add_backward()
        primitive: Primitive | None = getattr(self._forward, kind)
        if primitive is None:
            missing = "backward primitive" if kind == "backward" else f"{kind} rule beside a backward primitive"
            raise TypeError(f"{self.__name__} has no {missing}")
        if not primitive.is_registered:
            self._open_to_kernels(primitive)
            forget_compiled_code()
        return primitive

    def _open_to_kernels(self, tangent: Primitive) -> None:
        """Make the `jvp` or `hvp` rule an opaque primitive. Autograd then saves only its arguments."""
        assert self._derivatives is not None
        if is_taken(tangent.qualname):
            raise ValueError(f"{self.__name__} needs the name {tangent.qualname}, which another op has")
        derivatives = ByTransposing(**of_derivative(self._derivatives, tangent), forward=self._derivatives)
        entries[self._forward.qualname].register_derivative(tangent, derivatives)
        key_by_presence(tangent.qualname)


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
