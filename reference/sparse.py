"""The sparse stage of DeepSeek sparse attention: choosing entries, attending to them, and the indexer's loss."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.dsa import scale_gradients
from hmops.reference.key_slots import Piece, Whole, bank_of, flat, joined, marked, pieces
from hmops.reference.stages import stage


def _scores(q: Tensor, keys: Tensor, w: Tensor, live: Tensor) -> tuple[Tensor, Tensor]:
    """relu(q·k) [queries, heads, slots], and the scores [queries, 1, slots]."""
    dots = marked("ReluDots", (q @ keys.mT).relu().where(live, 0))
    return dots, marked("Scores", w.unsqueeze(1) @ dots)


def _scored(
    index_query: Tensor, index_key: Tensor, merge_weight: Tensor, ends: tuple[Tensor | None, Tensor | None], ratio: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """For each piece, the scores of its documents' entries with -inf for the hidden ones, and which are visible."""
    bank, q, w = bank_of(index_key), flat(index_query, 2), flat(merge_weight, 1)
    for piece in pieces(index_query, index_key, None, *ends, ratio, sum(q.shape[1:])):
        _, scores = _scores(piece.of(q), piece.keys(bank), piece.of(w).to(bank.dtype), piece.live)
        yield scores.where(piece.live, -torch.inf), piece.live


def indexer_scores(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    compress_ratio: int,
) -> Iterator[Tensor]:
    scored = _scored(index_query, index_key, merge_weight, (actual_seq_qlen, actual_seq_kvlen), compress_ratio)
    return (scores for scores, _ in scored)


def dsa_indexer(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    sparse_count: int,
    compress_ratio: int = 1,
) -> Tensor:
    """Each query's best entries, by falling score, and then -1."""
    indices, ends = Whole(index_query), (actual_seq_qlen, actual_seq_kvlen)
    for scores, visible in _scored(index_query, index_key, merge_weight, ends, compress_ratio):
        best = scores.argsort(dim=-1, descending=True, stable=True).where(visible, -1)[..., :sparse_count]
        indices.append(marked("TopK", F.pad(best.int(), (0, sparse_count - best.shape[-1]), value=-1)))
    return indices.joined()


def _softmax(q: Tensor, keys: Tensor, live: Tensor, sinks: Tensor, scale: float) -> tuple[Tensor, ...]:
    """The slots' probabilities [queries, heads, slots], the sink's, and the two statistics."""
    logits = torch.cat([marked("Logits", (scale * (q @ keys.mT)).where(live, -torch.inf)), sinks.unsqueeze(-1)], -1)
    maximum = marked("Max", logits.detach().amax(-1))
    weights = (logits - maximum.where(maximum != -torch.inf, 0).unsqueeze(-1)).exp()
    total = marked("ExpSum", weights.sum(-1))
    shares = weights / total.where(total != 0, 1).unsqueeze(-1)
    return marked("Softmax", shares[..., :-1].where(live, 0)), shares[..., -1], maximum, total.detach()


