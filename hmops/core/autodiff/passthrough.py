"""An input handed back as an output, with no copy, so that the backward kernel can add its cotangent for free.

A primitive may not alias its input. A thin op around it may, and is taken apart again below autograd.
"""

from collections.abc import Sequence
from typing import Any

from hmops.core.autodiff.autograd_kernel import Derivatives, autograd_kernel
from hmops.core.checks import is_dual
from hmops.core.primitive import Primitive
from hmops.core.signature import as_tuple
from hmops.core.torch_glue.batching import vmap_kernel
from hmops.core.torch_glue.registration import Entry
from hmops.core.torch_glue.torch_internals import OpOverload, hidden_from_dynamo


def define_passthrough(
    entry: Entry, primitive: Primitive, source: str, returns: Sequence[str], derivatives: Derivatives
) -> OpOverload:
    position = primitive.names.index(source)
    parameters = [p._replace(type="Tensor(a)") if p.name == source else p for p in primitive.parameters]
    op = entry.declare(f"{primitive.qualname}_passthrough", parameters, [*returns, "Tensor(a)"])

    def unfused(*args: Any, **options: Any) -> tuple[Any, ...]:
        return *as_tuple(primitive.op(*args, **options)), args[position].view_as(args[position])

    fused = autograd_kernel(primitive, lambda _, *args, **options: unfused(*args, **options), derivatives)

    def differentiated(keyset: Any, *args: Any, **options: Any) -> Any:
        # Forward mode gains nothing from the fusion, and is strict about a Function that returns a view.
        return unfused(*args, **options) if any(map(is_dual, args)) else fused(keyset, *args, **options)

    lib = entry.library
    lib.impl(op, unfused, "CompositeImplicitAutograd")
    lib.impl(op, unfused, "Functionalize")
    for device in ("CPU", "CUDA", "PrivateUse1"):  # the composite kernel would win over one for all of Autograd
        lib.impl(op, hidden_from_dynamo(differentiated), f"Autograd{device}", with_keyset=True)
    lib.impl(op, vmap_kernel(primitive, op), "FuncTorchBatched")
    return op
