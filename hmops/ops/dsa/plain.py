"""The benchmarks' baselines: plain PyTorch as a user would write it, with no attempt at the hard cases."""

import torch
from torch import Tensor

from hmops.reference.precision import wide


def _future(logits: Tensor) -> Tensor:
    position = torch.arange(logits.shape[-1], device=logits.device)
    return position > position[:, None]


def attention_logits(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """[..., heads, queries, keys], masked."""
    logits = scale * torch.einsum("...ihd,...jhd->...hij", wide(query), wide(key))
    return logits.masked_fill(_future(logits), -torch.inf)


def indexer_scores(index_query: Tensor, index_key: Tensor, head_weights: Tensor) -> Tensor:
    """[..., queries, keys], masked."""
    dots = torch.einsum("...ihd,...jd->...ihj", wide(index_query), wide(index_key.squeeze(-2))).relu()
    scores = (dots * wide(head_weights).unsqueeze(-1)).sum(-2)
    return scores.masked_fill(_future(scores), -torch.inf)


def max_and_sum(logits: Tensor) -> tuple[Tensor, Tensor]:
    peak = logits.amax(-1)
    return peak, (logits - peak.unsqueeze(-1)).exp().sum(-1)


def summed_kl(
    index_query: Tensor, index_key: Tensor, head_weights: Tensor, query: Tensor, key: Tensor, scale: float
) -> Tensor:
    """Leading axes are documents of one length."""
    teacher = attention_logits(query, key, scale).softmax(-1).mean(-3).detach()
    log_student = indexer_scores(index_query, index_key, head_weights).log_softmax(-1)
    return (torch.xlogy(teacher, teacher) - teacher * log_student.masked_fill(_future(teacher), 0)).sum()
