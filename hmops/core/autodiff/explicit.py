"""Forward mode and second derivatives from an op's explicit `jvp` and `hvp` rules.

The backward is Jᵀ·c, for cotangents c. Its tangent along v is H·v + Jᵀ·ċ, where H is the Hessian of c·f. Since H is
symmetric, a cotangent u of the gradients goes back as H·u to the inputs and as J·u to c. Both are tangents.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hmops.core.autodiff.autograd import Options, Tensors
from hmops.core.autodiff.derivatives import FromBackwardPrimitive, FromReference, primals_and_tangents
from hmops.core.primitive import Primitive, is_float
from hmops.core.signature import as_tuple


def of_derivative(forward: FromReference, primitive: Primitive) -> dict[str, Any]:
    """The fields of a FromReference that differentiates one of `forward`'s derivative primitives."""
    inputs = {*primitive.seeds, *forward.outputs, *forward.inputs} - {*primitive.unsaved, *primitive.saved_on}
    return {"primitive": primitive, "inputs": inputs, "outputs": primitive.outputs, "broadcasts": forward.broadcasts}


def _push(
    forward: FromReference, tangent: Primitive | None, values: dict[str, Any], wanted: list[bool], options: Options
) -> dict[str, Any]:
    """The results of a derivative's primitive by name, with None for zeros."""
    assert tangent is not None
    if not forward.primitive.is_registered:  # `bind` would call the new op
        raise RuntimeError(f"{forward.primitive.qualname} has been defined again since this forward ran")
    args = [*map(values.get, tangent.names[:-1]), wanted]
    results: Tensors = [None] * len(wanted)
    if any(wanted) and tangent.is_registered:
        results = as_tuple(options.bind(tangent.op, *args))
    elif any(wanted):
        results = FromReference(**of_derivative(forward, tangent)).run(args, {}, options)
    return dict(zip(tangent.outputs, results, strict=True))


def _curvature(
    forward: FromReference, values: dict[str, Any], wanted: Collection[str], options: Options
) -> dict[str, Any]:
    """H·v, by the name of the input or the saved output."""
    hvp = forward.primitive.hvp
    assert hvp is not None
    flags = [name.removeprefix("t_d_") in {*wanted} - hvp.unsaved for name in hvp.outputs]
    return {name.removeprefix("t_d_"): result for name, result in _push(forward, hvp, values, flags, options).items()}


def _saved_outputs(forward: FromReference) -> list[str]:
    return [name for name in forward.saved_names if name in forward.outputs and name not in forward.primitive.saved_on]


def _values_and_needs(
    of: FromReference, saved: Sequence[Any], needed: Sequence[bool]
) -> tuple[dict[str, Any], set[str]]:
    names = of.primitive.names
    # A view sheds the wrappers of torch.func levels that have exited.
    values = {name: arg.view_as(arg) if is_float(arg) else arg for name, arg in zip(names, saved, strict=True)}
    return values, {name for name, is_needed in zip(names, needed, strict=True) if is_needed and name in of.inputs}


def _sum(a: Tensor | None, b: Tensor | None) -> Tensor | None:
    return b if a is None else a if b is None else a + b


@dataclass(kw_only=True)
class WithJvp(FromBackwardPrimitive):
    """A forward that has an explicit rule in each mode."""

    def jvp(self, args: Sequence[Any], outputs: Tensors, tangents: Tensors, options: Options) -> Tensors:
        primitive = self.primitive
        values = primals_and_tangents(primitive.names, args, tangents, "d_")
        values.update(zip(primitive.outputs, outputs, strict=True))
        return list(self.tangents(values, self.outputs, options).values())

    def tangents(self, values: dict[str, Any], wanted: Collection[str], options: Options) -> dict[str, Any]:
        """Of the outputs whose names are `wanted`."""
        jvp = self.primitive.jvp
        assert jvp is not None
        return _push(self, jvp, values, [name[2:] in wanted for name in jvp.outputs], options)


@dataclass(kw_only=True)
class BySymmetry(FromReference):
    """The derivatives of a backward primitive. It may read `forward`'s outputs in place of the inputs behind them."""

    forward: WithJvp

    def jvp(self, args: Sequence[Any], outputs: Tensors, tangents: Tensors, options: Options) -> Tensors:
        backward, inputs, hvp = self.primitive, self.forward.inputs, self.forward.primitive.hvp
        assert hvp is not None
        values, read = primals_and_tangents(backward.names, args, tangents, "t_"), _saved_outputs(self.forward)
        wanted = [name for name, is_wanted in zip(inputs, values["wanted"], strict=True) if is_wanted]
        is_moved = any(name.startswith("t_") and name in values and name not in backward.seeds for name in hvp.seeds)
        curvature = _curvature(self.forward, values, [*wanted, *read] if is_moved else [], options)
        results = [curvature[name] for name in inputs]
        # What is left is linear: the cotangents' tangents that the rule has not taken, and its share for the outputs.
        left = {name: None if f"t_{name}" in hvp.seeds else values.get(f"t_{name}") for name in backward.seeds}
        left |= {f"d_{name}": _sum(left[f"d_{name}"], curvature[name]) for name in read}
        if any(seed is not None for seed in left.values()):
            linear = as_tuple(options.bind(backward.op, *map((values | left).__getitem__, backward.names)))
            results = list(map(_sum, results, linear))
        return results

    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors:
        backward = self.primitive
        values, needs = _values_and_needs(self, saved, needed)
        curved = needs - backward.seeds.keys()
        moved = dict(zip(self.forward.inputs, cotangents, strict=True))
        wanted = [backward.seeds[name] for name in needs - curved] + (_saved_outputs(self.forward) if curved else [])
        pushed = self.forward.tangents(values | {f"d_{name}": u for name, u in moved.items()}, wanted, options)
        moved |= {name[2:]: tangent for name, tangent in pushed.items()}
        gradients = _curvature(self.forward, values | {f"t_{name}": u for name, u in moved.items()}, curved, options)
        gradients |= {name: moved[like] for name, like in backward.seeds.items()}
        return [gradients.get(name) if name in needs else None for name in backward.names]


@dataclass(kw_only=True)
class ByTransposing(FromReference):
    """The derivatives of a `jvp` or `hvp` primitive. Those of the second order are the op's own primitives again.

    `torch.autograd.functional.hvp` and `grad(jvp)` come this way. Higher orders differentiate the rule.
    """

    forward: FromReference

    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors:
        tangent, forward = self.primitive, self.forward
        backward, inputs = forward.primitive.backward, forward.inputs
        assert backward is not None
        values, needs = _values_and_needs(self, saved, needed)
        is_third_order = tangent.kind == "hvp" and not needs <= {f"t_{name}" for name in inputs}
        if is_third_order or forward.primitive.hvp is None or _saved_outputs(forward):
            return super().vjp(saved, cotangents, needed, options)
        seeds = dict(zip(tangent.outputs, cotangents, strict=True))
        if tangent.kind == "hvp":
            values |= dict.fromkeys(f"t_{name}" for name in backward.seeds)
            values |= {f"t_{name}": seeds[f"t_d_{name}"] for name in inputs}
            found = _curvature(forward, values, [name for name in inputs if f"t_{name}" in needs], options)
            gradients = {f"t_{name}": gradient for name, gradient in found.items()}
        else:
            values |= seeds | {f"t_{name}": values[f"d_{name}"] for name in inputs}
            gradients = _curvature(forward, values, needs, options)
            gradients |= _push(forward, backward, values, [name in needs for name in backward.outputs], options)
        return [gradients.get(name) if name in needs else None for name in tangent.names]
