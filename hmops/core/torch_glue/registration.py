"""Entering an op's primitives into torch's dispatcher, and taking them out again."""

import sys
from collections.abc import Callable, Sequence

import torch
from torch.library import Library

from hmops.core.autodiff.autograd import Derivatives, autograd_kernel
from hmops.core.dispatch.execution import executor, forget_plans
from hmops.core.primitive import Primitive, registry
from hmops.core.signature import Parameter, schema
from hmops.core.torch_glue.batching import vmap_kernel
from hmops.core.torch_glue.torch_internals import OpOverload, destroy, hidden_from_dynamo

Extension = Callable[[Primitive, Library], None]

entries: dict[str, "Entry"] = {}  # nothing else may hold one: a library that is freed late unlists its successor's ops
_extensions: list[Extension] = []
_libraries: dict[Primitive, Library] = {}


class Entry:
    """All that one op has in the dispatcher."""

    def __init__(self, qualname: str) -> None:
        self.library = Library(qualname.partition("::")[0], "FRAGMENT")
        self.ops: list[OpOverload] = []
        self.primitives: list[Primitive] = []

    def declare(self, qualname: str, parameters: Sequence[Parameter], returns: Sequence[str]) -> OpOverload:
        namespace, name = qualname.split("::")
        self.library.define(name + schema(parameters, returns), tags=(torch.Tag.pt2_compliant_tag,))
        self.ops.append(getattr(getattr(torch.ops, namespace), name).default)
        return self.ops[-1]

    def register(self, primitive: Primitive, returns: Sequence[str], derivatives: Derivatives | None = None) -> None:
        op = primitive.op = self.declare(primitive.qualname, primitive.parameters, returns)
        self.library.impl(op, hidden_from_dynamo(executor(primitive)), "CompositeExplicitAutograd")
        torch.library.register_fake(op, primitive.fake, lib=self.library)
        if primitive.outputs:
            self.library.impl(op, vmap_kernel(primitive, op), "FuncTorchBatched")
        if derivatives is not None:
            kernel = autograd_kernel(primitive, op.redispatch, derivatives)
            self.library.impl(op, kernel, "Autograd", with_keyset=True)
        self.primitives.append(primitive)
        registry[primitive.qualname], _libraries[primitive] = primitive, self.library
        for extend in _extensions:
            extend(primitive, self.library)

    def register_derivative(self, primitive: Primitive, derivatives: Derivatives) -> None:
        # An unwanted result is None under a plain Tensor, as in torch's own backward ops. With `Tensor?` there would
        # be no fallback for autograd's `is_grads_batched`.
        self.register(primitive, ["Tensor"] * len(primitive.outputs), derivatives)

    def remove(self) -> None:
        for primitive in self.primitives:
            del registry[primitive.qualname], _libraries[primitive]
        destroy(self.library, self.ops)
        forget_plans()
        forget_compiled_code()


def forget_compiled_code() -> None:
    """It finds an op by name, but has the old rules built in."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def is_taken(qualname: str) -> bool:
    namespace, _, name = qualname.partition("::")
    return qualname in registry or hasattr(getattr(torch.ops, namespace), name)


def for_every_primitive(extend: Extension) -> None:
    """Call `extend` on each primitive that exists, and on each that is defined from now on."""
    _extensions.append(extend)
    for primitive, library in list(_libraries.items()):
        extend(primitive, library)
