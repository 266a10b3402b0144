"""The indexer loss under TRL, whose trainers replace `forward`, call the decoder, and make a loss of `log_probs`.

No loss of ours is asked for, so the indexers' follows the log-probabilities into the backward pass. Their cotangent
says what share of the step each row has, whatever the objective, the accumulation or the loss scale.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hmops.integrations.transformers.indexer_loss import IndexerLoss
from hmops.integrations.transformers.parts.decoders import context_mesh


def with_indexer_loss(forward: Callable[..., Any], is_on: Callable[[Any], bool]) -> Callable[..., Any]:
    """Wrap a function that is set as a model's forward. Only calls of TRL's fused head are changed."""

    @functools.wraps(forward)
    def wrapper(model: Any, *args: Any, **kwargs: Any) -> Any:
        if not kwargs.get("fused_lm_head") or "hmops_loss" in kwargs or not is_on(model):
            return forward(model, *args, **kwargs)
        if context_mesh(model) is not None:
            raise ValueError("context_parallel cannot serve TRL's own head, which expects the whole rows on each rank")
        loss = IndexerLoss(kwargs, by_labels=True)
        outputs = forward(model, *args, hmops_loss=loss, **kwargs)
        if loss.row_sums is not None:
            device = outputs.log_probs.device
            outputs.loss = outputs.loss + loss.share_of_step(kwargs.get("num_items_in_batch")).to(device)
            row_means = loss.weight * loss.row_means().to(device)
            outputs.log_probs = _FollowLogProbs.apply(outputs.log_probs, outputs.label_mask, row_means)
        return outputs

    return wrapper


class _FollowLogProbs(torch.autograd.Function):
    """The log-probabilities, unchanged. Backward gives each row's loss the weight that its labels have in all."""

    @staticmethod
    def forward(ctx: Any, log_probs: Tensor, has_label: Tensor, row_losses: Tensor) -> Tensor:
        ctx.save_for_backward(has_label)
        return log_probs.clone()

    @staticmethod
    def backward(ctx: Any, d_log_probs: Tensor) -> tuple[Tensor, None, Tensor]:
        (has_label,) = ctx.saved_tensors
        return d_log_probs, None, d_log_probs.abs().where(has_label, 0).sum(-1)
