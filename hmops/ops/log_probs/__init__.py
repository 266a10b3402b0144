"""A language model's last step, with no array of logits."""

from torch import Tensor

from hmops.ops.log_probs.primitives import log_probs_op


def linear_log_probs(
    hidden_states: Tensor, weight: Tensor, targets: Tensor, *, ignore_index: int = -100, temperature: float = 1.0
) -> Tensor:
    """log_softmax(hidden_states·weightᵀ / temperature) at each token's target, without ever holding all the logits.

    `hidden_states` is [..., H], `weight` [V, H] and `targets` [...]. The result is [...], in float32 or wider. It is 0,
    and gives no gradient, where the target is `ignore_index`. Any other target out of range raises on the host, and
    gives NaN on an accelerator.
    """
    return log_probs_op(hidden_states, weight, targets, ignore_index, temperature)
