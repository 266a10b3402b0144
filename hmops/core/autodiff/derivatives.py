"""Where derivatives come from: the reference, a backward primitive, or rules made of other ops."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from hmops.core.autodiff.autograd import Options, Tensors
from hmops.core.autodiff.tracing import autocast_neutralised, run_reference
from hmops.core.checks import check_dtype, check_shape
from hmops.core.primitive import Primitive, is_float, spec_of, zeros_like_spec
from hmops.core.signature import Rule, as_tuple
from hmops.core.torch_glue.torch_internals import view_root


@dataclass
class FromReference:
    """Differentiates the plain-torch reference: for all that no explicit rule gives."""

    primitive: Primitive
    inputs: Collection[str]  # the differentiable ones
    outputs: Collection[str]
    broadcasts: bool
    pinned: Collection[str] = ()
    saved_for: Mapping[str, Collection[str]] = field(default_factory=dict)

    def is_differentiable(self, outputs: Tensors) -> Sequence[bool]:
        pairs = zip(self.primitive.outputs, outputs, strict=True)
        return [name in self.outputs and is_float(output) for name, output in pairs]

    @property
    def saved_names(self) -> Sequence[str]:
        return self.primitive.names

    def save(self, args: Sequence[Any], outputs: Tensors, needed: Sequence[bool]) -> Sequence[Any]:
        return args

    def _worth_saving(self, args: Sequence[Any], needed: Sequence[bool]) -> dict[str, Any]:
        """The arguments by name, with zeros for those that only gradients which nobody needs would read."""
        names = self.primitive.names
        values = dict(zip(names, args, strict=True))
        for name, readers in self.saved_for.items():
            if values[name] is not None and not any(needed[names.index(reader)] for reader in readers):
                values[name] = _zeros_laid_out_like(values[name])
        return values

    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors:
        # A view sheds the wrappers of torch.func levels that have exited, which torch.func.vjp would trip over.
        saved = [arg.view_as(arg) if isinstance(arg, Tensor) else arg for arg in saved]
        varied = [i for i, name in enumerate(self.primitive.names) if needed[i] and name in self.inputs]
        seeds = {i: cotangent for i, cotangent in enumerate(cotangents) if cotangent is not None}
        gradients: dict[int, Tensor] = {}

        def reference(primals: dict[int, Tensor]) -> dict[int, Any]:
            outputs = self.run([primals.get(i, arg) for i, arg in enumerate(saved)], {}, options)
            return {i: torch.zeros_like(seed) if outputs[i] is None else outputs[i] for i, seed in seeds.items()}

        if varied:
            _, pull_back, *_ = torch.func.vjp(reference, {i: saved[i] for i in varied})
            with autocast_neutralised(saved[varied[0]].device):
                (gradients,) = pull_back(seeds)
        return [gradients.get(i) for i in range(len(needed))]

    def jvp(self, args: Sequence[Any], outputs: Tensors, tangents: Tensors, options: Options) -> Tensors:
        named = zip(self.primitive.outputs, outputs, strict=True)
        pinned = {name: output for name, output in named if name in self.pinned and output is not None}
        return [None if dual is None else _tangent_of(dual) for dual in self.run(args, pinned, options)]

    def run(self, args: Sequence[Any], pinned: dict[str, Tensor], options: Options) -> Tensors:
        pairs = zip(self.primitive.names, args, strict=True)
        args = [arg.detach() if is_float(arg) and name not in self.inputs else arg for name, arg in pairs]
        return run_reference(self.primitive, args, options.batch_dims, self.broadcasts, pinned, options.backend)


def _zeros_laid_out_like(tensor: Tensor) -> Tensor:
    """One line of them, so that a rule still sees which axis is innermost, and a kernel need not copy its rows."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    line = [size if isinstance(stride, int) and stride == 1 else 1 for size, stride in axes]  # a symbol cannot tell
    return tensor.new_zeros(line).expand(tensor.shape)


