"""An input handed back as an output, with no copy, so that the backward kernel can add its cotangent for free.

A primitive may not alias its input. A thin op around it may, and is taken apart again below autograd.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from hmops.core.autograd import Derivatives, Options, Tensors, autograd_kernel
from hmops.core.batching import vmap_rule
from hmops.core.primitive import Primitive
from hmops.core.registration import declare, library
from hmops.core.signature import as_tuple
from hmops.core.torch_internals import OpOverload


@dataclass
class _WithPassthrough:
    inner: Derivatives

    def is_differentiable(self, outputs: Tensors) -> Sequence[bool]:
        return [*self.inner.is_differentiable(outputs[:-1]), True]

    def save(self, args: Sequence[Any], outputs: Tensors) -> Sequence[Any]:
        return self.inner.save(args, outputs[:-1])

    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors:
        return self.inner.vjp(saved, cotangents, needed, options)

    def jvp(self, args: Sequence[Any], outputs: Tensors, tangents: Tensors, options: Options) -> Tensors:
        raise AssertionError("dual tensors take the unfused path")


def define_passthrough(primitive: Primitive, source: str, returns: Sequence[str], inner: Derivatives) -> OpOverload:
    position = primitive.names.index(source)
    parameters = [p._replace(type="Tensor(a)") if p.name == source else p for p in primitive.parameters]
    op = declare(f"{primitive.qualname}_passthrough", parameters, [*returns, "Tensor(a)"])

    def unfused(*args: Any, **options: Any) -> tuple[Any, ...]:
        return *as_tuple(primitive.op(*args, **options)), args[position].view_as(args[position])

    fused = autograd_kernel(
        primitive.name, lambda _, *args, **options: unfused(*args, **options), _WithPassthrough(inner)
    )

    def differentiated(keyset: Any, *args: Any, **options: Any) -> Any:
        return unfused(*args, **options) if any(map(_is_dual, args)) else fused(keyset, *args, **options)

    lib = library(op.namespace)
    lib.impl(op, unfused, "CompositeImplicitAutograd")
    lib.impl(op, unfused, "Functionalize")
    for device in ("CPU", "CUDA", "PrivateUse1"):  # the composite kernel would win over one for all of Autograd
        lib.impl(op, differentiated, f"Autograd{device}", with_keyset=True)
    torch.library.register_vmap(op, vmap_rule(primitive, op), lib=lib)
    return op


def _is_dual(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and torch.autograd.forward_ad.unpack_dual(value, level=0).tangent is not None
