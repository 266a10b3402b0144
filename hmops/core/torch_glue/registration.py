"""Entering an op's primitives into torch's dispatcher.

Nothing is ever taken out, for another thread or an earlier trace may point into it. When an op is defined again, the
new definition gets dispatcher names of its own, and the op's names in `torch.ops` are turned to those.
"""

import itertools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.library import Library

from hmops.core.autodiff.autograd_kernel import Derivatives, autograd_kernel
from hmops.core.dispatch.execution import executor, forget_plans
from hmops.core.primitive import Primitive, registry
from hmops.core.signature import Parameter, schema
from hmops.core.torch_glue.batching import vmap_kernel
from hmops.core.torch_glue.graph_capture import add_outside_graph_overload
from hmops.core.torch_glue.torch_internals import OpOverload, hidden_from_dynamo, publish_as

Extension = Callable[[Primitive, Library], None]

entries: dict[str, "Entry"] = {}  # each op's current definition
_every_entry: list["Entry"] = []  # a Library that is freed takes its ops with it
_owners: dict[str, str] = {}  # the op for which each name was first declared
_extensions: list[Extension] = []


class Entry:
    """All that one definition of an op has in the dispatcher. Nobody sees it before `publish`."""

    def __init__(self, qualname: str) -> None:
        self.qualname = qualname
        self.library = Library(qualname.partition("::")[0], "FRAGMENT")
        self.ops: dict[str, OpOverload] = {}
        self.primitives: list[Primitive] = []
        _every_entry.append(self)

    def declare(self, qualname: str, parameters: Sequence[Parameter], returns: Sequence[str]) -> OpOverload:
        namespace, name = qualname.split("::")
        ops = getattr(torch.ops, namespace)
        if hasattr(ops, name) and _owners.get(qualname) != self.qualname:
            raise ValueError(f"define_op: {self.qualname} needs the name {qualname}, which another op has")
        candidates = itertools.chain([name], (f"{name}__{number}" for number in itertools.count(2)))
        free = next(candidate for candidate in candidates if not hasattr(ops, candidate))
        self.library.define(free + schema(parameters, returns), tags=(torch.Tag.pt2_compliant_tag,))
        _owners[qualname], self.ops[qualname] = self.qualname, getattr(ops, free).default
        return self.ops[qualname]

    def register(self, primitive: Primitive, returns: Sequence[str], derivatives: Derivatives | None = None) -> None:
        op = primitive.op = self.declare(primitive.qualname, primitive.parameters, returns)
        self.library.impl(op, hidden_from_dynamo(executor(primitive)), "CompositeExplicitAutograd")
        torch.library.register_fake(op, primitive.fake, lib=self.library)
        if primitive.outputs:
            self.library.impl(op, vmap_kernel(primitive, op), "FuncTorchBatched")
        if derivatives is not None:
            kernel = autograd_kernel(primitive, op.redispatch, derivatives)
            self.library.impl(op, kernel, "Autograd", with_keyset=True)
        # A new overload changes the hash of the op's packet, so it comes before an extension can put that in a table.
        add_outside_graph_overload(primitive, self.library)
        self.primitives.append(primitive)
        for extend in _extensions:
            extend(primitive, self.library)

    def register_derivative(self, primitive: Primitive, derivatives: Derivatives) -> None:
        # An unwanted result is None under a plain Tensor, as in torch's own backward ops. With `Tensor?` there would
        # be no fallback for autograd's `is_grads_batched`.
        self.register(primitive, ["Tensor"] * len(primitive.outputs), derivatives)

    def register_alias(self, qualname: str, primitive: Primitive, returns: Sequence[str]) -> None:
        def call(*args: Any, **options: Any) -> Any:
            return primitive.op(*args, **options)

        op = self.declare(qualname, primitive.parameters, returns)
        for key in ("CompositeImplicitAutograd", "FuncTorchBatched"):
            self.library.impl(op, hidden_from_dynamo(call), key)

    def publish(self) -> None:
        """Make this the definition that the op's names mean. Nothing here can fail."""
        previous, entries[self.qualname] = entries.get(self.qualname, self), self
        for qualname, op in self.ops.items():
            publish_as(op, qualname)
        for primitive in self.primitives:
            registry[primitive.qualname] = registry[primitive.op.name()] = primitive
        if previous is not self:
            for primitive in previous.primitives:
                primitive.is_replaced = True
            for name in [name for name, primitive in registry.items() if primitive.is_replaced]:
                del registry[name]
            forget_plans()
            forget_compiled_code()


def forget_compiled_code() -> None:
    """It finds an op by name, but has the old rules built in."""
    if "torch._dynamo" in sys.modules:
        torch.compiler.reset()


def for_every_primitive(extend: Extension) -> None:
    """Call `extend` on each primitive that exists, and on each that is defined from now on."""
    _extensions.append(extend)
    for entry in list(entries.values()):
        for primitive in entry.primitives:
            extend(primitive, entry.library)