def _attention_operands(
    query_nope: Tensor,
    compressed_kv: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    window_kv: Tensor | None,
    sinks: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The flat queries, the bank, and each query's sinks."""
    bank = bank_of(None if compressed_kv is None else joined(compressed_kv, key_rope), window_kv)
    sinks = bank.new_full((1,), -torch.inf) if sinks is None else sinks.to(bank.dtype)
    return flat(joined(query_nope, query_rope), 2), bank, flat(sinks.unsqueeze(-2).expand(query_nope.shape[:-1]), 1)


def dsa_sparse_attention(
    query_nope: Tensor,
    compressed_kv: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    window_kv: Tensor | None,
    sinks: Tensor | None,
    topk_indices: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
    compress_ratio: int = 1,
    sliding_window: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention to the chosen entries and the window, in which each key is also its own value."""
    q, bank, sinks = _attention_operands(query_nope, compressed_kv, query_rope, key_rope, window_kv, sinks)
    walk = actual_seq_qlen, actual_seq_kvlen, compress_ratio, sum(q.shape[1:]), window_kv, sliding_window
    width, (outputs, maxima, totals) = query_nope.shape[-1], (Whole(query_nope) for _ in range(3))
    for piece in pieces(query_nope, compressed_kv, topk_indices, *walk):
        keys = piece.keys(bank)
        probs, _, maximum, total = _softmax(piece.of(q), keys, piece.live, sinks[piece.queries], scale)
        outputs.append(marked("Attend", F.pad(probs @ keys[..., :width], (0, q.shape[-1] - width))))
        maxima.append(maximum)
        totals.append(total)
    return outputs.joined(), maxima.joined(), totals.joined()


def dsa_sparse_attention_vjp(
    d_output: Tensor,
    query_nope: Tensor,
    compressed_kv: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    window_kv: Tensor | None,
    sinks: Tensor | None,
    topk_indices: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    scale: float,
    compress_ratio: int,
    sliding_window: int | None,
) -> tuple[Tensor | None, ...]:
    """It takes do·o from the probabilities, since the output has been rounded."""
    q, bank, every_sink = _attention_operands(query_nope, compressed_kv, query_rope, key_rope, window_kv, sinks)
    walk = actual_seq_qlen, actual_seq_kvlen, compress_ratio, sum(q.shape[1:]), window_kv, sliding_window
    width, seeds = query_nope.shape[-1], flat(d_output, 2)
    d_bank, d_queries, d_sinks = torch.zeros_like(bank), Whole(query_nope), Whole(query_nope)
    for piece in pieces(query_nope, compressed_kv, topk_indices, *walk):
        queries, keys, seed = piece.of(q), piece.keys(bank), piece.of(seeds)[..., :width]
        probs, sunk, _, _ = _softmax(queries, keys, piece.live, every_sink[piece.queries], scale)
        d_probs = (seed @ keys[..., :width].mT).where(piece.live, 0)
        mean = (probs * d_probs).sum(-1)
        d_logits = marked("LogitsGrad", (scale * probs * (d_probs - mean.unsqueeze(-1))).where(piece.live, 0))
        d_queries.append(d_logits @ keys)
        d_sinks.append(-mean * sunk)
        d_bank = piece.added_to(d_bank, d_logits.mT @ queries + F.pad(probs.mT @ seed, (0, q.shape[-1] - width)))

    entries, tokens = (0 if part is None else part.shape[-3] for part in (compressed_kv, window_kv))
    d_q = d_queries.joined()
    d_keys = d_bank[1:].reshape(*query_nope.shape[:-3], entries + tokens, 1, q.shape[-1])
    gradients = {
        "QueryGrad": (query_nope, d_q[..., :width]),
        "EntryGrad": (compressed_kv, d_keys[..., :entries, :, :width]),
        "QueryRopeGrad": (query_rope, d_q[..., width:]),
        "KeyRopeGrad": (key_rope, d_keys[..., width:]),
        "WindowGrad": (window_kv, d_keys[..., entries:, :, :]),
        "SinkGrad": (sinks, d_sinks.joined().sum(-2)),
    }
    return tuple(None if given is None else stage(name, gradient) for name, (given, gradient) in gradients.items())


def _teacher(logits: Tensor, softmax_max: Tensor, softmax_sum: Tensor, piece: Piece) -> Tensor:
    """[queries, 1, slots]. One softmax over heads and slots renormalises it, even where its mass would underflow."""
    logs = logits - softmax_max[piece.queries].unsqueeze(-1) - softmax_sum[piece.queries].log().unsqueeze(-1)
    shares = logs.where(piece.live, -torch.inf).flatten(1).softmax(-1).view_as(logs)
    return marked("Teacher", shares.sum(1, keepdim=True).where(piece.live, 0))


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
) -> tuple[Tensor | None, ...]:
    """Each batch row's KL, summed over its queries, and if asked its three unscaled gradients as residuals."""
    index_bank, index_queries, weights = bank_of(index_key), flat(index_query, 2), flat(merge_weight, 1)
    bank, queries = bank_of(joined(key, key_rope)), flat(joined(query, query_rope), 2)
    statistics, cost = (flat(softmax_max, 1), flat(softmax_sum, 1)), sum((*queries.shape[1:], *index_queries.shape[1:]))
    d_bank, (terms, d_queries, d_weights) = torch.zeros_like(index_bank), (Whole(index_query) for _ in range(3))
    for piece in pieces(index_query, index_key, topk_indices, actual_seq_qlen, actual_seq_kvlen, compress_ratio, cost):
        q, keys, live = piece.of(index_queries), piece.keys(index_bank), piece.live
        w = piece.of(weights).to(q.dtype)
        dots, scores = _scores(q, keys, w, live)
        logits = marked("AttentionLogits", scale * (piece.of(queries) @ piece.keys(bank).mT))
        p = _teacher(logits, *statistics, piece).to(q.dtype)
        hidden = ~live & live.any(-1, keepdim=True)
        log_y = marked("LogStudent", scores.masked_fill(hidden, -torch.inf).log_softmax(-1).where(live, 0))
        terms.append(marked("Divergence", torch.xlogy(p, p) - p * log_y).sum((1, 2)))
        if keep_gradients:
            d_scores = marked("ScoresGrad", (log_y.exp() - p).where(live, 0))
            d_dots = marked("DotsGrad", (w.unsqueeze(-1) * d_scores).where(dots != 0, 0))
            d_queries.append(d_dots @ keys)
            d_weights.append((dots * d_scores).sum(-1))
            d_bank = piece.added_to(d_bank, d_dots.mT @ q)
    kl = stage("Sum", terms.joined().sum(-1))
    if not keep_gradients:
        return kl, None, None, None
    d_query = stage("QueryGrad", d_queries.joined())
    d_key = stage("KeyGrad", d_bank[1:].reshape(index_key.shape))
    return kl, d_query, d_key, stage("WeightsGrad", d_weights.joined())


def dsa_kl_loss_into(out: Any, **call: Any) -> None:
    for target, result in zip(out, dsa_kl_loss(**call), strict=True):
        target.copy_(result)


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
) -> tuple[Tensor, Tensor, Tensor]:
    teacher = query, key, query_rope, key_rope, topk_indices, softmax_max, softmax_sum
    results: Any = dsa_kl_loss(
        index_query, index_key, merge_weight, *teacher, actual_seq_qlen, actual_seq_kvlen, scale, compress_ratio
    )
    return scale_gradients(d_kl, *results[1:])
