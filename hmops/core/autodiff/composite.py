"""Derivatives that are calls of other ops, and so stay on kernels at every order."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from hmops.core.autodiff.autograd_kernel import Options, Tensors
from hmops.core.autodiff.lost_derivatives import refusing_lost_derivatives
from hmops.core.autodiff.reference import FromReference
from hmops.core.autodiff.tangent_primitives import primals_and_tangents, unshared
from hmops.core.checks import check_dtype, check_shape
from hmops.core.primitive import spec_of, zeros_like_spec
from hmops.core.signature import Rule, as_tuple


@dataclass(kw_only=True)
class FromOtherOps(FromReference):
    """The op has no backward primitive. Autograd sees into both rules, which call ops through `bind`."""

    vjp_rule: Rule
    jvp_rule: Rule

    @property
    def saved_names(self) -> Sequence[str]:
        return [*self.primitive.names, *[f"d_{name}" for name in self.primitive.outputs]]

    def save(self, args: Sequence[Any], outputs: Tensors, needed: Sequence[bool], options: Options) -> Sequence[Any]:
        """The arguments that the rule asks for, then the zeros that stand in for absent cotangents."""
        values = self.worth_saving(args, needed)
        zeros = [None if out is None else zeros_like_spec(spec_of(out), out) for out in outputs]
        return [*[value if name in self.vjp_rule.names else None for name, value in values.items()], *zeros]

    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors:
        primitive, names = self.primitive, self.primitive.names
        values = dict(zip(names, saved, strict=False), bind=options.bind_op)
        for output, cotangent, zeros in zip(primitive.outputs, cotangents, saved[len(names) :], strict=True):
            name = f"d_{output}"
            if cotangent is not None and output in self.outputs:
                check_shape(f"{primitive.name}: {name}", cotangent, *zeros.shape)
                check_dtype(f"{primitive.name}: {name}", cotangent, zeros.dtype)
            values[name] = zeros if cotangent is None and name not in self.vjp_rule.takes_none else cotangent
        values["needs"] = {name for name, is_needed in zip(names, needed, strict=True) if is_needed}
        if primitive.is_built_in:
            results = self.vjp_rule.by_keyword(values)
        else:
            with refusing_lost_derivatives(primitive, values.values(), is_jvp=False):
                results = self.vjp_rule.by_keyword(values)
        gradients = dict(zip(self.inputs, as_tuple(results), strict=True))
        return [gradients.get(name) for name in names]

    def jvp(self, args: Sequence[Any], outputs: Tensors, tangents: Tensors, options: Options) -> Tensors:
        values = dict.fromkeys(f"d_{name}" for name in self.inputs) | {"bind": options.bind_op}
        values |= primals_and_tangents(self.primitive.names, args, tangents, "d_")
        with refusing_lost_derivatives(self.primitive, values.values(), is_jvp=True):
            return unshared(as_tuple(self.jvp_rule(values)), list(values.values()))
