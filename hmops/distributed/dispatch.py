"""Running any primitive on DTensors: choose a split, redistribute, run on the local shards, wrap the results.

DTensor's `register_sharding` can only state placements. It could neither take a plain group list nor fit one to a
shard, so the rules enter through `torch.library.register_torch_dispatch`. Importing this module registers them.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.library import Library

from hmops.core.dispatch.backends import AUTO
from hmops.core.primitive import Primitive, is_float, unwrap
from hmops.core.signature import as_tuple
from hmops.core.torch_glue.compile_cache import key_by_rank
from hmops.core.torch_glue.registration import for_every_primitive
from hmops.core.torch_glue.torch_internals import hidden_from_dynamo
from hmops.distributed.splits import Split, splits_of
from hmops.reference.sizes import larger

# For one mesh dimension: the split, and the operand's placement that chose it. None is no split.
Choice = tuple[Split, Any] | None


def _mesh_of(primitive: Primitive, values: dict[str, Any]) -> DeviceMesh:
    """Any other plain tensor might be one rank's own data, and taking it as replicated would be silently wrong."""
    first, mesh = next((name, value.device_mesh) for name, value in values.items() if isinstance(value, DTensor))
    may_be_plain = *primitive.host_inputs, *primitive.facts.constants
    for name, value in values.items():
        if isinstance(value, DTensor) and value.device_mesh != mesh:
            raise ValueError(f"{primitive.name}: {name} is on {value.device_mesh}, expected {mesh} like {first}")
        if isinstance(value, Tensor) and not isinstance(value, DTensor) and name not in may_be_plain:
            raise TypeError(f"{primitive.name}: {name} is a plain tensor, expected a DTensor like {first}")
    return mesh


def _choose(primitive: Primitive, values: dict[str, Any], splits: Sequence[Split], dim: int) -> Choice:
    """Follow the first operand that already lies as some split wants it. The anchor goes first, so tokens stay put."""
    for name in (primitive.anchor, *primitive.names):
        if not isinstance(value := values[name], DTensor):
            continue
        placement: Any = value.placements[dim]
        # Flattening [batch, sharded sequence] interleaves the shards. Independent rows do not mind.
        if type(placement) is Shard or (hasattr(placement, "split_factor") and name in primitive.row_inputs):
            for split in splits:
                if name in split.axes and split.axes[name] % value.ndim == placement.dim:
                    return split, placement
    return None


def _placements(choices: Iterable[Choice], name: str, ndim: int, otherwise: Placement) -> list[Placement]:
    def placement(split: Split, found: Any) -> Placement:
        if name not in split.axes:
            return Replicate() if split.gathers else otherwise
        axis = split.axes[name] % ndim
        return found if axis == found.dim else Shard(axis)

    return [Replicate() if choice is None else placement(*choice) for choice in choices]


def _place(value: Tensor, mesh: DeviceMesh, placements: list[Placement]) -> Tensor:
    if not isinstance(value, DTensor):
        if all(placement.is_replicate() for placement in placements):
            return value  # a list on the host stays there
        value = DTensor.from_local(value, mesh, [Replicate()] * mesh.ndim)
    return value if list(value.placements) == placements else value.redistribute(mesh, placements)


def _start(tensor: Any, axis: int) -> int:
    """Where this rank's shard begins along `axis`."""
    start, length = 0, tensor.shape[axis]
    for dim, placement in enumerate(getattr(tensor, "placements", ())):
        if placement.is_shard(axis % tensor.ndim):
            chunk = -(-length // tensor.device_mesh.size(dim))
            skipped = min(chunk * tensor.device_mesh.get_local_rank(dim), length)
            start, length = start + skipped, min(chunk, length - skipped)
    return start


def _run_locally(primitive: Primitive, values: dict[str, Any], placed: dict[str, Tensor], **options: Any) -> Any:
    local = values | {name: value.to_local() if isinstance(value, DTensor) else value for name, value in placed.items()}
    if type(local[primitive.anchor]) not in (Tensor, torch.nn.Parameter):  # a tracer's stand-in
        key_by_rank()

    def call(**changed: Any) -> Any:
        return primitive.op(*(local | changed).values(), **options)

    if (on_shard := primitive.facts.on_shard) is None:
        return call()
    # Fitting a list to a shard clamps it, which would hide a bad one from the local call's own check.
    lists = {name: local[name] for name in primitive.host_inputs if local[name] is not None}
    is_as_rules_see_it = not options["batch_dims"] and primitive.row_axes(values) in (None, 1)
    if primitive.check_values and is_as_rules_see_it and all(type(v) is Tensor and v.is_cpu for v in lists.values()):
        primitive.check(primitive.rule(primitive.check_values), values | lists)
    starts = {
        axis: _start(tensor, position)
        for name, tensor in placed.items()
        for axis in primitive.facts.axes_of(name)
        if (position := primitive.facts.position(name, axis))
    }
    return on_shard(local | {"call": call, "starts": starts})


def _run(primitive: Primitive, *args: Any, backend: str = AUTO, batch_dims: int = 0) -> Any:
    values = dict(zip(primitive.names, args, strict=True))
    mesh = _mesh_of(primitive, values)
    # Checked as a whole, so that every rank raises alike, and before any of them waits in a collective.
    inputs = primitive.specs(args, batch_dims)
    specs = primitive.infer(inputs)
    splits = list(splits_of(primitive, inputs, batch_dims))
    choices = [_choose(primitive, values, splits, dim) for dim in range(mesh.ndim)]
    working = [None if choice is None or choice[0].gathers else choice for choice in choices]

    placed = {
        name: _place(value, mesh, _placements(working, name, value.ndim, Replicate()))
        for name, value in values.items()
        if isinstance(value, Tensor)
    }
    results = _run_locally(primitive, values, placed, backend=backend, batch_dims=batch_dims)

    def wrap(name: str, result: Tensor, sample_shape: Sequence[int]) -> Tensor:
        shape = torch.Size((*values[primitive.anchor].shape[:batch_dims], *sample_shape))
        otherwise = Partial() if result.is_floating_point() else Replicate()
        placements = _placements(working, name, len(shape), otherwise)
        whole = DTensor.from_local(result, mesh, placements, shape=shape, stride=_contiguous_strides(shape))
        return _place(whole, mesh, _placements(choices, name, len(shape), otherwise)) if is_float(result) else whole

    outputs = zip(primitive.outputs, as_tuple(results), specs, strict=True)
    return unwrap([None if spec is None else wrap(name, result, spec.shape) for name, result, spec in outputs])


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * larger(shape[axis + 1], 1)
    return tuple(strides)


def _accumulate(primitive: Primitive, total: Tensor, *args: Any, **options: Any) -> None:
    """Partial sums must be reduced to the total's placement on their way in, so here the addition is not fused."""
    assert primitive.adds is not None
    _mesh_of(primitive, dict(zip(primitive.names, (total, *args), strict=True)))
    total.add_(primitive.adds.op(*(arg.to(total.dtype) if is_float(arg) else arg for arg in args), **options))


def _register(primitive: Primitive, library: Library) -> None:
    run: Any = _accumulate if primitive.adds else _run

    def rule(cls: type, op: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with torch.no_grad():  # the op's own derivative has been recorded above this
            return run(primitive, *primitive.with_defaults(args), **kwargs)

    torch.library.register_torch_dispatch(primitive.op, DTensor, hidden_from_dynamo(rule), lib=library)


for_every_primitive(_register)
