"""The indexer's loss over each query's slots. Its teacher is the sparse attention, renormalised over them."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmops.reference.dsa.chunks import Collected
from hmops.reference.dsa.indexer import score_slots
from hmops.reference.dsa.losses import Gradients, log_student, scale_gradients, student_tangents, tangent_of_loss
from hmops.reference.dsa.slots import Chunk, Slots, bank_of, chunk_stage, flat, with_rope
from hmops.reference.stages import stage


class _Student:
    """The indexer's inputs, or their tangents."""

    def __init__(self, index_query: Tensor, index_key: Tensor, merge_weight: Tensor) -> None:
        self.queries, self.bank, self.weights = flat(index_query, 2), bank_of(index_key), flat(merge_weight, 1)

    def operands(self, chunk: Chunk) -> tuple[Tensor, Tensor, Tensor]:
        """The queries [queries, heads, width], keys [queries, slots, width] and weights [queries, heads]."""
        return chunk.rows(self.queries), chunk.gather(self.bank), chunk.rows(self.weights).to(self.bank.dtype)


class Teacher:
    def __init__(self, queries: Tensor, keys: Tensor, softmax_max: Tensor, softmax_sum: Tensor, scale: float) -> None:
        self.queries, self.bank, self.scale = flat(queries, 2), bank_of(keys), scale
        self.softmax_max, self.softmax_sum = flat(softmax_max, 1), flat(softmax_sum, 1)

    def logits(self, chunk: Chunk) -> Tensor:
        """[queries, heads, slots]."""
        return self.scale * (chunk.rows(self.queries) @ chunk.gather(self.bank).mT)

    def probabilities(self, chunk: Chunk) -> Tensor:
        """[queries, 1, slots]. One softmax over heads and slots renormalises them, even where they would underflow."""
        logits = chunk_stage("AttentionLogits", self.logits(chunk))
        logs = logits - self.softmax_max[chunk.queries, :, None] - self.softmax_sum[chunk.queries, :, None].log()
        shares = logs.where(chunk.filled, -torch.inf).flatten(1).softmax(-1).view_as(logs)
        return chunk_stage("Teacher", shares.sum(1, keepdim=True).where(chunk.filled, 0))


class _Comparison(NamedTuple):
    """A chunk's student, with its operands, and its teacher."""

    q: Tensor
    keys: Tensor
    w: Tensor
    dots: Tensor  # relu(q·k) [queries, heads, slots]
    log_y: Tensor  # [queries, 1, slots]
    p: Tensor


def _compare(student: _Student, teacher: Teacher, slots: Slots) -> Iterator[tuple[Chunk, _Comparison]]:
    for chunk in slots.chunks(sum((*student.queries.shape[1:], teacher.queries.shape[1], teacher.bank.shape[1]))):
        q, keys, w = student.operands(chunk)
        dots, scores = score_slots(q, keys, w, chunk.filled)
        p = teacher.probabilities(chunk).to(q.dtype)
        yield chunk, _Comparison(q, keys, w, dots, chunk_stage("LogStudent", log_student(scores, chunk.filled)), p)


def _weighted(pairs: Tensor, token_weights: Tensor | None, chunk: Chunk) -> Tensor:
    """`pairs` is [queries, heads or 1, slots or 1]."""
    if token_weights is None:
        return pairs
    return pairs * chunk.rows(token_weights.reshape(token_weights.numel(), 1, 1)).to(pairs.dtype)


def dsa_kl_loss(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    topk_indices: Tensor | None,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
    compress_ratio: int = 1,
    keep_gradients: bool = True,
    from_indexer: bool = False,
    token_weights: Tensor | None = None,
) -> tuple[Any, ...]:
    """Each batch row's KL, summed over its queries, and if asked its three unscaled gradients as residuals.

    `token_weights` [batch, queries] are factors on the queries' terms. `from_indexer` is for kernels.
    """
    teacher = Teacher(with_rope(query, query_rope), with_rope(key, key_rope), softmax_max, softmax_sum, scale)
    slots = Slots(index_query, index_key, topk_indices, actual_seq_qlen, actual_seq_kvlen, compress_ratio)
    return divergence(index_query, index_key, merge_weight, teacher, slots, token_weights, keep_gradients)


