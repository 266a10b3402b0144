"""Running any primitive on DTensors: choose a split, redistribute, run on the local shards, wrap the results.

DTensor's `register_sharding` can only state placements. It could neither take a plain group list nor fit one to a
shard, so the rules enter through `torch.library.register_torch_dispatch`. Importing this module registers them.
"""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from hmops.core.backends import AUTO
from hmops.core.primitive import Primitive, unwrap
from hmops.core.registration import for_every_primitive, library
from hmops.core.signature import as_tuple
from hmops.core.torch_internals import hidden_from_dynamo
from hmops.distributed.compile_cache import key_by_rank
from hmops.distributed.grouped_matmul import LOCAL_FORMS
from hmops.distributed.splits import CONSTANTS, Split, forward_name, splits_of

# For one mesh dimension: the split, and the operand's placement that chose it. None is no split.
Choice = tuple[Split, Any] | None


def _mesh_of(primitive: Primitive, values: dict[str, Any]) -> DeviceMesh:
    """Any other plain tensor might be one rank's own data, and taking it as replicated would be silently wrong."""
    first, mesh = next((name, value.device_mesh) for name, value in values.items() if isinstance(value, DTensor))
    may_be_plain = *primitive.host_inputs, *CONSTANTS.get(forward_name(primitive), ())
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


def _check_groups(primitive: Primitive, values: dict[str, Any]) -> None:
    """Fitting a group list to a shard clamps it, which would hide a bad one from the local call's own check."""
    group_list = values["group_list"]
    if primitive.check_values and type(group_list) is Tensor and group_list.is_cpu and group_list.ndim == 1:
        primitive.check(primitive.rule(primitive.check_values), values)


def _run(primitive: Primitive, *args: Any, backend: str = AUTO, batch_dims: int = 0) -> Any:
    values = dict(zip(primitive.names, args, strict=True))
    mesh = _mesh_of(primitive, values)
    # Checked as a whole, so that every rank raises alike, and before any of them waits in a collective.
    specs = primitive.infer(primitive.specs(args, batch_dims))
    splits = list(splits_of(primitive, values, batch_dims))
    choices = [_choose(primitive, values, splits, dim) for dim in range(mesh.ndim)]
    working = [None if choice is None or choice[0].gathers else choice for choice in choices]

    placed = {
        name: _place(value, mesh, _placements(working, name, value.ndim, Replicate()))
        for name, value in values.items()
        if isinstance(value, Tensor)
    }
    local = values | {name: value.to_local() if isinstance(value, DTensor) else value for name, value in placed.items()}
    if type(local[primitive.anchor]) not in (Tensor, torch.nn.Parameter):  # a tracer's stand-in
        key_by_rank()
    call = functools.partial(primitive.op, backend=backend, batch_dims=batch_dims)
    if primitive.qualname in LOCAL_FORMS:
        _check_groups(primitive, values | {"group_list": local["group_list"]})
        results = LOCAL_FORMS[primitive.qualname](call, placed, *local.values())
    else:
        results = call(*local.values())

    def wrap(name: str, result: Tensor, sample_shape: Sequence[int]) -> Tensor:
        shape = torch.Size((*values[primitive.anchor].shape[:batch_dims], *sample_shape))
        otherwise = Partial() if result.is_floating_point() else Replicate()
        placements = _placements(working, name, len(shape), otherwise)
        whole = DTensor.from_local(result, mesh, placements, shape=shape, stride=_contiguous_strides(shape))
        return _place(whole, mesh, _placements(choices, name, len(shape), otherwise))

    outputs = zip(primitive.outputs, as_tuple(results), specs, strict=True)
    return unwrap([None if spec is None else wrap(name, result, spec.shape) for name, result, spec in outputs])


def _contiguous_strides(shape: Sequence[int]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for axis in reversed(range(len(shape) - 1)):
        strides[axis] = strides[axis + 1] * torch.sym_max(shape[axis + 1], 1)
    return tuple(strides)


def _accumulate(
    primitive: Primitive, main_grad: Tensor, x: Tensor, weight: Tensor, *groups: Any, **options: Any
) -> None:
    """Partial sums must be reduced to `main_grad`'s placement on their way in, so here the addition is not fused."""
    _mesh_of(primitive, dict(zip(primitive.names, (main_grad, x, weight, *groups), strict=True)))
    operands = x.to(main_grad.dtype), weight.to(main_grad.dtype)
    main_grad.add_(torch.ops.hmops.grouped_matmul_outer(*operands, *groups, **options))


def _register(primitive: Primitive) -> None:
    run: Any = _accumulate if primitive.qualname == "hmops::grouped_matmul_accumulate_" else _run

    def rule(cls: type, op: Any, types: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        with torch.no_grad():  # the op's own derivative has been recorded above this
            return run(primitive, *args, **kwargs)

    lib = library(primitive.op.namespace)
    torch.library.register_torch_dispatch(primitive.op, DTensor, hidden_from_dynamo(rule), lib=lib)


for_every_primitive(_register)
