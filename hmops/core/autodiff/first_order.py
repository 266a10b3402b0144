"""First derivatives from an op's own rules: its backward primitive in reverse mode, and its `jvp` in forward mode."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from hmops.core.autodiff.autograd_kernel import Options, Tensors
from hmops.core.autodiff.reference import FromReference
from hmops.core.autodiff.tangent_primitives import primals_and_tangents
from hmops.core.primitive import Primitive, spec_of, zeros_like_spec
from hmops.core.signature import as_tuple


@dataclass(kw_only=True)
class FromBackwardPrimitive(FromReference):
    """First-order reverse mode on the kernels. An output beyond the primitive's own is the pass-through."""

    backward: Primitive

    def is_differentiable(self, outputs: Tensors) -> Sequence[bool]:
        own = len(self.primitive.outputs)
        return [*super().is_differentiable(outputs[:own]), *[True] * len(outputs[own:])]

    @property
    def saved_names(self) -> Sequence[str]:
        return self.backward.saved_names

    def save(self, args: Sequence[Any], outputs: Tensors, needed: Sequence[bool], options: Options) -> Sequence[Any]:
        values = self.worth_saving(args, needed) | dict(zip(self.primitive.outputs, outputs, strict=False))
        for name in self.backward.unsaved:
            if (tensor := values[name]) is not None:
                values[name] = zeros_like_spec(spec_of(tensor), tensor)
        for name, device_types in self.primitive.saved_on.items():
            if (tensor := values[name]) is not None and tensor.device.type not in device_types:
                values[name] = None
        return [values[name] for name in self.saved_names]

    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors:
        names = self.primitive.names
        pairs = zip(self.primitive.outputs, cotangents, strict=False)
        vectors = [cotangent for name, cotangent in pairs if name in self.outputs]
        vectors += cotangents[len(self.primitive.outputs) :]
        vectors += [None] * (len(self.backward.vectors) - len(vectors))
        wanted = [needed[names.index(name)] for name in self.inputs]
        if not any(wanted):
            return [None] * len(names)
        results = as_tuple(options.bind(self.backward.op, *vectors, *saved, wanted))
        gradients = dict(zip(self.inputs, results, strict=True))
        return [gradients.get(name) for name in names]


@dataclass(kw_only=True)
class WithJvp(FromBackwardPrimitive):
    """A forward that has an explicit rule in each mode."""

    def jvp(self, args: Sequence[Any], outputs: Tensors, tangents: Tensors, options: Options) -> Tensors:
        primitive = self.primitive
        values = primals_and_tangents(primitive.names, args, tangents, "d_")
        values.update(zip(primitive.outputs, outputs, strict=True))
        return list(self.tangents(values, self.outputs, options, is_jvp=True).values())

    def tangents(
        self, values: dict[str, Any], wanted: Collection[str], options: Options, is_jvp: bool = False
    ) -> dict[str, Any]:
        """Of the outputs whose names are `wanted`."""
        jvp = self.primitive.jvp
        assert jvp is not None
        return call_derivative(self, jvp, values, [name[2:] in wanted for name in jvp.outputs], options, is_jvp)


def call_derivative(
    forward: FromReference,
    derivative: Primitive | None,
    values: dict[str, Any],
    wanted: list[bool],
    options: Options,
    is_jvp: bool = False,
) -> dict[str, Any]:
    """The results of a derivative's primitive by name, with None for zeros. One that has no kernel runs its rule.

    `is_jvp` says that forward mode is asking, and not reverse mode.
    """
    assert derivative is not None
    if forward.primitive.is_replaced:
        raise forward.primitive.replaced_error()
    args = [*map(values.get, derivative.names[:-1]), wanted]
    results: Tensors = [None] * len(wanted)
    if any(wanted) and derivative.is_registered:
        results = as_tuple(options.bind(derivative.op, *args))
    elif any(wanted):
        results = FromReference(**of_derivative(forward, derivative)).run(args, {}, options, is_jvp=is_jvp)
    return dict(zip(derivative.outputs, results, strict=True))


def of_derivative(forward: FromReference, primitive: Primitive) -> dict[str, Any]:
    """The fields of a FromReference that differentiates one of `forward`'s derivative primitives."""
    inputs = {*primitive.vectors, *forward.outputs, *forward.inputs} - {*primitive.unsaved, *primitive.saved_on}
    return {"primitive": primitive, "inputs": inputs, "outputs": primitive.outputs, "broadcasts": forward.broadcasts}
