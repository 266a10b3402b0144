"""A whole layer of SwiGLU experts, composed of the other ops."""

import torch
from torch import Tensor

from hmops.core.checks import check_shape, check_tensor, is_dtensor, reported_as
from hmops.core.torch_glue.numpy_options import python_number
from hmops.core.torch_glue.torch_internals import is_exporting, is_in_dual_level, under_torch_func
from hmops.ops.grouped_matmul import PackedWeight, grouped_matmul
from hmops.ops.moe import moe_token_permute, moe_token_unpermute, swiglu
from hmops.ops.moe.lean_backward import lean_experts
from hmops.ops.slots import count_slots, slot_weights


def moe_experts(
    hidden_states: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    gate_up_weight: Tensor | PackedWeight,
    down_weight: Tensor | PackedWeight,
    *,
    limit: float | None = None,
) -> Tensor:
    """Run each token through its K experts, and sum their results by weight. An index of -1 adds nothing.

    `hidden_states` [..., H] is T rows; `expert_indices` and `routing_weights` are [T, K], as the gate returns them.
    `gate_up_weight` is [E, H, 2·I] and `down_weight` [E, I, H]; transposed views cost nothing. `limit` is swiglu's.
    Either may be a `PackedWeight`, which is frozen. It has no capacity limit, and makes no host sync.
    For backward it saves only its input and its first product.
    """
    named = {"hidden_states": hidden_states, "expert_indices": expert_indices, "routing_weights": routing_weights}
    for name, value in named.items():
        check_tensor("moe_experts", name, value)
    for name, weight in {"gate_up_weight": gate_up_weight, "down_weight": down_weight}.items():
        if not isinstance(weight, PackedWeight):
            check_tensor("moe_experts", name, weight)
    check_shape("moe_experts: hidden_states", hidden_states, ..., "H")
    tokens = hidden_states.unsqueeze(0).flatten(0, -2)
    check_shape("moe_experts: expert_indices", expert_indices, tokens.shape[0], "K")
    check_shape("moe_experts: routing_weights", routing_weights, *expert_indices.shape)
    check_shape("moe_experts: gate_up_weight", gate_up_weight, "E", tokens.shape[1], "2·I")
    experts, width, doubled = gate_up_weight.shape
    check_shape("moe_experts: down_weight", down_weight, experts, doubled // 2, width)

    with reported_as("moe_experts"):
        sizes, limit = count_slots(expert_indices, experts), python_number(limit)
        routing_weights = slot_weights(routing_weights, expert_indices, experts)
        operands = tokens, expert_indices, sizes, routing_weights, gate_up_weight, down_weight
        return (lean_experts if _is_plain_autograd(operands) else _composed)(*operands, limit).view(hidden_states.shape)


def _is_plain_autograd(operands: tuple[Tensor | PackedWeight, ...]) -> bool:
    """An autograd.Function is lost in an export, and would give zeros for a tangent's own tangent."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not torch.is_grad_enabled() or under_torch_func() or is_in_dual_level() or is_exporting():
        return False
    return any(tensor.requires_grad for tensor in tensors) and not any(is_dtensor(tensor) for tensor in tensors)


def _composed(
    tokens: Tensor,
    expert_indices: Tensor,
    sizes: Tensor,
    routing_weights: Tensor,
    gate_up_weight: Tensor | PackedWeight,
    down_weight: Tensor | PackedWeight,
    limit: float | None,
) -> Tensor:
    """The same values, by ops that each save for their own derivatives."""
    rows, order = moe_token_permute(tokens, expert_indices)
    rows = swiglu(grouped_matmul(rows, gate_up_weight, None, sizes, group_list_type=1), limit=limit)
    rows = grouped_matmul(rows, down_weight, None, sizes, group_list_type=1)
    return moe_token_unpermute(rows, order, routing_weights)
