"""Running a primitive's reference in the open, where autograd can differentiate it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from hmops.core.dispatch.backends import AUTO
from hmops.core.primitive import Primitive, zeros_like_spec
from hmops.core.torch_glue.torch_internals import autocast_disabled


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
    for name, spec in primitive.zero_seeds(rule, specs).items():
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
