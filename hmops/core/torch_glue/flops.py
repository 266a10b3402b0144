"""Every op's FLOPs in `torch.utils.flop_counter`. Importing this module registers them."""

import math
from typing import Any

from torch import Tensor
from torch.library import Library
from torch.utils.flop_counter import register_flop_formula

from hmops.core.primitive import Primitive
from hmops.core.torch_glue.registration import for_every_primitive


def _count(primitive: Primitive, *args: Any, batch_dims: int = 0, **_: Any) -> Any:
    if primitive.flops is None:
        return 0
    specs = primitive.specs(args, batch_dims)
    row_axes, rule = primitive.row_axes(specs), primitive.flops
    call = primitive.flat_specs(specs, row_axes) | dict.fromkeys(primitive.host_inputs)
    call["wanted"] = primitive.flat_outputs(primitive.infer(specs), row_axes)
    values = dict(zip(primitive.names, primitive.with_defaults(args), strict=True))
    lists = {
        name: values[name].cpu()
        for name in primitive.host_inputs - primitive.unsaved
        if name in rule.names and type(values[name]) is Tensor and not values[name].is_meta  # else it has no values
    }
    if not lists:
        return math.prod(values[primitive.anchor].shape[:batch_dims]) * rule(call)
    samples = primitive.samples(lists | {primitive.anchor: values[primitive.anchor].detach()}, batch_dims)
    return sum(rule(call | primitive.flat_values({k: sample[k] for k in lists}, row_axes)) for _, sample in samples)


def _register(primitive: Primitive, _: Library) -> None:
    def formula(*args: Any, **options: Any) -> Any:
        return _count(primitive, *args, **options)

    register_flop_formula(primitive.op.overloadpacket, get_raw=True)(formula)


for_every_primitive(_register)
