"""The indexer's loss over all visible keys, with whole [queries, keys] arrays. Its teacher is a dense attention.

Layout TND is one batch row of many documents, and BSND many rows of one.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.dsa.documents import Documents
from hmops.reference.dsa.losses import Gradients, log_student, scale_gradients, student_tangents, tangent_of_loss
from hmops.reference.precision import wide
from hmops.reference.stages import View, stage

_TO_QUERIES, _TO_KEYS = "...ihj,...jd->...ihd", "...ihj,...ihd->...jd"


def _visible(query: Tensor, key: Tensor, query_lengths: Tensor | None, key_lengths: Tensor | None) -> Tensor:
    """[queries, keys]."""
    keys = key.shape[-3]
    seen = Documents.of(query_lengths, key_lengths, query.shape[:-2], keys, query.device).visible(1, keys)
    position = torch.arange(keys, device=key.device) - seen.first_token.unsqueeze(-1)
    return (position >= 0) & (position < seen.tokens.unsqueeze(-1))


def _only(visible: Tensor) -> View:
    """What a replay shows of an array whose other entries are never used."""
    return lambda pairs: pairs.where(visible, 0)


def _without_padding(
    index_query: Tensor, index_key: Tensor, head_weights: Tensor, visible: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Padding may hold NaN, and so is zeroed."""
    sees, seen = visible.any(-1).unsqueeze(-1), visible.any(-2).unsqueeze(-1)
    q = torch.where(sees.unsqueeze(-1), wide(index_query), 0)
    return q, torch.where(seen, wide(index_key).squeeze(-2), 0), torch.where(sees, head_weights.to(q.dtype), 0)


def _indexer(index_query: Tensor, index_key: Tensor, head_weights: Tensor, visible: Tensor) -> tuple[Tensor, ...]:
    """q, k and w with padding zeroed; then relu(q·k) [queries, heads, keys] and the scores."""
    q, k, w = _without_padding(index_query, index_key, head_weights, visible)
    dots = stage("ReluDots", torch.einsum("...ihd,...jd->...ihj", q, k).relu(), _only(visible.unsqueeze(-2)))
    return q, k, w, dots, stage("Scores", (w.unsqueeze(-2) @ dots).squeeze(-2), _only(visible))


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


def _gradients(indexer: tuple[Tensor, ...], p: Tensor, visible: Tensor) -> Gradients:
    q, k, w, dots, scores = indexer
    d_scores = stage("ScoresGrad", torch.where(visible, log_student(scores, visible).exp() - p, 0))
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
) -> tuple[Any, ...]:
    """Each batch row's KL, summed over its queries, and if asked its three unscaled gradients as residuals.

    `indexer_max` and `indexer_sum` are a cache for kernels. Recomputing them makes derivatives follow the inputs.
    """
    visible = _visible(index_query, index_key, query_lengths, key_lengths)
    indexer = _indexer(index_query, index_key, head_weights, visible)
    logits = _attention_logits(query, key, query_rope, key_rope, scale)
    p = _teacher(logits, softmax_max, softmax_sum, visible).to(indexer[0].dtype)
    log_y = stage("LogStudent", log_student(indexer[-1], visible))
    kl = stage("Sum", stage("Divergence", torch.xlogy(p, p) - p * log_y).sum((-2, -1)))
    return kl, *(_gradients(indexer, p, visible) if keep_gradients else [None] * 3)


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
) -> Gradients:
    visible = _visible(index_query, index_key, query_lengths, key_lengths)
    indexer = _indexer(index_query, index_key, head_weights, visible)
    logits = _attention_logits(query, key, query_rope, key_rope, scale)
    p = _teacher(logits, softmax_max, softmax_sum, visible).to(indexer[0].dtype)
    return scale_gradients(d_kl, *_gradients(indexer, p, visible))


def dsa_dense_indexer_kl_loss_jvp(
    d_index_query: Tensor | None,
    d_index_key: Tensor | None,
    d_head_weights: Tensor | None,
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    vjp: Callable[..., Any],
    wanted: Any,
) -> Tensor:
    inputs = {"index_query": index_query, "index_key": index_key, "head_weights": head_weights}
    return tangent_of_loss(vjp, wanted.d_kl, inputs, (d_index_query, d_index_key, d_head_weights))


def dsa_dense_indexer_kl_loss_hvp(
    d_kl: Tensor,
    t_index_query: Tensor,
    t_index_key: Tensor,
    t_head_weights: Tensor,
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    scale: float,
) -> Gradients:
    visible = _visible(index_query, index_key, query_lengths, key_lengths)
    q, k, w, dots, scores = _indexer(index_query, index_key, head_weights, visible)
    t_q, t_k, t_w = _without_padding(t_index_query, t_index_key, t_head_weights, visible)
    logits = _attention_logits(query, key, query_rope, key_rope, scale)
    p = _teacher(logits, softmax_max, softmax_sum, visible).to(q.dtype)
    y = log_student(scores, visible).exp().where(visible, 0)
    t_dots = torch.einsum("...ihd,...jd->...ihj", torch.cat([t_q, q], -1), torch.cat([k, t_k], -1))
    d_dots, t_d_dots, t_d_w = student_tangents(w, t_w, dots, t_dots, y.unsqueeze(-2), (y - p).unsqueeze(-2))
    t_d_q = torch.einsum(_TO_QUERIES, t_d_dots, k) + torch.einsum(_TO_QUERIES, d_dots, t_k)
    t_d_k = torch.einsum(_TO_KEYS, t_d_dots, q) + torch.einsum(_TO_KEYS, d_dots, t_q)
    return scale_gradients(d_kl, t_d_q, t_d_k.unsqueeze(-2), t_d_w)
