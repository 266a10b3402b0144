"""Modules that transformers' `DistributedConfig` has split among ranks, by tensor or expert parallelism.

transformers sets a function on each such module that communicates, makes the parameters local, and calls the forward
that the module had when it was loaded. Patching keeps that function, and points it at the forward of the new class.
"""

from collections.abc import Iterator
from types import CellType, MethodType
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from hmops.distributed.collectives import all_gather


def has_parallel_forward(module: nn.Module) -> bool:
    forward = module.__dict__.get("forward")
    return forward is not None and getattr(forward, "__module__", "").startswith("transformers.distributed.")


def can_redirect(module: nn.Module) -> bool:
    return has_parallel_forward(module) and any(_references_to_forward(module))


def redirect(module: nn.Module) -> None:
    """Make transformers' function, if there is one, call the forward of the module's present class."""
    for holder, name in _references_to_forward(module) if has_parallel_forward(module) else ():
        setattr(holder, name, MethodType(type(module).forward, module))


def _references_to_forward(module: nn.Module) -> Iterator[tuple[Any, str]]:
    """Each object and attribute that holds it: a cell of the function's closure, or an `EPImplementation` in one."""

    def search(holder: Any) -> Iterator[tuple[Any, str]]:
        is_cell = isinstance(holder, CellType)
        for name, value in [("cell_contents", holder.cell_contents)] if is_cell else list(vars(holder).items()):
            if isinstance(value, MethodType) and value.__self__ is module and value.__name__ == "forward":
                yield holder, name
            elif hasattr(value, "experts_forward") and value is not module:
                yield from search(value)

    for cell in module.forward.__closure__ or ():
        yield from search(cell)


def overlaps_tensor_parallelism(model: nn.Module, mesh: DeviceMesh) -> bool:
    """Whether `mesh` has another rank with which this one splits the model's layers, and so must share its tokens."""
    whole = getattr(model, "_device_mesh", None)
    if whole is None or "tp" not in (whole.mesh_dim_names or ()):
        return False
    ours, theirs = (dist.get_process_group_ranks(group) for group in (mesh.get_group(), whole.get_group("tp")))
    return len(set(ours) & set(theirs)) > 1


def is_split_by_output(projection: nn.Module) -> bool:
    """Whether it is a Linear of which each rank computes some of the outputs, such as its own heads."""
    if type(projection) is not nn.Linear or not has_parallel_forward(projection):
        return False
    return isinstance(projection.weight, DTensor) and projection.weight.placements[-1].is_shard(0)


def mesh_of_heads(projection: Any) -> DeviceMesh | None:
    """Within a layer's forward, when FSDP has gathered its own part of the weight."""
    return projection.weight.device_mesh if is_split_by_output(projection) else None


def with_all_heads(heads: Tensor, mesh: DeviceMesh) -> Tensor:
    """[B, S, N, ...] from each rank's [B, S, N / ranks, ...]."""
    return all_gather(heads, mesh.get_group().group_name, mesh.size()).movedim(0, 2).flatten(2, 3)
