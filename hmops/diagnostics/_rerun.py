"""Running a captured call on the reference: below the dispatcher, so that a capture under way does not record it."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hmops.core.autodiff.reference import run_reference
from hmops.core.dispatch import backends
from hmops.core.dispatch.execution import DispatchPlan
from hmops.core.primitive import Primitive, find_primitive
from hmops.diagnostics._format import CaptureError
from hmops.diagnostics._reader import Call, Tensors
from hmops.kernels.triton import interpreter_with_bfloat16
from hmops.tolerance import NoisyArithmetic


def primitive_of(call: Call) -> Primitive:
    if (primitive := find_primitive(call.op)) is None:
        raise CaptureError(f"cannot replay {call.op}: import the module that defines it, as `--import` does")
    return primitive


def arguments_of(call: Call, primitive: Primitive, inputs: Tensors) -> dict[str, Any]:
    """Zeros stand in for the inputs that the forward did not keep, and defaults for arguments added since."""
    absent = {name: layout for name, layout in call.inputs.items() if not layout.stored}
    zeros = {name: torch.zeros((), dtype=layout.dtype).expand(layout.shape) for name, layout in absent.items()}
    optional = dict.fromkeys(parameter.name for parameter in primitive.parameters if parameter.is_optional)
    return optional | primitive.defaults | call.options | zeros | inputs


def in_float64(args: dict[str, Any]) -> dict[str, Any]:
    def widened(value: Any) -> Any:
        if isinstance(value, torch.dtype) and value.is_floating_point:
            return torch.float64
        return value.double() if isinstance(value, Tensor) and value.is_floating_point() else value

    return {name: widened(value) for name, value in args.items()}


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def rerun(
    primitive: Primitive,
    args: dict[str, Any],
    batch_dims: int,
    choices: Tensors | None = None,
    noise: NoisyArithmetic | None = None,
) -> Tensors:
    """The outputs by name. `choices` are integer outputs that take the place of the reference's own."""

    def run(execute: Callable[[Sequence[Any]], Sequence[Tensor | None]]) -> Tensors:
        def named(operands: Sequence[Any]) -> Tensors:
            if not primitive.outputs:  # it adds into its first argument
                execute([target := operands[0].clone(memory_format=torch.contiguous_format), *operands[1:]])
                return {primitive.anchor: target}
            return {name: t for name, t in zip(primitive.outputs, execute(operands), strict=True) if t is not None}

        operands = [args[name] for name in primitive.names]
        with interpreter_with_bfloat16():
            return noise.call(primitive, named, operands) if noise else named(operands)

    outputs = run(lambda operands: DispatchPlan(primitive, operands, backends.REFERENCE, batch_dims).run(operands))
    if not choices or all(torch.equal(chosen, outputs[name]) for name, chosen in choices.items()):
        return outputs
    if not choices.keys() <= inspect.signature(primitive.reference).parameters.keys():
        return outputs | choices
    return run(lambda operands: run_reference(primitive, operands, batch_dims, False, choices))


def in_kernels_form(call: Call, outputs: Tensors) -> Tensors:
    """Outputs as the kernel of `call` gives them, if it has a `result_form` of its own."""
    if not call.result_form:
        return outputs
    primitive = primitive_of(call)
    listed = [primitive.kernels[call.backend][0]] if call.backend in primitive.kernels else []
    if call.backend in backends.BUILT_IN:
        listed += backends.load(call.backend).kernels().get(primitive.name, ())
    form = next((kernel.result_form for kernel in listed if kernel.name == call.kernel and kernel.result_form), None)
    if form is None:
        raise CaptureError(f"{call} ran on the kernel {call.kernel!r}, which this hmops lacks")
    formed = form(tuple(map(outputs.get, primitive.outputs)))
    return {name: tensor for name, tensor in zip(primitive.outputs, formed, strict=True) if name in outputs}
