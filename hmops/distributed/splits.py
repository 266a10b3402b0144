"""The ways in which a primitive's work can be divided among the ranks along one mesh dimension."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from hmops.core.primitive import Primitive


class Split(NamedTuple):
    """`axes` names the sharded inputs and outputs. Other inputs are replicated; other float outputs are Partial."""

    axes: dict[str, int]
    # The op needs all of its inputs, so each rank does all the work, and only keeps its share of the outputs.
    gathers: bool = False


def splits_of(primitive: Primitive, specs: dict[str, Any], batch_dims: int) -> Iterator[Split]:
    facts, names = primitive.facts, (*primitive.names, *primitive.outputs)

    def along(*axes: str) -> dict[str, int]:
        return {name: position for name in names if (position := facts.position(name, *axes))}

    for axis in range(batch_dims):
        yield Split(dict.fromkeys(names, axis))
    for axis in range(primitive.row_axes(specs) or 0):
        yield Split(dict.fromkeys(primitive.row_inputs | primitive.row_outputs, batch_dims + axis))
    for name in (*facts.independent, *facts.summed_axes(specs)):
        yield Split(along(name))
    if facts.gathered:
        yield Split(along(*facts.gathered), gathers=True)
