"""Second derivatives from an op's `jvp` and `hvp` rules.

The backward is Jᵀ·c, for cotangents c. Its tangent along v is H·v + Jᵀ·ċ, where H is the Hessian of c·f. Since H is
symmetric, a cotangent u of the gradients goes back as H·u to the inputs and as J·u to c. Both are tangents.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from hmops.core.autodiff.autograd_kernel import Options, Tensors
from hmops.core.autodiff.first_order import WithJvp, call_derivative
from hmops.core.autodiff.reference import FromReference
from hmops.core.autodiff.tangent_primitives import primals_and_tangents
from hmops.core.primitive import is_float
from hmops.core.signature import as_tuple


def _hessian_product(
    forward: FromReference, values: dict[str, Any], wanted: Collection[str], options: Options, is_jvp: bool = False
) -> dict[str, Any]:
    """H·v, by the name of the input or the saved output."""
    hvp = forward.primitive.hvp
    assert hvp is not None
    flags = [name.removeprefix("t_d_") in {*wanted} - hvp.unsaved for name in hvp.outputs]
    results = call_derivative(forward, hvp, values, flags, options, is_jvp)
    return {name.removeprefix("t_d_"): result for name, result in results.items()}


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
class BySymmetry(FromReference):
    """The derivatives of a backward primitive. It may read `forward`'s outputs in place of the inputs behind them."""

    forward: WithJvp

    def jvp(self, args: Sequence[Any], outputs: Tensors, tangents: Tensors, options: Options) -> Tensors:
        backward, inputs, hvp = self.primitive, self.forward.inputs, self.forward.primitive.hvp
        assert hvp is not None
        values, read = primals_and_tangents(backward.names, args, tangents, "t_"), _saved_outputs(self.forward)
        wanted = [name for name, is_wanted in zip(inputs, values["wanted"], strict=True) if is_wanted]
        is_moved = any(
            name.startswith("t_") and name in values and name not in backward.vectors for name in hvp.vectors
        )
        product = _hessian_product(self.forward, values, [*wanted, *read] if is_moved else [], options, is_jvp=True)
        results = [product[name] for name in inputs]
        # What is left is linear: the cotangents' tangents that the rule has not taken, and its share for the outputs.
        left = {name: None if f"t_{name}" in hvp.vectors else values.get(f"t_{name}") for name in backward.vectors}
        left |= {f"d_{name}": _sum(left[f"d_{name}"], product[name]) for name in read}
        if any(cotangent is not None for cotangent in left.values()):
            linear = as_tuple(options.bind(backward.op, *map((values | left).__getitem__, backward.names)))
            results = list(map(_sum, results, linear))
        return results

    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors:
        backward = self.primitive
        values, needs = _values_and_needs(self, saved, needed)
        primals = needs - backward.vectors.keys()
        moved = dict(zip(self.forward.inputs, cotangents, strict=True))
        wanted = [backward.vectors[name] for name in needs - primals] + (
            _saved_outputs(self.forward) if primals else []
        )
        output_tangents = self.forward.tangents(values | {f"d_{name}": u for name, u in moved.items()}, wanted, options)
        moved |= {name[2:]: tangent for name, tangent in output_tangents.items()}
        gradients = _hessian_product(
            self.forward, values | {f"t_{name}": u for name, u in moved.items()}, primals, options
        )
        gradients |= {name: moved[like] for name, like in backward.vectors.items()}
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
        vectors = dict(zip(tangent.outputs, cotangents, strict=True))
        if tangent.kind == "hvp":
            values |= dict.fromkeys(f"t_{name}" for name in backward.vectors)
            values |= {f"t_{name}": vectors[f"t_d_{name}"] for name in inputs}
            found = _hessian_product(forward, values, [name for name in inputs if f"t_{name}" in needs], options)
            gradients = {f"t_{name}": gradient for name, gradient in found.items()}
        else:
            values |= vectors | {f"t_{name}": values[f"d_{name}"] for name in inputs}
            gradients = _hessian_product(forward, values, needs, options)
            gradients |= call_derivative(
                forward, backward, values, [name in needs for name in backward.outputs], options
            )
        return [gradients.get(name) if name in needs else None for name in tangent.names]
