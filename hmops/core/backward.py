"""The backward primitive that goes with a forward one."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

from hmops.core.checks import check_dtype, check_shape
from hmops.core.primitive import Primitive, Specs
from hmops.core.signature import Parameter, Rule


def backward_of(
    forward: Primitive,
    vjp: Callable[..., Any],
    residuals: Collection[str],
    passthrough: Mapping[str, str],
    flops: Callable[..., Any] | None,
    stages: str,
) -> Primitive:
    """Its arguments are the cotangents, the saved outputs, the forward's arguments and which gradients are wanted.

    What `vjp` asks for decides which outputs are differentiable and which tensors are kept.
    """
    differentiable = forward.differentiable
    results = [name for name in forward.outputs if name not in residuals]
    seeds = [f"d_{name}" for name in (*results, *passthrough)]
    asked = Rule(forward.name, vjp, [*seeds, *results, *residuals, *forward.names, "wanted"]).names
    if stale := [name for name in residuals if name in asked]:
        raise TypeError(
            f"{forward.name}: the VJP rule asks for the residual {stale[0]}, which would be stale in second "
            "derivatives. Recompute it from the inputs, or make it an ordinary output. Kernels may ask for it."
        )
    cotangents = tuple(name for name in seeds if name in asked or name[2:] in passthrough)
    if missing := [name for name in cotangents or seeds[:1] if name not in asked]:
        raise TypeError(f"{forward.name}: the VJP rule must take the cotangent {missing[0]}")
    kept = [name for name in forward.outputs if name in asked or name in residuals]

    def forward_results(specs: dict[str, Any]) -> dict[str, Any]:
        outputs = dict(zip(forward.outputs, forward.shapes(specs), strict=True))
        return outputs | {name: specs[source] for name, source in passthrough.items()}

    def cotangent_specs(specs: dict[str, Any]) -> Specs:
        outputs = forward_results(specs)
        return tuple(outputs[name[2:]] for name in cotangents)

    def shapes(specs: dict[str, Any]) -> Specs:
        outputs = forward_results(specs)
        for name in (*cotangents, *kept):
            given, expected = specs[name], outputs[name[2:] if name in cotangents else name]
            if given is not None and expected is not None:
                check_shape(name, given, *expected.shape)
                check_dtype(name, given, expected.dtype)
            elif given is not None or (expected is not None and name in kept):
                raise ValueError(f"{name} is {given}, expected {expected}")
        if len(specs["wanted"]) != len(differentiable):
            raise ValueError(f"wanted has {len(specs['wanted'])} entries, expected {len(differentiable)}")
        return tuple(
            specs[name] if wanted else None for name, wanted in zip(differentiable, specs["wanted"], strict=True)
        )

    tensors = {p.name for p in forward.parameters if p.is_tensor}
    checked = forward.rule(forward.check_values).names if forward.check_values else ()
    # The lists that say what is padding, or how to fit a shard, matter to the backward as well.
    rules = forward.facts.padding, forward.facts.on_shard
    lists = {name for rule in rules if rule for name in rule.names if name in forward.host_inputs}
    per_row = [*forward.row_inputs, *cotangents, *kept] if forward.row_inputs else []
    return Primitive(
        f"{forward.qualname}_backward",
        (
            *(Parameter(name, "Tensor?") for name in (*cotangents, *kept)),
            *forward.parameters,
            Parameter("wanted", "bool[]"),
        ),
        tuple(f"d_{name}" for name in differentiable),
        shapes,
        vjp,
        forward.anchor,
        forward.facts,
        row_ndim=forward.row_ndim,
        row_inputs=frozenset(per_row),
        row_outputs=frozenset(f"d_{name}" for name in differentiable if name in forward.row_inputs),
        host_inputs=forward.host_inputs,
        check_values=forward.check_values,
        flops=_flops_rule(forward, flops),
        stages=stages,
        cotangents=cotangents,
        cotangent_specs=cotangent_specs,
        unsaved=frozenset(tensors - {*asked, *checked, *lists}),
    )


def _flops_rule(forward: Primitive, flops: Callable[..., Any] | None) -> Rule | None:
    if flops is not None or (once := forward.flops) is None:
        return flops and Rule(forward.name, flops, [*forward.names, "wanted"])
    return Rule(forward.name, lambda **call: 2 * once(call), forward.names)
