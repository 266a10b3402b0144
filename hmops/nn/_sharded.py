"""Reading and setting a module's state, which FSDP2 or `shard` may have turned into DTensors."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hmops.core.checks import is_dtensor


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def assign(parameter: Any, values: Tensor) -> None:
    """`parameter.copy_(values)`."""
    if is_dtensor(parameter):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
    parameter.copy_(values)


@torch.no_grad()
def reset_layers(*layers: Any) -> None:
    for layer in layers:
        layer.reset_parameters()
        if isinstance(layer, nn.Linear) and is_dtensor(layer.weight):  # it may have drawn every shard alike
            bound = layer.in_features**-0.5
            draw(nn.init.uniform_, layer.weight, a=-bound, b=bound)


def draw(initializer: Callable[..., Tensor], parameter: Any, **options: float) -> None:
    """`initializer(parameter)`. With one seed on every rank, shards differ and replicas agree."""
    if not is_dtensor(parameter):
        initializer(parameter, **options)
        return
    mesh, part = parameter.device_mesh, parameter.to_local()
    seed = int(torch.randint(2**62, (), device="cpu"))  # even for an empty part, to keep the ranks in step
    if part.is_meta or not part.numel():
        return
    shard = 0
    for placement, ranks, position in zip(parameter.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if not placement.is_replicate():
            shard = shard * ranks + position
    initializer(part, **options, generator=torch.Generator(part.device).manual_seed(seed + shard))
