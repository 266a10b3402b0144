"""A whole layer of SwiGLU experts, composed of the other ops."""

from torch import Tensor

from hmops.core.checks import check_shape, check_tensor, reported_as
from hmops.ops.grouped_matmul import PackedWeight, grouped_matmul
from hmops.ops.moe import moe_token_permute, moe_token_unpermute, swiglu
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
        permuted, sorted_indices = moe_token_permute(tokens, expert_indices)
        outputs = run_experts(permuted, count_slots(expert_indices, experts), gate_up_weight, down_weight, limit)
        routing_weights = slot_weights(routing_weights, expert_indices, experts)
        return moe_token_unpermute(outputs, sorted_indices, routing_weights).view(hidden_states.shape)


def run_experts(
    rows: Tensor,
    sizes: Tensor,
    gate_up_weight: Tensor | PackedWeight,
    down_weight: Tensor | PackedWeight,
    limit: float | None,
) -> Tensor:
    """`rows` are sorted by expert, `sizes[e]` of them for expert e."""
    inner = swiglu(grouped_matmul(rows, gate_up_weight, None, sizes, group_list_type=1), limit=limit)
    return grouped_matmul(inner, down_weight, None, sizes, group_list_type=1)
