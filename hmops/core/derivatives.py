"""Where derivatives come from: the reference, a backward primitive, or rules made of other ops."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from hmops.core.autograd import Options, Tensors
from hmops.core.primitive import Primitive, is_float, spec_of, zeros_like_spec
from hmops.core.signature import Rule, as_tuple
from hmops.core.tracing import autocast_neutralised, run_reference


@dataclass
class FromReference:
    """Differentiates the plain-torch reference: forward mode, and every order after the first."""

    primitive: Primitive
    inputs: Collection[str]  # the differentiable ones
    outputs: Collection[str]
    broadcasts: bool
    pinned: Collection[str] = ()

    def is_differentiable(self, outputs: Tensors) -> Sequence[bool]:
        pairs = zip(self.primitive.outputs, outputs, strict=True)
        return [name in self.outputs and is_float(output) for name, output in pairs]

    def save(self, args: Sequence[Any], outputs: Tensors) -> Sequence[Any]:
        return args

    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors:
        # A view sheds the wrappers of torch.func levels that have exited, which torch.func.vjp would trip over.
        saved = [arg.view_as(arg) if isinstance(arg, Tensor) else arg for arg in saved]
        varied = [i for i, name in enumerate(self.primitive.names) if needed[i] and name in self.inputs]
        seeds = {i: cotangent for i, cotangent in enumerate(cotangents) if cotangent is not None}
        gradients: dict[int, Tensor] = {}

        def reference(primals: dict[int, Tensor]) -> dict[int, Any]:
            outputs = self._run([primals.get(i, arg) for i, arg in enumerate(saved)], {}, options)
            return {i: outputs[i] for i in seeds}

        if varied:
            _, pull_back, *_ = torch.func.vjp(reference, {i: saved[i] for i in varied})
            with autocast_neutralised(saved[varied[0]].device):
                (gradients,) = pull_back(seeds)
        return [gradients.get(i) for i in range(len(needed))]

    def jvp(self, args: Sequence[Any], outputs: Tensors, tangents: Tensors, options: Options) -> Tensors:
        named = zip(self.primitive.outputs, outputs, strict=True)
        pinned = {name: output for name, output in named if name in self.pinned and output is not None}
        return [None if dual is None else _tangent_of(dual) for dual in self._run(args, pinned, options)]

    def _run(self, args: Sequence[Any], pinned: dict[str, Tensor], options: Options) -> Tensors:
        pairs = zip(self.primitive.names, args, strict=True)
        args = [arg.detach() if is_float(arg) and name not in self.inputs else arg for name, arg in pairs]
        return run_reference(self.primitive, args, options.batch_dims, self.broadcasts, pinned)


def _tangent_of(dual: Tensor) -> Tensor:
    primal, tangent = unpack_dual(dual, level=0)
    # A copy, because the reference may hand back an input's own tangent, or one tangent for two outputs.
    return torch.zeros_like(primal) if tangent is None else tangent.clone(memory_format=torch.contiguous_format)


@dataclass(kw_only=True)
class FromBackwardPrimitive(FromReference):
    """First-order reverse mode on the kernels. An output beyond the primitive's own is the pass-through."""

    backward: Primitive

    def is_differentiable(self, outputs: Tensors) -> Sequence[bool]:
        own = len(self.primitive.outputs)
        return [*super().is_differentiable(outputs[:own]), *[True] * len(outputs[own:])]

    def save(self, args: Sequence[Any], outputs: Tensors) -> Sequence[Any]:
        values = dict(zip((*self.primitive.names, *self.primitive.outputs), (*args, *outputs), strict=False))
        for name in self.backward.unsaved:
            if (tensor := values[name]) is not None:
                values[name] = zeros_like_spec(spec_of(tensor), tensor)
        return [values[name] for name in self.backward.names[len(self.backward.cotangents) : -1]]

    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors:
        names = self.primitive.names
        seeds = [seed for name, seed in zip(self.primitive.outputs, cotangents, strict=False) if name in self.outputs]
        seeds += cotangents[len(self.primitive.outputs) :]
        seeds += [None] * (len(self.backward.cotangents) - len(seeds))
        wanted = [needed[names.index(name)] for name in self.inputs]
        if not any(wanted):
            return [None] * len(names)
        results = as_tuple(options.bind(self.backward.op, *seeds, *saved, wanted))
        gradients = dict(zip(self.inputs, results, strict=True))
        return [gradients.get(name) for name in names]


@dataclass(kw_only=True)
class FromOtherOps(FromReference):
    """Rules that call ops through `bind`, so that derivatives of every order stay on the kernels."""

    vjp_rule: Rule
    jvp_rule: Rule

    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors:
        names = self.primitive.names
        values = self._values(saved, options)
        values |= {f"d_{name}": seed for name, seed in zip(self.primitive.outputs, cotangents, strict=True)}
        values["needs"] = {name for name, is_needed in zip(names, needed, strict=True) if is_needed}
        gradients = dict(zip(self.inputs, as_tuple(self.vjp_rule(values)), strict=True))
        return [gradients.get(name) for name in names]

    def jvp(self, args: Sequence[Any], outputs: Tensors, tangents: Tensors, options: Options) -> Tensors:
        values = self._values([unpack_dual(arg, level=0).primal if is_float(arg) else arg for arg in args], options)
        for name, tangent in zip(self.primitive.names, tangents, strict=True):
            values[f"d_{name}"] = tangent if tangent is None else tangent.to(values[name].dtype)
        return as_tuple(self.jvp_rule(values))

    def _values(self, args: Sequence[Any], options: Options) -> dict[str, Any]:
        def bind(op: Any, *operands: Any) -> Any:
            return options.bind(op.primitive, *operands)

        return dict(zip(self.primitive.names, args, strict=True), bind=bind)
