"""The benchmarks' baselines: plain PyTorch as a user would write it, with no attempt at the hard cases.

The sparse ones take one document. Their tensors are [tokens, heads, width], their keys [rows, width], and their slots
[tokens, K] with -1 for an empty one.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.precision import wide


def visible_slots(tokens: int, ratio: int) -> Tensor:
    entries = torch.arange(tokens // ratio)
    return entries.where(entries < torch.arange(1, tokens + 1)[:, None] // ratio, -1)


def top_k(query: Tensor, key: Tensor, weights: Tensor, count: int, ratio: int) -> Tensor:
    scores = (wide(weights)[:, None] @ (wide(query) @ wide(key).T).relu_())[:, 0]
    best = scores.masked_fill(visible_slots(len(query), ratio) < 0, -torch.inf).topk(min(count, len(key)))
    return best.indices.where(best.values > -torch.inf, -1)


def _gathered(keys: Tensor, slots: Tensor) -> Tensor:
    return F.embedding(slots + 1, F.pad(wide(keys), (0, 0, 1, 0)))


def attention(query: Tensor, keys: Tensor, slots: Tensor, sinks: Tensor, width: int) -> Tensor:
    """The query holds the scale. The first `width` channels of a key are its value."""
    rows = _gathered(keys, slots)
    logits = (wide(query) @ rows.mT).masked_fill(slots[:, None] < 0, -torch.inf)
    probabilities = torch.cat([logits, wide(sinks)[:, None].expand(len(query), -1, 1)], -1).softmax(-1)
    return (probabilities[..., :-1] @ rows[..., :width]).to(query.dtype)


def kl_loss(
    index_query: Tensor, index_key: Tensor, weights: Tensor, query: Tensor, key: Tensor, slots: Tensor, lse: Tensor
) -> Tensor:
    empty, lowest = slots < 0, torch.finfo(torch.float32).min
    log_p = (wide(query) @ _gathered(key, slots).mT - lse[..., None]).logsumexp(1)
    scores = (wide(weights)[:, None] @ (wide(index_query) @ _gathered(index_key, slots).mT).relu())[:, 0]
    log_p, log_y = (logs.masked_fill(empty, lowest).log_softmax(-1) for logs in (log_p, scores))
    return (log_p.exp() * (log_p - log_y)).masked_fill(empty, 0).sum() / len(query)


def dsa_compress(kv: Tensor, gate: Tensor, position_bias: Tensor, _: None) -> tuple[Tensor]:
    """For whole groups and no overlap."""
    values, gates = (wide(tensor).unflatten(1, (-1, len(position_bias))) for tensor in (kv, gate))
    return (((gates + position_bias).softmax(2) * values).sum(2).to(kv.dtype),)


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
