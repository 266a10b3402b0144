"""`custom_vjp`: from an opaque forward and backward to an op.

A schema has a fixed number of results, whereas `fwd` returns any number of outputs and saves any pytree. So the
primitive has a slot for each tensor, and a `Layout`, which follows from a call's shapes, says what is in which.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hmops.core.autodiff.backward_primitive import derivative_of
from hmops.core.autodiff.first_order import of_derivative
from hmops.core.autodiff.opaque import OfOpaqueBackward, OfOpaqueForward
from hmops.core.autodiff.saved_layout import OUTPUTS, RESIDUALS, Layout, Layouts
from hmops.core.dispatch.backends import REFERENCE
from hmops.core.dispatch.mutation import run_without_mutation
from hmops.core.facts import Facts
from hmops.core.install import check_op_name, check_value_names, install
from hmops.core.op import Op
from hmops.core.primitive import Primitive, Specs, spec_of
from hmops.core.signature import as_tuple, parameters_of
from hmops.core.torch_glue.torch_internals import is_being_compiled
from hmops.kernels.interface import Kernel, Spec

# An empty result that backward always takes. It ties the gradients to the inputs in autograd's graph, whatever `fwd`
# has saved, so that a second derivative raises instead of being zero.
_LINK = "autograd_link"
_RESULTS = *OUTPUTS, *RESIDUALS, _LINK
_SYMBOLIC = {"int": "SymInt", "int?": "SymInt?"}


def custom_vjp(
    name: str,
    fwd: Callable[..., tuple[Any, Any]],
    bwd: Callable[[Any, Any], Any],
    *,
    shapes: Callable[..., Any] | None = None,
    takes_samples: bool = False,
    rounds_inside: bool = False,
) -> Op:
    """Make an op of a forward and a backward kernel, as `jax.custom_vjp` does.

    Both may be opaque: Triton, custom ops or a vendor's calls. The op works under autograd, `torch.func.grad`, `vmap`,
    `torch.compile` and export. Forward mode and second derivatives raise NotImplementedError; `define_op` gives those.
    Both functions must depend on their arguments alone, and change none of them. They get every call, in float64 and
    with empty tensors too, whichever backend is forced. For dropout, take a seed or the random numbers as an argument:
    a `fwd` that draws from torch's generator raises once the op has been compiled.

    Args:
        name: "namespace::op". Using a name again replaces that op.
        fwd: `fwd(*args) -> (outputs, saved)`. Annotate each parameter as `Tensor`, `int`, `float`, `bool`, `str`,
            `torch.dtype` or `Sequence[int]`, or one of them `| None`. Its tensors are contiguous. `outputs` is a tensor
            or a tuple of 2 to 8. `saved` is any pytree of arguments, outputs, up to 16 other tensors, and constants
            that follow from the shapes and options.
        bwd: `bwd(saved, cotangents) -> gradients`, a tuple with a tensor or None for each tensor parameter. Saved
            tensors are contiguous, but a cotangent may have any strides. One output has one bare cotangent. An unused
            output's is zeros, and an integer output's None.
        shapes: Needed if `fwd` cannot run on fake tensors, as a Triton launch cannot. It asks for arguments by name,
            and returns what `fwd` does, with a `Spec` for each tensor. In `saved`, an argument's or an output's own
            Spec stands for that very tensor. If it returns only a single output's Spec, backward runs `fwd` again,
            which must then draw no random numbers.
        takes_samples: Under `vmap`, both get all the samples in one call, as a leading axis of every tensor, in place
            of one call for each.
        rounds_inside: They hold intermediate results in the call's narrowest dtype, for which checks then allow.

    Returns:
        The op. Call it with `fwd`'s arguments to get its outputs.

    Example:
        ```python
        def fwd(x: Tensor, cap: float):
            t = torch.tanh(x / cap)
            return cap * t, t

        softcap = hmops.custom_vjp("mylib::softcap", fwd, lambda t, d_y: (d_y * (1 - t * t),))
        ```
    """
    check_op_name("custom_vjp", name)
    # As in a `custom_op`, a graph is not tied to an integer's value, which is often a length.
    parameters = tuple(p._replace(type=_SYMBOLIC.get(p.type, p.type)) for p in parameters_of(name, fwd))
    check_value_names(name, parameters, _RESULTS)
    names = [p.name for p in parameters]
    tensors = tuple(p.name for p in parameters if p.is_tensor)
    anchor = next(p.name for p in parameters if p.type == "Tensor")
    layouts = Layouts(name, fwd, shapes, names)

    is_compiled = False

    def result_specs(specs: dict[str, Any]) -> Specs:
        nonlocal is_compiled
        is_compiled |= is_being_compiled()
        return *map(layouts.of(specs).specs.get, (*OUTPUTS, *RESIDUALS)), Spec((0,), torch.float32)

    def run_fwd(args: dict[str, Any]) -> Any:
        return run_without_mutation(forward.name, lambda values: fwd(**values), args)  # `args` may hold copies

    def forward_kernel(wanted: Any, **call: Any) -> list[Tensor | None]:
        args = _contiguous(call, names)
        layout = layouts.of(_specs(args))
        with layout.refusing_randomness(args[anchor].device, is_compiled):
            slots = layout.pack(args, run_fwd(args))
        samples = args[anchor].shape[: slots[OUTPUTS[0]].ndim - wanted[0].ndim]
        link = args[anchor].new_empty((*samples, 0), dtype=torch.float32)
        return [*map(slots.get, (*OUTPUTS, *RESIDUALS)), link]

    def backward_kernel(**call: Any) -> tuple[Tensor | None, ...]:
        args = {name: call[name] for name in names}
        layout = layouts.of(_specs(args))
        if sample_axes := call[_LINK].ndim - 1:
            layout.check_saves_like(layouts.of(_specs(args, sample_axes)))
        saved = run_fwd(_contiguous(call, names))[1] if layout.reruns else layout.unpack(call)
        gradients = as_tuple(bwd(saved, _cotangents(layout, call)))
        if len(gradients) != len(tensors):
            raise TypeError(
                f"{name}: bwd gave {len(gradients)} gradients, expected one or None for each tensor: {tensors}"
            )
        return gradients

    forward_kernel.__doc__ = fwd.__doc__
    forward = Primitive(
        name, parameters, _RESULTS, result_specs, forward_kernel, anchor, Facts(name), tensors, is_opaque=True
    )
    cotangents = {f"d_{output}": output for output in (*OUTPUTS, _LINK)}
    gradients = {f"d_{source}": source for source in tensors}
    backward = derivative_of(forward, "backward", backward_kernel, cotangents, _RESULTS, gradients, is_opaque=True)
    forward.backward = backward
    for primitive in (forward, backward):
        kernel = Kernel(primitive.reference, takes_samples=takes_samples, rounds_inside=rounds_inside)
        primitive.kernels[REFERENCE] = kernel, None
    derivatives = OfOpaqueForward(
        forward,
        tensors,
        (*OUTPUTS, _LINK),
        broadcasts=False,
        backward=backward,
        read_by_backward=lambda specs: {*layouts.of(specs).read_by_backward, _LINK},
    )
    return install(forward, len(OUTPUTS), derivatives, OfOpaqueBackward(**of_derivative(derivatives, backward)))


def _specs(args: dict[str, Any], leading_axes: int = 0) -> dict[str, Any]:
    return {
        name: spec_of(arg)._replace(shape=tuple(arg.shape[leading_axes:])) if isinstance(arg, Tensor) else arg
        for name, arg in args.items()
    }


def _contiguous(call: dict[str, Any], names: list[str]) -> dict[str, Any]:
    """What `fwd` saves may depend on strides, as in `x.contiguous()`, or on `requires_grad`. A Layout knows neither."""
    return {name: arg.detach().contiguous() if isinstance(arg := call[name], Tensor) else arg for name in names}


def _cotangents(layout: Layout, call: dict[str, Any]) -> Any:
    outputs = [output for output in OUTPUTS if output in layout.specs]
    cotangents = [call[f"d_{output}"] if layout.specs[output].dtype.is_floating_point else None for output in outputs]
    return cotangents[0] if len(cotangents) == 1 else tuple(cotangents)