def primals_and_tangents(names: Sequence[str], args: Sequence[Any], tangents: Tensors, prefix: str) -> dict[str, Any]:
    """By name. torch lets a tangent have another dtype than its primal, and a rule should not have to."""
    values = {}
    for name, arg, tangent in zip(names, args, tangents, strict=True):
        values[name] = unpack_dual(arg, level=0).primal if is_float(arg) else arg
        if tangent is not None:
            values[prefix + name] = tangent.to(arg.dtype)
    return values


def unshared(results: Sequence[Tensor | None], args: Sequence[Any]) -> list[Tensor | None]:
    """A rule may hand back an input's own tangent, which a change in place of the output would then spoil."""
    taken = [view_root(arg) for arg in args if isinstance(arg, Tensor)]
    fresh: list[Tensor | None] = []
    for result in results:
        if result is not None:
            result = result.clone() if any(view_root(result) is root for root in taken) else result
            taken.append(view_root(result))
        fresh.append(result)
    return fresh


def _tangent_of(dual: Tensor) -> Tensor | None:
    tangent = unpack_dual(dual, level=0).tangent
    # A copy, because the reference may hand back an input's own tangent, or one tangent for two outputs.
    return None if tangent is None else tangent.clone(memory_format=torch.contiguous_format)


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

    def save(self, args: Sequence[Any], outputs: Tensors, needed: Sequence[bool]) -> Sequence[Any]:
        values = self._worth_saving(args, needed) | dict(zip(self.primitive.outputs, outputs, strict=False))
        for name in self.backward.unsaved:
            if (tensor := values[name]) is not None:
                values[name] = zeros_like_spec(spec_of(tensor), tensor)
        for name, device_types in self.primitive.saved_on.items():
            if values[name] is not None and values[name].device.type not in device_types:
                values[name] = None
        return [values[name] for name in self.saved_names]

    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors:
        names = self.primitive.names
        seeds = [seed for name, seed in zip(self.primitive.outputs, cotangents, strict=False) if name in self.outputs]
        seeds += cotangents[len(self.primitive.outputs) :]
        seeds += [None] * (len(self.backward.seeds) - len(seeds))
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

    @property
    def saved_names(self) -> Sequence[str]:
        return [*self.primitive.names, *[f"d_{name}" for name in self.primitive.outputs]]

    def save(self, args: Sequence[Any], outputs: Tensors, needed: Sequence[bool]) -> Sequence[Any]:
        """The arguments that the rule asks for, then the zeros that stand in for absent cotangents."""
        values = self._worth_saving(args, needed)
        zeros = [None if out is None else zeros_like_spec(spec_of(out), out) for out in outputs]
        return [*[value if name in self.vjp_rule.names else None for name, value in values.items()], *zeros]

    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors:
        if not self.primitive.is_registered:  # `bind` would call the new op
            raise RuntimeError(f"{self.primitive.qualname} has been defined again since this forward ran")
        names = self.primitive.names
        values = dict(zip(names, saved, strict=False), bind=options.bind_op)
        for name, seed, zeros in zip(self.saved_names[len(names) :], cotangents, saved[len(names) :], strict=True):
            if seed is not None and name[2:] in self.outputs:
                check_shape(f"{self.primitive.name}: {name}", seed, *zeros.shape)
                check_dtype(f"{self.primitive.name}: {name}", seed, zeros.dtype)
            values[name] = zeros if seed is None and name not in self.vjp_rule.takes_none else seed
        values["needs"] = {name for name, is_needed in zip(names, needed, strict=True) if is_needed}
        gradients = dict(zip(self.inputs, as_tuple(self.vjp_rule.by_keyword(values)), strict=True))
        return [gradients.get(name) for name in names]

    def jvp(self, args: Sequence[Any], outputs: Tensors, tangents: Tensors, options: Options) -> Tensors:
        values = dict.fromkeys(f"d_{name}" for name in self.inputs) | {"bind": options.bind_op}
        values |= primals_and_tangents(self.primitive.names, args, tangents, "d_")
        return unshared(as_tuple(self.jvp_rule(values)), list(values.values()))
