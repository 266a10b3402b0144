"""The dense indexer loss of DeepSeek sparse attention, with whole [queries, keys] arrays.

Tensors are [batch, tokens, heads, width]. Each batch row packs documents, and its lengths [batch, documents] are their
running ends: TND is one row of many documents, BSND many rows of one. No lengths means one document that fills the row.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.grouped_matmul import group_ends
from hmops.reference.precision import wide
from hmops.reference.stages import View, stage

_TO_QUERIES, _TO_KEYS = "...ihj,...jd->...ihd", "...ihj,...ihd->...jd"


def document_ends(lengths: Tensor | None, tokens: Tensor) -> Tensor:
    """Ends within `tokens` [batch, tokens, heads, width], on its device."""
    count = tokens.shape[-3]
    if lengths is None:
        return torch.full((*tokens.shape[:-3], 1), count, device=tokens.device)
    return group_ends(lengths.to(tokens.device), 0, count)


def key_spans(query_ends: Tensor, key_ends: Tensor, queries: int) -> tuple[Tensor, Tensor]:
    """Query i sees the keys from first[i] up to stop[i]. A document's last query is aligned with its last key."""
    position = torch.arange(queries, device=query_ends.device).expand(*query_ends.shape[:-1], queries).contiguous()
    document = torch.searchsorted(query_ends.contiguous(), position, right=True)
    # Padding falls in one more document, which has no keys.
    first = F.pad(key_ends, (1, 0)).gather(-1, document)
    stop = F.pad(key_ends - query_ends, (0, 1)).gather(-1, document) + position + 1
    return first, torch.where(document < query_ends.shape[-1], stop.maximum(first), first)


def _visible(query: Tensor, key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None) -> Tensor:
    first, stop = key_spans(document_ends(query_lengths, query), document_ends(key_lengths, key), query.shape[-3])
    position = torch.arange(key.shape[-3], device=key.device)
    return (first.unsqueeze(-1) <= position) & (position < stop.unsqueeze(-1))


def _only(visible: Tensor) -> View:
    """What a replay shows of an array whose other entries are never used."""
    return lambda pairs: pairs.where(visible, 0)


