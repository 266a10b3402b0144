"""Entering primitives into torch's dispatcher."""

import functools
from collections.abc import Callable, Sequence

import torch

from hmops.core.batching import vmap_kernel
from hmops.core.execution import executor
from hmops.core.primitive import Primitive, registry
from hmops.core.signature import Parameter, schema
from hmops.core.torch_internals import OpOverload, hidden_from_dynamo

_extensions: list[Callable[[Primitive], None]] = []


@functools.cache
def library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "FRAGMENT")


def declare(qualname: str, parameters: Sequence[Parameter], returns: Sequence[str]) -> OpOverload:
    namespace, name = qualname.split("::")
    library(namespace).define(name + schema(parameters, returns), tags=(torch.Tag.pt2_compliant_tag,))
    return getattr(getattr(torch.ops, namespace), name).default


def register(primitive: Primitive, returns: Sequence[str]) -> None:
    """Everything but derivatives."""
    op = primitive.op = declare(primitive.qualname, primitive.parameters, returns)
    lib = library(op.namespace)
    lib.impl(op, hidden_from_dynamo(executor(primitive)), "CompositeExplicitAutograd")
    torch.library.register_fake(op, primitive.fake, lib=lib)
    if primitive.outputs:
        lib.impl(op, vmap_kernel(primitive, op), "FuncTorchBatched")
    registry[primitive.qualname] = primitive
    for extend in _extensions:
        extend(primitive)


def for_every_primitive(extend: Callable[[Primitive], None]) -> None:
    """Call `extend` on each primitive that exists, and on each that is defined from now on."""
    _extensions.append(extend)
    for primitive in list(registry.values()):
        extend(primitive)
