"""The ways in which a primitive's work can be divided among the ranks along one mesh dimension."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from hmops.core.primitive import Primitive


class Split(NamedTuple):
    """`axes` names the sharded inputs and outputs. Other inputs are replicated; other float outputs are Partial."""

    axes: Mapping[str, int]
    # The op needs all of its inputs, so each rank does all the work, and only keeps its share of the outputs.
    gathers: bool = False
    # An input that every rank would add to its partial sum, and that must therefore be absent.
    without: str | None = None


# Axes count from the end here, because vmap adds its own in front.
_PARTICULAR = {
    "hmops::grouped_matmul": (
        Split({"x": -2, "y": -2}),
        Split({"weight": -3, "bias": -2}),  # experts: a rank's y is zero in the rows of the others' groups
        Split({"weight": -1, "bias": -1, "y": -1}),
        Split({"x": -1, "weight": -2}, without="bias"),
    ),
    "hmops::grouped_matmul_outer": (
        Split({"x": -1, "weight": -2}),
        Split({"x": -2, "y": -2}),
        Split({"weight": -1, "y": -1}),
    ),
    "hmops::moe_token_permute": (
        Split({"tokens": -1, "permuted": -1}),
        Split({"tokens": -2, "indices": -2, "permuted": -2}, gathers=True),
    ),
    "hmops::moe_token_unpermute": (
        Split({"permuted_tokens": -1, "y": -1}),
        Split({"permuted_tokens": -2, "probs": -2, "y": -2}, gathers=True),
    ),
}

# Modules keep these as buffers, which no parallel style turns into DTensors. Like host inputs, they may be plain.
CONSTANTS = {"hmops::mega_gate": ("correction_bias", "vision_bias")}
CONSTANTS["hmops::mega_gate_route"] = CONSTANTS["hmops::mega_gate"]


def forward_name(primitive: Primitive) -> str:
    return primitive.qualname.removesuffix("_backward") if primitive.cotangents else primitive.qualname


def splits_of(primitive: Primitive, values: Mapping[str, Any], batch_dims: int) -> Iterator[Split]:
    for axis in range(batch_dims):
        yield Split(dict.fromkeys((*primitive.names, *primitive.outputs), axis))
    if primitive.row_inputs:
        for axis in range(batch_dims, values[primitive.anchor].ndim - primitive.row_ndim):
            yield Split(dict.fromkeys(primitive.row_inputs | primitive.row_outputs, axis))
    for split in _PARTICULAR.get(forward_name(primitive), ()):
        if split.without is None or values[split.without] is None:
            # A gradient lies as its tensor does, so one split serves forward and backward.
            yield split._replace(axes={**split.axes, **{f"d_{name}": axis for name, axis in split.axes.items()}})