def divergence(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    teacher: Teacher,
    slots: Slots,
    token_weights: Tensor | None,
    keep_gradients: bool,
) -> tuple[Any, ...]:
    """`dsa_kl_loss`, from any teacher."""
    student = _Student(index_query, index_key, merge_weight)
    terms, d_queries, d_weights = (Collected(index_query) for _ in range(3))
    d_bank = torch.zeros_like(student.bank)
    for chunk, (q, keys, w, dots, log_y, p) in _compare(student, teacher, slots):
        terms.append(
            chunk_stage("Divergence", _weighted(torch.xlogy(p, p) - p * log_y, token_weights, chunk)).sum((1, 2))
        )
        if keep_gradients:
            d_scores = chunk_stage(
                "ScoresGrad", _weighted(log_y.exp() - p, token_weights, chunk).where(chunk.filled, 0)
            )
            d_dots = chunk_stage("DotsGrad", (w.unsqueeze(-1) * d_scores).where(dots != 0, 0))
            d_queries.append(d_dots @ keys)
            d_weights.append((dots * d_scores).sum(-1))
            d_bank = chunk.scatter_add(d_bank, d_dots.mT @ q)
    kl = stage("Sum", terms.whole().sum(-1))
    if not keep_gradients:
        return kl, None, None, None
    d_query = stage("QueryGrad", d_queries.whole())
    d_key = stage("KeyGrad", d_bank[1:].reshape(index_key.shape))
    return kl, d_query, d_key, stage("WeightsGrad", d_weights.whole())


def dsa_kl_loss_vjp(
    d_kl: Tensor,
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    topk_indices: Tensor | None,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
    compress_ratio: int,
    token_weights: Tensor | None,
) -> Gradients:
    teacher = query, key, query_rope, key_rope, topk_indices, softmax_max, softmax_sum
    _, *gradients = dsa_kl_loss(
        index_query,
        index_key,
        merge_weight,
        *teacher,
        actual_seq_qlen,
        actual_seq_kvlen,
        scale,
        compress_ratio,
        token_weights=token_weights,
    )
    return scale_gradients(d_kl, *gradients)


def dsa_kl_loss_jvp(
    d_index_query: Tensor | None,
    d_index_key: Tensor | None,
    d_merge_weight: Tensor | None,
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    vjp: Callable[..., Any],
    wanted: Any,
) -> Tensor:
    inputs = {"index_query": index_query, "index_key": index_key, "merge_weight": merge_weight}
    return tangent_of_loss(vjp, wanted.d_kl, inputs, (d_index_query, d_index_key, d_merge_weight))


def dsa_kl_loss_hvp(
    d_kl: Tensor,
    t_index_query: Tensor,
    t_index_key: Tensor,
    t_merge_weight: Tensor,
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    topk_indices: Tensor | None,
    softmax_max: Tensor,
    softmax_sum: Tensor,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
    compress_ratio: int,
    token_weights: Tensor | None,
) -> Gradients:
    student = _Student(index_query, index_key, merge_weight)
    tangents = _Student(t_index_query, t_index_key, t_merge_weight)
    teacher = Teacher(with_rope(query, query_rope), with_rope(key, key_rope), softmax_max, softmax_sum, scale)
    slots = Slots(index_query, index_key, topk_indices, actual_seq_qlen, actual_seq_kvlen, compress_ratio)
    t_d_queries, t_d_bank, t_d_weights = Collected(index_query), torch.zeros_like(student.bank), Collected(index_query)
    for chunk, (q, keys, w, dots, log_y, p) in _compare(student, teacher, slots):
        t_q, t_keys, t_w = tangents.operands(chunk)
        y = log_y.exp().where(chunk.filled, 0)
        d_dots, t_d_dots, t_d_w = student_tangents(w, t_w, dots, t_q @ keys.mT + q @ t_keys.mT, y, y - p)
        d_dots, t_d_dots, t_d_w = (_weighted(x, token_weights, chunk) for x in (d_dots, t_d_dots, t_d_w.unsqueeze(-1)))
        t_d_queries.append(t_d_dots @ keys + d_dots @ t_keys)
        t_d_weights.append(t_d_w.squeeze(-1))
        t_d_bank = chunk.scatter_add(t_d_bank, t_d_dots.mT @ q + d_dots.mT @ t_q)
    return scale_gradients(d_kl, t_d_queries.whole(), t_d_bank[1:].reshape(index_key.shape), t_d_weights.whole())
