"""Routed experts: a forward for any module that follows transformers' experts interface, and the parts that use it."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations import moe
from transformers.models.deepseek_v4.modeling_deepseek_v4 import DeepseekV4Experts

from hmops.integrations.transformers._hooks import has_own_hooks
from hmops.integrations.transformers._part import Part
from hmops.ops.grouped_matmul import grouped_matmul
from hmops.ops.moe import moe_token_permute, moe_token_unpermute, swiglu
from hmops.ops.slots import DROPPED, count_slots, slot_weights
from hmops.reference.moe import dropped_last

# The gates known to be SwiGLU. Any other is run as the model wrote it.
_PLAIN_GATE = getattr(moe, "_default_apply_gate", None)
_CLAMPED_GATE = getattr(DeepseekV4Experts, "_apply_gate", None)
_SILUS = nn.SiLU, SiLUActivation


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """`hidden_states` is [T, H]. The index E marks a slot that belongs to another rank, and adds nothing."""
    experts = self.down_proj.shape[0]
    top_k_index = top_k_index.masked_fill(top_k_index == experts, DROPPED)
    sizes, top_k_weights = count_slots(top_k_index, experts), slot_weights(top_k_weights, top_k_index, experts)

    def project(rows: Tensor, name: str) -> Tensor:
        weight = getattr(self, name)
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        return grouped_matmul(rows, weight if self.is_transposed else weight.mT, bias, sizes, group_list_type=1)

    rows, sorted_indices = moe_token_permute(hidden_states, top_k_index)
    inner = _gate(self, project(rows, "gate_up_proj")) if self.has_gate else self.act_fn(project(rows, "up_proj"))
    rows = project(inner, "down_proj")
    if self.has_post_expert_norm:
        rows = self._apply_post_expert_norm(
            rows, dropped_last(top_k_index).flatten().sort().values.clamp(max=experts - 1)
        )
    return moe_token_unpermute(rows, sorted_indices, top_k_weights).to(hidden_states.dtype)


def _gate(experts: Any, gate_up: Tensor) -> Tensor:
    gate, act_fn = type(experts)._apply_gate, getattr(experts, "act_fn", None)
    is_plain_silu = isinstance(act_fn, nn.Module) and type(act_fn) in _SILUS and not has_own_hooks(act_fn)
    if is_plain_silu and "_apply_gate" not in experts.__dict__:
        if gate is _PLAIN_GATE:
            return swiglu(gate_up)
        if gate is _CLAMPED_GATE and _is_a_limit(experts.limit):
            return swiglu(gate_up, limit=experts.limit)
    return experts._apply_gate(gate_up)


def _is_a_limit(limit: Any) -> bool:
    """What any other value means, such as None, is for the model to say."""
    return isinstance(limit, (int, float)) and 0 <= limit < math.inf


class Experts(Part):
    holds: ClassVar = {"gate_up_proj", "down_proj"}
    may_hold: ClassVar = {"act_fn"}

    @classmethod
    def shrink(cls, stand_in: Any) -> None:
        """Square, so that the shapes suit transposed weights too."""
        stand_in.hidden_dim = stand_in.intermediate_dim = 8
        for name, shape in (("gate_up_proj", (8, 16) if stand_in.is_transposed else (16, 8)), ("down_proj", (8, 8))):
            setattr(stand_in, name, nn.Parameter(torch.empty(len(getattr(stand_in, name)), *shape, device="meta")))
        stand_in.config._experts_implementation = "eager"

    @classmethod
    def rehearse(cls, module: Any, draw: Callable[..., Tensor]) -> list[Tensor]:
        """The index after the last expert's must add nothing, where some models keep experts without weights."""
        experts, sizes = len(module.down_proj), torch.logspace(-1, 1.5, 8).unsqueeze(-1)  # up to where gates clamp
        indices = torch.tensor([[0, experts - 1], [experts - 1, experts]]).repeat(4, 1)
        return [module(draw(8, 8) * sizes, indices, draw(8, 2)) / sizes]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if isinstance(act_fn := getattr(self, "act_fn", None), nn.Module) and has_own_hooks(act_fn):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        return experts_forward(self, hidden_states, top_k_index, top_k_weights)


class ClampedExperts(Experts):
    """GLM-5-Next's and Hy4's, whose gate is SwiGLU within `swiglu_limit`."""

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        return super().fits(module) and not hasattr(module, "act_fn") and hasattr(module, "swiglu_limit")

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        if _is_a_limit(self.swiglu_limit):
            return swiglu(gate_up, limit=self.swiglu_limit)
        return super()._apply_gate(gate_up)  # type: ignore[misc]
