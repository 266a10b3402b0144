"""Fusions: a few calls of other primitives, for which a built-in backend may have one kernel."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from hmops.core.autodiff.autograd_kernel import Options
from hmops.core.autodiff.reference import FromReference
from hmops.core.dispatch.backends import RULE
from hmops.core.facts import Facts, parse_axes
from hmops.core.primitive import Primitive, Specs, registry, unwrap
from hmops.core.signature import Parameter, Rule, as_tuple, parameters_of
from hmops.core.torch_glue.registration import Entry
from hmops.kernels.interface import Kernel


def define_fusion(
    name: str,
    reference: Callable[..., Any],
    rule: Callable[..., Any],
    shapes: Callable[..., Any],
    *,
    parts: Sequence[str],
    outputs: Sequence[str],
    differentiable: Sequence[str],
    axes: Mapping[str, str],
    tokens: str,
    stages: str,
) -> Callable[..., Any]:
    """A private primitive, called as `fusion(*args, backend=...)`. `rule` calls its `parts` by `bind(op, *args)`.

    The rule runs where the backend has no kernel for the fusion, where a user has given one of the parts a kernel, and
    where autograd records. If it asks for `wanted`, a call ends in a flag for each output. The other arguments are as
    in `define_op`, and `reference` broadcasts.
    """
    parameters = parameters_of(name, reference)
    by_parts = Rule(name, rule, [*(parameter.name for parameter in parameters), "bind", "wanted"])
    if "wanted" in by_parts.names:
        parameters += (Parameter("wanted", "bool[]"),)
    shape_rule = Rule(name, shapes, [parameter.name for parameter in parameters])

    def output_specs(specs: dict[str, Any]) -> Specs:
        if len(wanted := specs.get("wanted", outputs)) != len(outputs):
            raise ValueError(f"wanted has {len(wanted)} entries, expected {len(outputs)}")
        return tuple(spec if flag else None for spec, flag in zip(as_tuple(shape_rule(specs)), wanted, strict=True))

    def run_parts(wanted: Any, backend: str, **call: Any) -> tuple[Any, ...]:
        return as_tuple(by_parts(call | {"bind": Options(backend, 0).bind, "wanted": wanted}))

    primitive = Primitive(
        name,
        parameters,
        tuple(outputs),
        output_specs,
        reference,
        anchor=next(parameter.name for parameter in parameters if parameter.type == "Tensor"),
        facts=Facts(name, parse_axes(name, axes, tokens=tokens), tuple(tokens.split())),
        differentiable=tuple(differentiable),
        stages=stages,
        kind="fusion",
        parts=tuple(registry[part] for part in parts),
    )
    primitive.kernels[RULE] = Kernel(run_parts, rounds_inside=True), None  # each part rounds its results
    entry = Entry(name)
    entry.register_derivative(primitive, FromReference(primitive, differentiable, outputs, broadcasts=True))
    entry.publish()
    op = primitive.op

    def call(*args: Any, backend: str) -> Any:
        if not torch.is_grad_enabled():
            return op(*args, backend=backend)
        wanted = primitive.Outputs(*primitive.infer(primitive.specs(args, 0)))
        return unwrap(run_parts(**dict(zip(primitive.names, args, strict=True), wanted=wanted, backend=backend)))

    return call
