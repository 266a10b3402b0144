"""A layer of SwiGLU experts as a module."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from hmops.core.checks import check_tensor, is_dtensor
from hmops.nn._base import Device
from hmops.nn._options import as_flag, as_number, as_size
from hmops.nn._sharded import draw
from hmops.ops.moe.experts import moe_experts

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class GroupedExperts(nn.Module):
    """`moe_experts` with its weights, named and laid out as in transformers' checkpoints.

    `gate_up_proj` is [E, 2·I, H], the gate's rows first, and `down_proj` [E, H, I]: each is the transpose of what
    `moe_experts` takes. `limit` is swiglu's.
    """

    def __init__(
        self,
        *,
        hidden_size: int,
        intermediate_size: int,
        num_experts: int,
        limit: float | None = None,
        initializer_range: float = 0.02,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = as_size("GroupedExperts: hidden_size", hidden_size)
        self.intermediate_size = as_size("GroupedExperts: intermediate_size", intermediate_size)
        self.num_experts = as_size("GroupedExperts: num_experts", num_experts)
        self.limit = None if limit is None else as_number("GroupedExperts: limit", limit, 0)
        self.initializer_range = as_number("GroupedExperts: initializer_range", initializer_range, 0)
        self.average_gradients = True

        def weight(rows: int, columns: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(self.num_experts, rows, columns, device=device, dtype=dtype))

        self.gate_up_proj = weight(2 * self.intermediate_size, self.hidden_size)
        self.down_proj = weight(self.hidden_size, self.intermediate_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.gate_up_proj, self.down_proj):
            draw(nn.init.normal_, weight, std=self.initializer_range)

    def shard(self, mesh: "DeviceMesh", *, average_gradients: bool = True) -> "GroupedExperts":
        """Expert parallelism: keep one block of the experts on each rank of a 1-D mesh, with its first rank's values.

        The weights become DTensors. Each rank then passes its own tokens, and all must call forward and backward
        together. An expert's gradient is the mean over the ranks' losses, as FSDP2 and DDP make it for the rest of
        the model, or without `average_gradients` the sum. Call it before `fully_shard` and before making an optimizer.
        """
        from torch.distributed.tensor import Shard, distribute_tensor

        average_gradients = as_flag("GroupedExperts.shard: average_gradients", average_gradients)
        if mesh.ndim != 1:
            raise ValueError(f'GroupedExperts.shard: mesh has {mesh.ndim} dimensions, expected one, such as mesh["ep"]')
        if self.num_experts % mesh.size():
            raise ValueError(
                f"GroupedExperts.shard: mesh has {mesh.size()} ranks, expected a divisor of {self.num_experts} experts"
            )
        if is_dtensor(self.gate_up_proj):
            raise ValueError("GroupedExperts.shard: the weights are DTensors already, expected plain tensors")
        for name, weight in list(self.named_parameters(recurse=False)):
            setattr(
                self, name, nn.Parameter(distribute_tensor(weight.detach(), mesh, [Shard(0)]), weight.requires_grad)
            )
        self.average_gradients = average_gradients
        return self

    def forward(self, hidden_states: Tensor, expert_indices: Tensor, routing_weights: Tensor) -> Tensor:
        """`hidden_states` [..., H] is T rows, and the others are [T, K], as a gate returns them. Returns [..., H]."""
        inputs = hidden_states, expert_indices, routing_weights
        if not is_dtensor(self.gate_up_proj):
            return moe_experts(*inputs, self.gate_up_proj.mT, self.down_proj.mT, limit=self.limit)
        from hmops.distributed.experts import distributed_experts

        for name, value in zip(("hidden_states", "expert_indices", "routing_weights"), inputs, strict=True):
            check_tensor("GroupedExperts", name, value)
        return distributed_experts(*inputs, [self.gate_up_proj, self.down_proj], self.limit, self.average_gradients)

    def extra_repr(self) -> str:
        names = "hidden_size", "intermediate_size", "num_experts", "limit"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
