"""A layer of SwiGLU experts as a module."""

import torch
from torch import Tensor, nn

from hmops.core.checks import check_range
from hmops.nn._base import Device, check_sizes
from hmops.ops.experts import moe_experts


class GroupedExperts(nn.Module):
    """`moe_experts` with its weights, named and laid out as in transformers' checkpoints.

    `gate_up_proj` is [E, 2·I, H], the gate's rows first, and `down_proj` [E, H, I]. `limit` is swiglu's.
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
        sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size, "num_experts": num_experts}
        check_sizes("GroupedExperts", **sizes)
        check_range("GroupedExperts: initializer_range", initializer_range, 0)
        if limit is not None:
            check_range("GroupedExperts: limit", limit, 0)
        self.hidden_size, self.intermediate_size, self.num_experts = hidden_size, intermediate_size, num_experts
        self.limit, self.initializer_range = limit, initializer_range

        def weight(rows: int, columns: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(num_experts, rows, columns, device=device, dtype=dtype))

        self.gate_up_proj = weight(2 * intermediate_size, hidden_size)
        self.down_proj = weight(hidden_size, intermediate_size)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for weight in (self.gate_up_proj, self.down_proj):
            nn.init.normal_(weight, std=self.initializer_range)

    def forward(self, hidden_states: Tensor, expert_indices: Tensor, routing_weights: Tensor) -> Tensor:
        """`hidden_states` [..., H] is T rows, and the others are [T, K], as a gate returns them. Returns [..., H]."""
        weights = self.gate_up_proj.mT, self.down_proj.mT
        return moe_experts(hidden_states, expert_indices, routing_weights, *weights, limit=self.limit)

    def extra_repr(self) -> str:
        names = "hidden_size", "intermediate_size", "num_experts", "limit"
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
