"""Derivatives that come from running a primitive's plain-torch reference where autograd can see into it."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from hmops.core.autodiff.autograd_kernel import Options, Tensors
from hmops.core.autodiff.lost_derivatives import refusing_lost_derivatives
from hmops.core.dispatch.backends import AUTO
from hmops.core.primitive import Primitive, is_float, spec_of, zeros_like_spec
from hmops.core.torch_glue.torch_internals import autocast_disabled


@dataclass
class FromReference:
    """Differentiates the plain-torch reference: for whatever no other rule gives."""

    primitive: Primitive
    inputs: Collection[str]  # the differentiable ones
    outputs: Collection[str]
    broadcasts: bool
    pinned: Collection[str] = ()  # integer outputs that the reference takes as keywords
    saved_for: Mapping[str, Collection[str]] = field(default_factory=dict)

    def is_differentiable(self, outputs: Tensors) -> Sequence[bool]:
        pairs = zip(self.primitive.outputs, outputs, strict=True)
        return [name in self.outputs and is_float(output) for name, output in pairs]

    @property
    def saved_names(self) -> Sequence[str]:
        return self.primitive.names

    def save(self, args: Sequence[Any], outputs: Tensors, needed: Sequence[bool], options: Options) -> Sequence[Any]:
        return args

    def worth_saving(self, args: Sequence[Any], needed: Sequence[bool]) -> dict[str, Any]:
        """The arguments by name, with zeros for those that only gradients which nobody needs would read."""
        names = self.primitive.names
        values = dict(zip(names, args, strict=True))
        for name, readers in self.saved_for.items():
            if (tensor := values[name]) is not None and not any(needed[names.index(reader)] for reader in readers):
                values[name] = _zeros_laid_out_like(tensor) if readers else zeros_like_spec(spec_of(tensor), tensor)
        return values

    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors:
        # A view sheds the wrappers of torch.func levels that have exited, which torch.func.vjp would trip over.
        saved = [arg.view_as(arg) if isinstance(arg, Tensor) else arg for arg in saved]
        varied = [i for i, name in enumerate(self.primitive.names) if needed[i] and name in self.inputs]
        given = {i: cotangent for i, cotangent in enumerate(cotangents) if cotangent is not None}
        gradients: dict[int, Tensor] = {}

        def reference(primals: dict[int, Tensor]) -> dict[int, Any]:
            outputs = self.run([primals.get(i, arg) for i, arg in enumerate(saved)], {}, options)
            return {i: torch.zeros_like(given[i]) if outputs[i] is None else outputs[i] for i in given}

        if varied:
            _, pull_back, *_ = torch.func.vjp(reference, {i: saved[i] for i in varied})
            with autocast_neutralised(saved[varied[0]].device):
                (gradients,) = pull_back(given)
        return [gradients.get(i) for i in range(len(needed))]

    def jvp(self, args: Sequence[Any], outputs: Tensors, tangents: Tensors, options: Options) -> Tensors:
        named = zip(self.primitive.outputs, outputs, strict=True)
        pinned = {name: output for name, output in named if name in self.pinned and output is not None}
        duals = self.run(args, pinned, options, is_jvp=True)
        return [None if dual is None else _tangent_of(dual) for dual in duals]

    def run(self, args: Sequence[Any], pinned: dict[str, Tensor], options: Options, is_jvp: bool = False) -> Tensors:
        pairs = zip(self.primitive.names, args, strict=True)
        args = [arg.detach() if is_float(arg) and name not in self.inputs else arg for name, arg in pairs]
        with refusing_lost_derivatives(self.primitive, args, is_jvp) as watch:
            results = run_reference(self.primitive, args, options.batch_dims, self.broadcasts, pinned, options.backend)
        if watch:
            watch.check_results(results)
        return results


def _zeros_laid_out_like(tensor: Tensor) -> Tensor:
    """One line of them, so that a rule still sees which axis is innermost, and a kernel need not copy its rows."""
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    line = [size if isinstance(stride, int) and stride == 1 else 1 for size, stride in axes]  # a symbol cannot tell
    return tensor.new_zeros(line).expand(tensor.shape)


def _tangent_of(dual: Tensor) -> Tensor | None:
    tangent = unpack_dual(dual, level=0).tangent
    # A copy, because the reference may hand back an input's own tangent, or one tangent for two outputs.
    return None if tangent is None else tangent.clone(memory_format=torch.contiguous_format)


@contextmanager
def autocast_neutralised(device: torch.device) -> Iterator[None]:
    """Each outer level of torch.func turns autocast back on, so it is also told to cast to float32."""
    if not torch.amp.is_autocast_available(device.type):
        yield
        return
    dtype = torch.get_autocast_dtype(device.type)
    torch.set_autocast_dtype(device.type, torch.float32)
    try:
        with autocast_disabled():
            yield
    finally:
        torch.set_autocast_dtype(device.type, dtype)


def run_reference(
    primitive: Primitive,
    args: Sequence[Any],
    batch_dims: int,
    broadcasts: bool,
    pinned: dict[str, Tensor],
    backend: str = AUTO,
) -> list[Tensor | None]:
    """`pinned` holds integer outputs that the kernel has chosen, and that the reference must not choose anew.

    A tangent's rule binds other ops on `backend`, and the zeros that it gives as None stay None.
    """
    specs = primitive.specs(args, batch_dims)
    outputs = primitive.infer(specs)
    values = dict(zip(primitive.names, args, strict=True))
    anchor = values[primitive.anchor]
    batch = anchor.shape[:batch_dims]

    if batch and not broadcasts:
        # torch.vmap cannot be entered from inside a jvp rule, so a reference that knows no batch axes is unrolled.
        def sample(i: int) -> list[Tensor | None]:
            sliced = [arg[i] if isinstance(arg, Tensor) else arg for arg in args]
            choices = {name: chosen[i] for name, chosen in pinned.items()}
            return run_reference(primitive, sliced, batch_dims - 1, False, choices, backend)

        samples: list[Any] = [sample(i) for i in range(batch[0])]
        if not samples:
            return [spec and zeros_like_spec(spec, anchor, batch) for spec in outputs]
        return [None if column[0] is None else torch.stack(column) for column in zip(*samples, strict=True)]

    rule = primitive.rule(primitive.reference)
    for name, spec in primitive.absent_vectors(rule, specs).items():
        values[name], specs[name] = zeros_like_spec(spec, anchor, batch), spec
    row_axes = primitive.row_axes(specs)
    for name, spec in primitive.flat_specs(specs, row_axes).items():
        if name in primitive.row_inputs and spec is not None:
            values[name] = values[name].reshape((*batch, *spec.shape))
    flat = primitive.flat_outputs(outputs, row_axes)
    wanted = values["wanted"] = primitive.Outputs(*(s and s._replace(shape=(*batch, *s.shape)) for s in flat))
    extra: dict[str, Any] = {name: tensor.reshape(getattr(wanted, name).shape) for name, tensor in pinned.items()}
    if primitive.is_tangent:
        values["backend"], extra["batch_dims"] = backend, batch_dims
    with autocast_neutralised(anchor.device):
        results = rule.function(**{name: values[name] for name in rule.names}, **extra)
    if primitive.is_tangent and len(results) == len(wanted):
        wanted = tuple(None if result is None else spec for result, spec in zip(results, wanted, strict=True))
    conformed = primitive.conform(results, wanted, anchor, "the reference")
    pairs = zip(conformed, outputs, strict=True)
    return [None if result is None or spec is None else result.reshape((*batch, *spec.shape)) for result, spec in pairs]
