"""The benchmarks' baselines: plain PyTorch as a user would write it, for one document and no hard cases.

Tensors are [tokens, heads, width], keys [rows, width], and slots [tokens, K] with -1 for an empty one.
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
