"""Routed experts: a forward for any module that follows transformers' experts interface, and the parts that use it."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import SiLUActivation
from transformers.integrations import moe

from hmops.integrations.transformers.packed_experts import expert_weight
from hmops.integrations.transformers.parts.base import Part, contents
from hmops.integrations.transformers.parts.hooks import has_own_hooks
from hmops.ops.grouped_matmul import grouped_matmul
from hmops.ops.moe import moe_token_permute, moe_token_unpermute, swiglu
from hmops.ops.moe.experts import moe_experts
from hmops.ops.slots import DROPPED, count_slots, slot_weights
from hmops.reference.moe import dropped_last

# The gates known to be SwiGLU. Any other is run as the model wrote it.
_PLAIN_GATE = getattr(moe, "_default_apply_gate", None)
_CLAMPED_GATE = "transformers.models.deepseek_v4.modeling_deepseek_v4", "DeepseekV4Experts._apply_gate"
_SILUS = nn.SiLU, SiLUActivation
_TRIAL_WIDTH = 8


def experts_forward(self: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """`hidden_states` is [T, H]. The index E marks a slot that belongs to another rank, and adds nothing."""
    experts = expert_weight(self, "down_proj").shape[0]
    top_k_index = top_k_index.masked_fill(top_k_index == experts, DROPPED)
    options = _swiglu_options(self)
    if options is not None and not (self.has_bias or self.has_post_expert_norm):
        weights = expert_weight(self, "gate_up_proj"), expert_weight(self, "down_proj")
        return moe_experts(hidden_states, top_k_index, top_k_weights, *weights, **options).to(hidden_states.dtype)
    sizes, top_k_weights = count_slots(top_k_index, experts), slot_weights(top_k_weights, top_k_index, experts)

    def project(rows: Tensor, name: str) -> Tensor:
        bias = getattr(self, f"{name}_bias") if self.has_bias else None
        return grouped_matmul(rows, expert_weight(self, name), bias, sizes, group_list_type=1)

    rows, sorted_indices = moe_token_permute(hidden_states, top_k_index)
    if self.has_gate:
        gate_up = project(rows, "gate_up_proj")
        inner = self._apply_gate(gate_up) if options is None else swiglu(gate_up, **options)
    else:
        inner = self.act_fn(project(rows, "up_proj"))
    rows = project(inner, "down_proj")
    if self.has_post_expert_norm:
        owners = dropped_last(top_k_index).flatten().float().sort().values  # Ascend sorts integers on its AI CPU
        rows = self._apply_post_expert_norm(rows, owners.clamp(max=experts - 1).long())
    return moe_token_unpermute(rows, sorted_indices, top_k_weights).to(hidden_states.dtype)


def _swiglu_options(experts: Any) -> dict[str, Any] | None:
    """`swiglu`'s keywords, if the experts' gate is known to be that."""
    if not experts.has_gate or "_apply_gate" in experts.__dict__:
        return None
    gate, act_fn = type(experts)._apply_gate, getattr(experts, "act_fn", None)
    if gate is ClampedExperts._apply_gate:
        return {"limit": experts.swiglu_limit} if _is_a_limit(experts.swiglu_limit) else None
    if not (isinstance(act_fn, nn.Module) and type(act_fn) in _SILUS and not has_own_hooks(act_fn)):
        return None
    if gate is _PLAIN_GATE:
        return {}
    is_clamped = (gate.__module__, gate.__qualname__) == _CLAMPED_GATE and _is_a_limit(experts.limit)
    return {"limit": experts.limit} if is_clamped else None


def _is_a_limit(limit: Any) -> bool:
    """What any other value means, such as None, is for the model to say."""
    return isinstance(limit, (int, float)) and 0 <= limit < math.inf


def follows_experts_interface(module: nn.Module) -> bool:
    return all(flag in vars(module) for flag in ("has_gate", "has_bias", "is_transposed"))


class Experts(Part):
    @classmethod
    def fits(cls, module: Any) -> bool:
        """Children, such as an activation or a norm, are called as the interface calls them."""
        children = {name for name, _ in module.named_children()}
        return (
            follows_experts_interface(module)
            and contents(module) >= _trial_shapes(module).keys()
            and (module.has_post_expert_norm or contents(module) - children == _trial_shapes(module).keys())
        )

    @classmethod
    def shrink(cls, stand_in: Any) -> None:
        experts, hidden_size = len(stand_in.down_proj), stand_in.down_proj.shape[2 if stand_in.is_transposed else 1]
        shapes = _trial_shapes(stand_in)
        for name, parameter in list(stand_in.named_parameters()):
            narrowed = [_TRIAL_WIDTH if size == hidden_size else size for size in parameter.shape]  # a norm's
            owner, _, leaf = name.rpartition(".")
            shape = (experts, *shapes[name]) if name in shapes else narrowed
            setattr(stand_in.get_submodule(owner), leaf, nn.Parameter(torch.empty(shape, device="meta")))
        stand_in._is_expert_parallel = False  # the copy has all the experts
        stand_in.config._experts_implementation = "batched_mm"  # which takes its sizes from the weights alone

    @classmethod
    def run_trial(cls, module: Any, draw: Callable[..., Tensor]) -> list[Tensor]:
        sizes = torch.logspace(-1, 1.5, 8).unsqueeze(-1)  # up to where gates clamp
        indices = torch.tensor([[0, len(module.down_proj) - 1], [1, 0]]).repeat(4, 1)
        return [module(draw(8, _TRIAL_WIDTH) * sizes, indices, draw(8, 2)) / sizes]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if isinstance(act_fn := getattr(self, "act_fn", None), nn.Module) and has_own_hooks(act_fn):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        return experts_forward(self, hidden_states, top_k_index, top_k_weights)


class ClampedExperts(Experts):
    """GLM-5-Next's and Hy4's, whose gate is SwiGLU within `swiglu_limit`."""

    def _apply_gate(self, gate_up: Tensor) -> Tensor:
        if _is_a_limit(self.swiglu_limit):
            return swiglu(gate_up, limit=self.swiglu_limit)
        return super()._apply_gate(gate_up)  # type: ignore[misc]


def _trial_shapes(experts: Any) -> dict[str, tuple[int, ...]]:
    """The weights that the interface reads, each with one expert's shape in a trial."""
    first = ("gate_up_proj", 2 * _TRIAL_WIDTH) if experts.has_gate else ("up_proj", _TRIAL_WIDTH)
    shapes: dict[str, tuple[int, ...]] = {}
    for name, outputs in (first, ("down_proj", _TRIAL_WIDTH)):
        shapes[name] = (_TRIAL_WIDTH, outputs) if experts.is_transposed else (outputs, _TRIAL_WIDTH)
        if experts.has_bias:
            shapes[f"{name}_bias"] = (outputs,)
    return shapes
