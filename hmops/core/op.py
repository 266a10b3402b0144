"""The callable that `define_op` and `custom_vjp` return."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from hmops.core.autodiff.autograd_kernel import Options
from hmops.core.autodiff.reference import FromReference
from hmops.core.autodiff.saved import Origin, Saved
from hmops.core.checks import check_convertible
from hmops.core.dispatch import backends
from hmops.core.primitive import Primitive, aliases, is_float, unwrap
from hmops.core.signature import as_tuple
from hmops.core.torch_glue.numpy_options import python_number
from hmops.core.torch_glue.torch_internals import OpOverload
from hmops.core.user_kernels import Declines, Decorator, registrar

installed_ops: dict[str, "Op"] = {}


def op_named(qualname: str) -> "Op":
    """What unpickles an op. Stored models name this function, so it must not move."""
    if (op := installed_ops.get(aliases.get(qualname, qualname))) is None:
        raise RuntimeError(f"the op {qualname} is not defined. Import the module that defines it before loading.")
    return op


class Op:
    """An op that works under every transform. Call it like its forward.

    Get one from `custom_vjp`, `define_op` or `hmops.primitives`. Like a function, it is pickled by name, and a copy
    of it is the op itself.

    Attributes:
        primitive: Its entry in `torch.ops`, which also returns the residuals.
    """

    def __init__(
        self,
        forward: Primitive,
        derivatives: FromReference | None,
        output_count: int,
        passthrough: tuple[OpOverload, int] | None,
        edition: int,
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
        self._passthrough = passthrough

    def __repr__(self) -> str:
        return f"<hmops op {self._forward.qualname}>"

    def __reduce__(self) -> tuple[Any, ...]:
        return op_named, (self._forward.qualname,)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if kwargs or len(args) != len(self._names):
            args = self._positional(args, kwargs)
        if self._passthrough is not None and torch.is_grad_enabled():
            results = self._bind(self._passthrough[0], args)
            return *results[: self._output_count], results[-1]
        return self._outputs(self._bind(self.primitive, args), args)

    def fwd(self, *args: Any, **kwargs: Any) -> tuple[Any, Saved]:
        """Run the op, and keep what `bwd` needs. No input has to require a gradient.

        Args:
            *args: The op's arguments.
            **kwargs: Those given by name.

        Returns:
            The outputs of `op(*args, **kwargs)`, and `saved`, a pytree whose leaves are tensors.
        """
        if self._derivatives is None:
            raise TypeError(f"{self.__name__} changes its first argument, so it has no pure forward and VJP")
        args = python_number(self._positional(args, kwargs))
        results = self._bind(self.primitive, args)
        constants = {i: kind(args[i]) for i, _, kind in self._numbers if isinstance(args[i], Tensor)}
        args = tuple([constants.get(i, arg) for i, arg in enumerate(args)])  # so that no option becomes a leaf
        varied = self._forward.differentiable
        needed = tuple([name in varied and is_float(arg) for name, arg in zip(self._names, args, strict=True)])
        backend = backends.forced.name
        kept = self._derivatives.save(args, results, needed, Options(backend, 0)) if varied else ()
        values = list(zip(self._derivatives.saved_names, kept, strict=False))
        options = tuple([(name, value) for name, value in values if not isinstance(value, Tensor)])
        tensors = {name: value for name, value in values if isinstance(value, Tensor)}
        outputs = self._outputs(results, args)
        return outputs, Saved(tensors, Origin(self._label, options, needed, len(as_tuple(outputs)), backend))

    def bwd(self, saved: Saved, cotangents: Any) -> tuple[Tensor | None, ...]:
        """Pull cotangents back through the call that `fwd` made.

        Args:
            saved: From `fwd`. It can be used any number of times.
            cotangents: Shaped like `fwd`'s outputs. None stands for zeros, and goes with an integer output.

        Returns:
            The gradient of each differentiable input, or None for one that was None.

        Raises:
            RuntimeError: A saved tensor has been changed in place since `fwd`.
        """
        if not isinstance(saved, Saved) or saved.origin.op != self._label or self._derivatives is None:
            found = f"from {saved.origin.op}" if isinstance(saved, Saved) else f"a {type(saved).__name__}"
            raise TypeError(f"{self.__name__}.bwd: saved is {found}, expected what fwd returns for {self._label}")
        origin = saved.origin
        given = list(cotangents) if isinstance(cotangents, (tuple, list)) else [cotangents]
        if len(given) != origin.output_count or not all(c is None or isinstance(c, Tensor) for c in given):
            found = ", ".join(type(cotangent).__name__ for cotangent in given)
            raise TypeError(
                f"{self.__name__}.bwd: cotangents are ({found}), expected {origin.output_count}, each a Tensor or None"
            )
        if not self._forward.differentiable:
            return ()
        saved.check_unchanged()
        values = dict(origin.options) | saved.tensors
        own, of_passthrough = given[: self._output_count], given[self._output_count :]
        forced = backends.forced.name
        gradients = self._derivatives.vjp(
            [values[name] for name in self._derivatives.saved_names],
            [*own, *[None] * (len(self._forward.outputs) - len(own)), *of_passthrough],
            origin.needed,
            Options(origin.backend if forced == backends.AUTO else forced, 0),
        )
        return tuple([gradients[self._names.index(name)] for name in self._forward.differentiable])

    def jvp(self, args: Sequence[Any], tangents: Sequence[Tensor | None]) -> tuple[Any, Any]:
        """Run the op in forward mode.

        Args:
            args: The op's arguments.
            tangents: One for each differentiable input, in the order of `bwd`'s result. None stands for zeros.

        Returns:
            The outputs, and their tangents. An integer output's is None.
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
        _, found, outputs = torch.func.jvp(call, primals, tuple(moved.values()), has_aux=True)  # type: ignore[misc]
        results = tuple([found.pop(0) if output.is_floating_point() else None for output in outputs])
        return (outputs, results) if len(outputs) > 1 else (outputs[0], results[0])

    def _example(self, draw: Any, tokens: int) -> dict[str, Any]:
        assert self._forward.facts.example is not None
        return dict(
            zip(self._names, self._positional(tuple(self._forward.facts.example(draw, tokens)), {}), strict=True)
        )

    def _bind(self, op: OpOverload, args: Sequence[Any]) -> Sequence[Any]:
        if torch.compiler.is_dynamo_compiling():
            args = python_number(args)
        for position, name, kind in self._numbers:
            if type(args[position]) is not kind and args[position] is not None:
                check_convertible(f"{self.__name__}: {name}", args[position], kind)
        # Read here and passed as an argument, the name reaches backward, and compiled code guards on it.
        backend = backends.forced.name
        try:
            results = op(*args) if backend == backends.AUTO else op(*args, backend=backend)
        except (RuntimeError, OverflowError, ValueError, TypeError) as error:
            if not str(error).startswith(f"{self.__name__}: "):  # the dispatcher's own complaint names no cause
                for parameter, value in zip(self._forward.parameters, args, strict=True):
                    parameter.check_type(self.__name__, value)
            raise
        return results if isinstance(results, (tuple, list)) else (results,)

    def _outputs(self, results: Sequence[Any], args: Sequence[Any]) -> Any:
        if self._passthrough is not None:
            return *results[: self._output_count], args[self._passthrough[1]]
        if self._output_count <= 1:
            return results[0]
        if self._forward.is_opaque:  # it has more slots than outputs
            return unwrap([result for result in results[: self._output_count] if result is not None])
        return tuple(results[: self._output_count])

    def _positional(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        rest = self._names[len(args) :]
        given = {**self._forward.defaults, **kwargs}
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
        self,
        backend: str,
        *,
        device: str | None = None,
        declines: Declines | None = None,
        takes_samples: bool = False,
        rounds_inside: bool = False,
    ) -> Decorator:
        """Decorate a forward kernel. No transform sees into it.

        The kernel asks for the op's arguments by name. It returns the outputs and residuals, or asks for `out` and
        fills in those fresh, contiguous tensors. Its operands have any strides. It never gets an empty one, or float64:
        such calls go to the reference.

        Args:
            backend: A name of your own, which is then tried first, or a built-in one.
            device: The device type that it serves. By default any, but "cpu" for `cpu` and "npu" for `cann`.
            declines: Asks for arguments by name, with a `Spec` for each tensor, and returns the reason why the kernel
                cannot serve the call, or None.
            takes_samples: Under `vmap` it gets all the samples in one call, as one leading axis of every tensor, in
                place of one call for each. Outside `vmap` there is no such axis.
            rounds_inside: It holds intermediate results in the call's narrowest dtype, for which checks and replays
                then allow.

        Returns:
            A decorator, which returns the kernel unchanged.
        """
        return registrar(
            self._forward, self._derivatives, "forward", backend, device, declines, takes_samples, rounds_inside
        )

    def register_vjp_kernel(
        self,
        backend: str,
        *,
        device: str | None = None,
        declines: Declines | None = None,
        takes_samples: bool = False,
        rounds_inside: bool = False,
    ) -> Decorator:
        """Decorate a backward kernel, with the options of `register_kernel`.

        It must take every cotangent `d_<output>`, and may ask for what the VJP rule asks for and for residuals. It
        returns the gradients, or fills in those of `out.d_<input>` that are not None.
        """
        return registrar(
            self._forward, self._derivatives, "backward", backend, device, declines, takes_samples, rounds_inside
        )

    def register_jvp_kernel(
        self,
        backend: str,
        *,
        device: str | None = None,
        declines: Declines | None = None,
        takes_samples: bool = False,
        rounds_inside: bool = False,
    ) -> Decorator:
        """Decorate a kernel for the `jvp` rule, with the options of `register_kernel`.

        It must take every tangent `d_<input>`, and may ask for residuals. It gives the outputs' tangents.
        """
        return registrar(
            self._forward, self._derivatives, "jvp", backend, device, declines, takes_samples, rounds_inside
        )

    def register_hvp_kernel(
        self,
        backend: str,
        *,
        device: str | None = None,
        declines: Declines | None = None,
        takes_samples: bool = False,
        rounds_inside: bool = False,
    ) -> Decorator:
        """Decorate a kernel for the `hvp` rule, with the options of `register_kernel`.

        It must take every cotangent, and every tangent `t_<name>` that the rule may. It gives `t_d_<input>`.
        """
        return registrar(
            self._forward, self._derivatives, "hvp", backend, device, declines, takes_samples, rounds_inside
        )
