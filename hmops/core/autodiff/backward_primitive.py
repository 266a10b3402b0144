"""The backward primitive that goes with a forward one."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

from hmops.core.checks import check_dtype, check_shape
from hmops.core.primitive import Primitive, Specs
from hmops.core.signature import REQUIRED, Parameter, Rule


def backward_of(
    forward: Primitive,
    vjp: Callable[..., Any],
    residuals: Collection[str],
    passthrough: Mapping[str, str],
    flops: Callable[..., Any] | None,
    stages: str,
) -> Primitive:
    """What `vjp` asks for decides which outputs are differentiable and which tensors are kept."""
    results = [name for name in forward.outputs if name not in residuals]
    offered = [f"d_{name}" for name in (*results, *passthrough)]
    asked = Rule(forward.name, vjp, [*offered, *results, *residuals, *forward.names, "wanted"]).names
    if stale := [name for name in residuals if name in asked]:
        raise TypeError(
            f"{forward.name}: the VJP rule asks for the residual {stale[0]}, which would be stale in second "
            "derivatives. Recompute it from the inputs, or make it an ordinary output. Kernels may ask for it."
        )
    cotangents = tuple(name for name in offered if name in asked or name[2:] in passthrough)
    if missing := [name for name in cotangents or offered[:1] if name not in asked]:
        raise TypeError(f"{forward.name}: the VJP rule must take the cotangent {missing[0]}")

    if always := [name for name in forward.saved_on if name in asked or name not in results]:
        raise ValueError(f"{forward.name}: {always[0]} is in saved_on, expected an output that vjp does not ask for")

    tensors = {p.name for p in forward.parameters if p.is_tensor}
    checked = forward.rule(forward.check_values).names if forward.check_values else ()
    # The lists that say what is padding, or how to fit a shard, matter to the backward as well.
    rules = forward.facts.padding, forward.facts.on_shard
    lists = {name for rule in rules if rule for name in rule.names if name in forward.host_inputs}
    return derivative_of(
        forward,
        "backward",
        vjp,
        vectors={name: passthrough.get(name[2:], name[2:]) for name in cotangents},
        kept=[name for name in forward.outputs if name in (*asked, *residuals, *forward.saved_on)],
        results={f"d_{name}": name for name in forward.differentiable},
        flops=_flops_rule(forward, flops),
        stages=stages,
        saved_on=forward.saved_on,
        opt_in=tuple(name for name in forward.opt_in if name in asked),
        unsaved=frozenset(tensors - {*asked, *checked, *lists}),
    )


def derivative_of(
    forward: Primitive,
    kind: str,
    reference: Callable[..., Any],
    vectors: Mapping[str, str],
    kept: Sequence[str],
    results: Mapping[str, str],
    **fields: Any,
) -> Primitive:
    """A primitive whose arguments are `vectors`, the `kept` outputs, the forward's, and which results are wanted.

    `vectors` and `results` map each name to the forward's input or output that it is shaped like. Its schema is
    private, and changes as the op gains options.
    """

    def forward_specs(specs: dict[str, Any]) -> dict[str, Any]:
        return specs | dict(zip(forward.outputs, forward.shapes(specs), strict=True))

    def vector_specs(specs: dict[str, Any]) -> Specs:
        return tuple(map(forward_specs(specs).__getitem__, vectors.values()))

    def shapes(specs: dict[str, Any]) -> Specs:
        known = forward_specs(specs)
        for name in (*vectors, *kept):
            given, expected = specs[name], known[vectors.get(name, name)]
            if given is not None and expected is not None:
                check_shape(name, given, *expected.shape)
                check_dtype(name, given, expected.dtype)
            elif given is not None or (expected is not None and name in kept and name not in forward.saved_on):
                raise ValueError(f"{name} is {given}, expected {expected}")
        if len(specs["wanted"]) != len(results):
            raise ValueError(f"wanted has {len(specs['wanted'])} entries, expected {len(results)}")
        pairs = zip(results.values(), specs["wanted"], strict=True)
        return tuple(known[like] if wanted else None for like, wanted in pairs)

    per_row, axes = forward.row_inputs | forward.row_outputs, forward.facts.axes
    alike = {name: axes[like] for name, like in (*vectors.items(), *results.items()) if like in axes}
    tensors = [Parameter(name, "Tensor?", None if name in forward.saved_on else REQUIRED) for name in (*vectors, *kept)]
    return Primitive(
        f"{forward.qualname}_{kind}",
        (*tensors, *forward.parameters, Parameter("wanted", "bool[]")),
        tuple(results),
        shapes,
        reference,
        forward.anchor,
        replace(forward.facts, axes={**alike, **axes}),
        row_ndim=forward.row_ndim,
        row_inputs=forward.row_inputs | {name for name in (*vectors, *kept) if vectors.get(name, name) in per_row},
        row_outputs=frozenset(name for name, like in results.items() if like in per_row),
        host_inputs=forward.host_inputs,
        check_values=forward.check_values,
        kind=kind,
        vectors=dict(vectors),
        vector_specs=vector_specs,
        **fields,
    )


def _flops_rule(forward: Primitive, flops: Callable[..., Any] | None) -> Rule | None:
    if flops is not None or (once := forward.flops) is None:
        return flops and Rule(forward.name, flops, [*forward.names, "wanted"])
    return Rule(forward.name, lambda **call: 2 * once(call), forward.names)