def _without_padding(
    index_query: Tensor, index_key: Tensor, head_weights: Tensor, visible: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """It may hold NaN."""
    sees, seen = visible.any(-1).unsqueeze(-1), visible.any(-2).unsqueeze(-1)
    q = torch.where(sees.unsqueeze(-1), wide(index_query), 0)
    return q, torch.where(seen, wide(index_key).squeeze(-2), 0), torch.where(sees, head_weights.to(q.dtype), 0)


def _indexer(index_query: Tensor, index_key: Tensor, head_weights: Tensor, visible: Tensor) -> tuple[Tensor, ...]:
    """q, k and w with padding zeroed; then relu(q·k) [queries, heads, keys] and the scores."""
    q, k, w = _without_padding(index_query, index_key, head_weights, visible)
    dots = stage("ReluDots", torch.einsum("...ihd,...jd->...ihj", q, k).relu(), _only(visible.unsqueeze(-2)))
    return q, k, w, dots, stage("Scores", (w.unsqueeze(-2) @ dots).squeeze(-2), _only(visible))


def _log_student(scores: Tensor, visible: Tensor) -> Tensor:
    """log y where visible, else 0."""
    hidden = ~visible & visible.any(-1, keepdim=True)
    return scores.masked_fill(hidden, -torch.inf).log_softmax(-1).masked_fill(~visible, 0)


def _attention_logits(
    query: Tensor, key: Tensor, query_rope: Tensor | None, key_rope: Tensor | None, scale: float
) -> Tensor:
    """[key heads, queries, query heads of each, keys]."""
    q, k = wide(query), wide(key)
    if query_rope is not None and key_rope is not None:
        q = torch.cat([q, wide(query_rope).expand(*q.shape[:-1], -1)], -1)
        k = torch.cat([k, wide(key_rope).expand(*k.shape[:-1], -1)], -1)
    grouped = q.unflatten(-2, (k.shape[-2], q.shape[-2] // k.shape[-2]))
    return scale * torch.einsum("...ingd,...jnd->...nigj", grouped, k)


def _teacher(logits: Tensor, softmax_max: Tensor, softmax_sum: Tensor, visible: Tensor) -> Tensor:
    logits = stage("AttentionLogits", logits, _only(visible[..., None, :, None, :]))
    heads = (logits - softmax_max.unsqueeze(-1)).exp() / softmax_sum.unsqueeze(-1)
    return stage("Teacher", torch.where(visible, heads.mean((-4, -2)), 0))


def _max_and_sum(logits: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    maximum = stage("Max", F.pad(logits.masked_fill(~visible, -torch.inf), (0, 1), value=-torch.inf).amax(-1))
    return maximum, stage("ExpSum", torch.where(visible, (logits - maximum.unsqueeze(-1)).exp(), 0).sum(-1))


def dsa_dense_indexer_lse(
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
) -> tuple[Tensor, Tensor]:
    visible = _visible(index_query, index_key, query_lengths, key_lengths)
    scores = _indexer(index_query, index_key, head_weights, visible)[-1]
    return _max_and_sum(scores.unsqueeze(-3), visible.unsqueeze(-3))


def dsa_dense_attention_lse(
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor]:
    visible = _visible(query, key, query_lengths, key_lengths)[..., None, :, None, :]
    logits = stage("AttentionLogits", _attention_logits(query, key, query_rope, key_rope, scale), _only(visible))
    return _max_and_sum(logits, visible)


def _gradients(indexer: tuple[Tensor, ...], p: Tensor, visible: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    q, k, w, dots, scores = indexer
    d_scores = stage("ScoresGrad", torch.where(visible, _log_student(scores, visible).exp() - p, 0))
    d_dots = stage("DotsGrad", (w.unsqueeze(-1) * d_scores.unsqueeze(-2)) * (dots > 0))
    return (
        stage("QueryGrad", torch.einsum(_TO_QUERIES, d_dots, k)),
        stage("KeyGrad", torch.einsum(_TO_KEYS, d_dots, q).unsqueeze(-2)),
        stage("WeightsGrad", (dots @ d_scores.unsqueeze(-1)).squeeze(-1)),
    )


def dsa_dense_indexer_kl_loss(
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    indexer_max: Tensor,
    indexer_sum: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    scale: float,
    keep_gradients: bool,
) -> tuple[Tensor | None, ...]:
    """Each batch row's KL, summed over its queries, and if asked its three unscaled gradients as residuals.

    `indexer_max` and `indexer_sum` are a cache for kernels. Recomputing them makes derivatives follow the inputs.
    """
    visible = _visible(index_query, index_key, query_lengths, key_lengths)
    indexer = _indexer(index_query, index_key, head_weights, visible)
    logits = _attention_logits(query, key, query_rope, key_rope, scale)
    p = _teacher(logits, softmax_max, softmax_sum, visible).to(indexer[0].dtype)
    log_y = stage("LogStudent", _log_student(indexer[-1], visible))
    kl = stage("Sum", stage("Divergence", torch.xlogy(p, p) - p * log_y).sum((-2, -1)))
    return kl, *(_gradients(indexer, p, visible) if keep_gradients else [None] * 3)


def scale_gradients(d_kl: Tensor, d_query: Tensor, d_key: Tensor, d_weights: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Done while the gradients are still wide, so that a loss scale can lift them into float16's range."""
    d_kl = d_kl[..., None, None]
    return (
        stage("ScaleQueryGrad", d_query * d_kl.unsqueeze(-1)),
        stage("ScaleKeyGrad", d_key * d_kl.unsqueeze(-1)),
        stage("ScaleWeightsGrad", d_weights * d_kl),
    )


def dsa_dense_indexer_kl_loss_vjp(
    d_kl: Tensor,
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    indexer_max: Tensor,
    indexer_sum: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    scale: float,
) -> tuple[Tensor, Tensor, Tensor]:
    visible = _visible(index_query, index_key, query_lengths, key_lengths)
    indexer = _indexer(index_query, index_key, head_weights, visible)
    logits = _attention_logits(query, key, query_rope, key_rope, scale)
    p = _teacher(logits, softmax_max, softmax_sum, visible).to(indexer[0].dtype)
    return scale_gradients(d_kl, *_gradients(indexer, p, visible))


def student_tangents(
    w: Tensor, t_w: Tensor, dots: Tensor, t_dots: Tensor, y: Tensor, d_scores: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradient of q·k, its tangent, and that of w's. Pairs are [queries, heads or 1, keys]; t_a is a's tangent."""
    is_active = dots > 0
    w, t_w, t_dots = w.unsqueeze(-1), t_w.unsqueeze(-1), t_dots.where(is_active, 0)
    t_scores = w.mT @ t_dots + t_w.mT @ dots
    t_d_scores = y * (t_scores - (y * t_scores).sum(-1, keepdim=True))
    t_d_weights = (dots @ t_d_scores.mT + t_dots @ d_scores.mT).squeeze(-1)
    return w * d_scores * is_active, (t_w * d_scores + w * t_d_scores) * is_active, t_d_weights


def dsa_dense_indexer_kl_loss_hvp(**call: Any) -> tuple[Tensor, Tensor, Tensor]:
    visible = _visible(call["index_query"], call["index_key"], call["query_lengths"], call["key_lengths"])
    q, k, w, dots, scores = _indexer(call["index_query"], call["index_key"], call["head_weights"], visible)
    t_q, t_k, t_w = _without_padding(call["t_index_query"], call["t_index_key"], call["t_head_weights"], visible)
    logits = _attention_logits(call["query"], call["key"], call["query_rope"], call["key_rope"], call["scale"])
    p = _teacher(logits, call["softmax_max"], call["softmax_sum"], visible).to(q.dtype)
    y = _log_student(scores, visible).exp().where(visible, 0)
    t_dots = torch.einsum("...ihd,...jd->...ihj", torch.cat([t_q, q], -1), torch.cat([k, t_k], -1))
    d_dots, t_d_dots, t_d_w = student_tangents(w, t_w, dots, t_dots, y.unsqueeze(-2), (y - p).unsqueeze(-2))
    t_d_q = torch.einsum(_TO_QUERIES, t_d_dots, k) + torch.einsum(_TO_QUERIES, d_dots, t_k)
    t_d_k = torch.einsum(_TO_KEYS, t_d_dots, q) + torch.einsum(_TO_KEYS, d_dots, t_q)
    return scale_gradients(call["d_kl"], t_d_q, t_d_k.unsqueeze(-2), t_d_w)
