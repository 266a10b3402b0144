"""Reading a projection as one matrix, so that latent attention can apply it to queries and outputs instead."""

from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor

from hmops.distributed.collectives import sum_gradient
from hmops.integrations.transformers.model_parallel import is_split_by_output, mesh_of_heads
from hmops.integrations.transformers.parts.hooks import has_own_hooks, has_registered_hooks

_UNQUANTISED = Tensor, nn.Parameter, FakeTensor, DTensor  # FSDP's, until the layer is called


def can_absorb(projection: Any) -> bool:
    """Whether it is a bare Linear, or plain LoRA over one, with no hook that would miss its call."""
    if is_split_by_output(projection):
        return projection.bias is None and not has_registered_hooks(projection)
    if type(projection).__module__ != "peft.tuners.lora.layer":
        return _is_bare_linear(projection)
    if projection.lora_variant or has_own_hooks(projection) or (projection.merged and projection.disable_adapters):
        return False
    factors = [factor[name] for name in _adapters(projection) for factor in (projection.lora_A, projection.lora_B)]
    return all(_is_bare_linear(linear) for linear in (projection.base_layer, *factors))


def as_matrix(projection: Any, inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Some x and W such that `projection(inputs)` is x·Wᵀ.

    LoRA's dropout differs from token to token, so there the adapter's rank joins the inputs as more channels.
    """
    if (mesh := mesh_of_heads(projection)) is not None:
        return sum_gradient(inputs, mesh.get_group().group_name), projection.weight.to_local()
    if type(projection) is nn.Linear:
        return inputs, projection.weight
    matrix = projection.base_layer.weight
    channels, columns = [], []
    for name in _adapters(projection):
        down, dropout = projection.lora_A[name], projection.lora_dropout[name]
        up = projection.lora_B[name].weight * projection.scaling[name]
        if dropout.training and not isinstance(dropout, nn.Identity):
            channels.append(down(dropout(inputs.to(down.weight.dtype))).to(inputs.dtype))
            columns.append(up.to(matrix.dtype))
        else:
            matrix = (matrix + up @ down.weight).to(matrix.dtype)
    if not channels:
        return inputs, matrix
    return torch.cat([inputs, *channels], -1), torch.cat([matrix, *columns], -1)


def _adapters(projection: Any) -> list[str]:
    if projection.disable_adapters or projection.merged:
        return []
    return [name for name in projection.active_adapters if name in projection.lora_A]


def _is_bare_linear(module: Any) -> bool:
    is_linear = type(module) is nn.Linear and module.bias is None and type(module.weight) in _UNQUANTISED
    return is_linear and not has_own_hooks(module)
