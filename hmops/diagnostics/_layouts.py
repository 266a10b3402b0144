"""A call's layouts, from what its op declares: where the token rows lie, which are padding, and where -inf is meant."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from hmops.core.primitive import Primitive, registry
from hmops.diagnostics._format import Layout
from hmops.diagnostics._rows import runs
from hmops.tolerance import token_axes

Runs = tuple[tuple[int, int], ...]


def layouts_of(
    primitive: Primitive, args: dict[str, Any], outputs: Mapping[str, Tensor], batch_dims: int
) -> tuple[dict[str, Layout], dict[str, Layout]]:
    """Of a call's tensor inputs, and of its outputs."""
    facts = primitive.facts
    leading = args[primitive.anchor].ndim - primitive.row_ndim - batch_dims if primitive.row_inputs else 0
    padding = _padding(primitive, args, batch_dims, leading)

    def layout(name: str, tensor: Tensor) -> Layout:
        row_axes = token_axes(primitive, name, tensor.ndim, args[primitive.anchor].ndim, batch_dims)
        position = facts.position(name, *facts.tokens)
        padded = padding.get(facts.axes_of(name)[position], ()) if position else ()
        shape, is_stored = tuple(tensor.shape), name not in primitive.unsaved
        return Layout(tensor.dtype, shape, tensor.stride(), row_axes, padded, name in facts.masks, is_stored)

    inputs = {name: layout(name, value) for name, value in args.items() if isinstance(value, Tensor)}
    return inputs, {name: layout(name, tensor) for name, tensor in outputs.items()}


def stage_layout(primitive: Primitive, port: str, value: Tensor, has_rows: bool) -> Layout:
    """The reference sees one row axis. Unless a port's axes are declared, its tokens come next."""
    facts, leading = primitive.facts, int(bool(primitive.row_inputs))
    position = facts.position(port, *facts.tokens)
    row_axes = (*range(leading), *([value.ndim + position if position else leading] if facts.tokens else []))
    return Layout(value.dtype, tuple(value.shape), (), row_axes if has_rows else (), may_mask=port in facts.masks)


def forward_outputs(derivative: Primitive) -> tuple[str, ...]:
    """The outputs of the forward that this is a derivative of, if it is one."""
    forward = registry.get(derivative.qualname.removesuffix(f"_{derivative.kind}"))
    return () if forward is None or forward is derivative else forward.outputs


def _padding(primitive: Primitive, args: dict[str, Any], batch_dims: int, leading: int) -> dict[str, Runs]:
    if (rule := primitive.facts.padding) is None:
        return {}
    lists = {name: args[name].cpu() for name in primitive.host_inputs if args[name] is not None}
    marks = defaultdict(list)
    for _, sample in primitive.samples(args | lists, batch_dims):
        for axis, ignored in rule(primitive.flat_values(sample, leading)).items():
            marks[axis].append(ignored.flatten())
    return {axis: runs(torch.cat(parts).nonzero().flatten().tolist()) for axis, parts in marks.items()}
