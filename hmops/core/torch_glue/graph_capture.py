"""Keeping a compiled call out of CUDA graphs and NPU graphs when its lists pass through the host.

Compilers go by the tag `cudagraph_unsafe`, which belongs to an overload and not to a call. So a primitive that takes
lists has a second overload with that tag, and torch.compile's trace gets it for just the calls that need it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch.library import Library

from hmops.core.dispatch.backends import AUTO
from hmops.core.dispatch.choice import choose
from hmops.core.dispatch.execution import why_not_capturable
from hmops.core.primitive import Primitive
from hmops.core.torch_glue import torch_internals as internals
from hmops.kernels.interface import Spec

OVERLOAD = "outside_graph"


def add_outside_graph_overload(primitive: Primitive, library: Library) -> None:
    if not primitive.host_inputs:
        return
    name = f"{primitive.op.name().partition('::')[2]}.{OVERLOAD}"
    signature = internals.schema_of(primitive.op).removeprefix(primitive.op.name())
    library.define(name + signature, tags=(*primitive.op.tags, torch.Tag.cudagraph_unsafe))
    outside_graph = getattr(primitive.op.overloadpacket, OVERLOAD)

    def run(*args: Any, **options: Any) -> Any:
        return primitive.op(*args, **options)

    library.impl(name, internals.hidden_from_dynamo(run), "CompositeExplicitAutograd")
    torch.library.register_fake(outside_graph, primitive.fake, lib=library)

    def trace(mode: Any, op: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        # An exported program keeps the plain op, and comes here again if it is compiled.
        if not internals.is_exporting() and _must_stay_outside(primitive, primitive.with_defaults(args), **kwargs):
            op = outside_graph
        return mode.__torch_dispatch__(op, types, args, kwargs)

    # Functionalization sees every call of forward and backward, after vmap, autograd and DTensor have had their turn.
    torch.library.register_torch_dispatch(primitive.op, internals.FunctionalTensorMode, trace, lib=library)


def _must_stay_outside(primitive: Primitive, args: Sequence[Any], backend: str = AUTO, batch_dims: int = 0) -> bool:
    """It goes by the kernel for the traced sizes. If other sizes get one that cannot be captured, that call raises."""
    specs = primitive.specs(args, batch_dims)
    if specs[primitive.anchor].device.type in ("cpu", "meta") or all(specs[n] is None for n in primitive.host_inputs):
        return False
    row_axes = primitive.row_axes(specs)
    call = {name: _as_traced(value) for name, value in primitive.flat_specs(specs, row_axes).items()}
    wanted = primitive.flat_outputs(tuple(map(_as_traced, primitive.infer(specs))), row_axes)
    _, kernel = choose(primitive, backend, call | {"wanted": wanted}, batch_dims > 0)
    return kernel is not None and why_not_capturable(primitive, specs, kernel) is not None


def _as_traced(value: Any) -> Any:
    """With plain numbers for symbolic ones, so that asking the kernels ties the graph to no size."""
    if isinstance(value, Spec):
        return value._replace(shape=tuple(map(internals.traced_value, value.shape)))
    return internals.traced_value(value)
