"""The sparse stage of DeepSeek sparse attention: choosing entries, attending to them, and the indexer's loss."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.dsa import scale_gradients, student_tangents
from hmops.reference.key_slots import Piece, Whole, bank_of, flat, joined, marked, pieces
from hmops.reference.stages import stage

ATTENDED = "query_nope", "compressed_kv", "query_rope", "key_rope", "window_kv", "sinks"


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
    return _attention_gradients(
        d_queries, d_bank, d_sinks, query_nope, compressed_kv, query_rope, key_rope, window_kv, sinks
    )


def _attention_gradients(
    d_queries: Whole, d_bank: Tensor, d_sinks: Whole, query_nope: Tensor, *others: Tensor | None
) -> tuple[Tensor | None, ...]:
    """Those of the six inputs, from those of `_attention_operands`."""
    compressed_kv, query_rope, key_rope, window_kv, sinks = others
    entries, tokens = (0 if part is None else part.shape[-3] for part in (compressed_kv, window_kv))
    d_q, width = d_queries.joined(), query_nope.shape[-1]
    d_keys = d_bank[1:].reshape(*query_nope.shape[:-3], entries + tokens, 1, d_q.shape[-1])
    gradients = {
        "QueryGrad": (query_nope, d_q[..., :width]),
        "EntryGrad": (compressed_kv, d_keys[..., :entries, :, :width]),
        "QueryRopeGrad": (query_rope, d_q[..., width:]),
        "KeyRopeGrad": (key_rope, d_keys[..., width:]),
        "WindowGrad": (window_kv, d_keys[..., entries:, :, :]),
        "SinkGrad": (sinks, d_sinks.joined().sum(-2)),
    }
    return tuple(None if given is None else stage(name, gradient) for name, (given, gradient) in gradients.items())


def _pushed_attention(call: dict[str, Any], prefix: str) -> Iterator[tuple[Any, ...]]:
    """Each piece, with its queries, keys, probabilities and sinks' shares, and then the tangents of those four."""
    q, bank, sinks = _attention_operands(*(call[name] for name in ATTENDED))
    t_q, t_bank, t_sinks = _attention_operands(*(call[prefix + name] for name in ATTENDED))
    t_sinks = t_sinks.where(sinks != -torch.inf, 0)
    walk = call["actual_seq_qlen"], call["actual_seq_kvlen"], call["compress_ratio"], sum(q.shape[1:])
    window = call["window_kv"], call["sliding_window"]
    for piece in pieces(call["query_nope"], call["compressed_kv"], call["topk_indices"], *walk, *window):
        queries, keys, t_queries, t_keys = piece.of(q), piece.keys(bank), piece.of(t_q), piece.keys(t_bank)
        probs, sunk, _, _ = _softmax(queries, keys, piece.live, sinks[piece.queries], call["scale"])
        t_logits = (call["scale"] * (t_queries @ keys.mT + queries @ t_keys.mT)).where(piece.live, 0)
        t_sink = piece.of(t_sinks)
        mean = (probs * t_logits).sum(-1) + sunk * t_sink
        t_probs, t_sunk = probs * (t_logits - mean.unsqueeze(-1)), sunk * (t_sink - mean)
        yield piece, queries, keys, probs, sunk, t_queries, t_keys, t_probs, t_sunk


def dsa_sparse_attention_jvp(**call: Any) -> tuple[Tensor, None, None]:
    width, parts = call["query_nope"].shape[-1], Whole(call["query_nope"])
    for _, queries, keys, probs, _, _, t_keys, t_probs, _ in _pushed_attention(call, "d_"):
        parts.append(F.pad(t_probs @ keys[..., :width] + probs @ t_keys[..., :width], (0, queries.shape[-1] - width)))
    return parts.joined(), None, None


def dsa_sparse_attention_hvp(d_output: Tensor, scale: float, **call: Any) -> tuple[Tensor | None, ...]:
    operands, seeds, width = [call[name] for name in ATTENDED], flat(d_output, 2), call["query_nope"].shape[-1]
    of_queries, of_sinks = Whole(d_output), Whole(d_output)
    of_bank = torch.zeros_like(_attention_operands(*operands)[1])
    for piece, queries, keys, probs, sunk, *tangents in _pushed_attention(call | {"scale": scale}, "t_"):
        (t_queries, t_keys, t_probs, t_sunk), seed = tangents, piece.of(seeds)[..., :width]
        d_probs, t_d_probs = ((seed @ rows[..., :width].mT).where(piece.live, 0) for rows in (keys, t_keys))
        mean, t_mean = (probs * d_probs).sum(-1), (t_probs * d_probs + probs * t_d_probs).sum(-1)
        centred, t_centred = d_probs - mean.unsqueeze(-1), t_d_probs - t_mean.unsqueeze(-1)
        d_logits = (scale * probs * centred).where(piece.live, 0)
        t_d_logits = (scale * (t_probs * centred + probs * t_centred)).where(piece.live, 0)
        of_queries.append(t_d_logits @ keys + d_logits @ t_keys)
        of_sinks.append(-t_mean * sunk - mean * t_sunk)
        as_values = F.pad(t_probs.mT @ seed, (0, queries.shape[-1] - width))
        of_bank = piece.added_to(of_bank, t_d_logits.mT @ queries + d_logits.mT @ t_queries + as_values)
    return _attention_gradients(of_queries, of_bank, of_sinks, *operands)


def _teacher(logits: Tensor, softmax_max: Tensor, softmax_sum: Tensor, piece: Piece) -> Tensor:
    """[queries, 1, slots]. One softmax over heads and slots renormalises it, even where its mass would underflow."""
    logs = logits - softmax_max[piece.queries].unsqueeze(-1) - softmax_sum[piece.queries].log().unsqueeze(-1)
    shares = logs.where(piece.live, -torch.inf).flatten(1).softmax(-1).view_as(logs)
    return marked("Teacher", shares.sum(1, keepdim=True).where(piece.live, 0))


def _log_student(scores: Tensor, live: Tensor) -> Tensor:
    hidden = ~live & live.any(-1, keepdim=True)
    return marked("LogStudent", scores.masked_fill(hidden, -torch.inf).log_softmax(-1).where(live, 0))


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
        log_y = _log_student(scores, live)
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


def dsa_kl_loss_hvp(index_query: Tensor, index_key: Tensor, **call: Any) -> tuple[Tensor, Tensor, Tensor]:
    index_bank, t_bank = bank_of(index_key), bank_of(call["t_index_key"])
    rows = [flat(index_query, 2), flat(call["t_index_query"], 2)]
    rows += [flat(call["merge_weight"], 1), flat(call["t_merge_weight"], 1)]
    bank, queries = bank_of(joined(call["key"], call["key_rope"])), flat(joined(call["query"], call["query_rope"]), 2)
    statistics = flat(call["softmax_max"], 1), flat(call["softmax_sum"], 1)
    cost = sum((*queries.shape[1:], *rows[0].shape[1:]))
    walk = call["topk_indices"], call["actual_seq_qlen"], call["actual_seq_kvlen"], call["compress_ratio"], cost
    of_bank, of_queries, of_weights = torch.zeros_like(index_bank), Whole(index_query), Whole(index_query)
    for piece in pieces(index_query, index_key, *walk):
        q, t_q, w, t_w = (piece.of(row).to(index_bank.dtype) for row in rows)
        keys, t_keys = piece.keys(index_bank), piece.keys(t_bank)
        dots, scores = _scores(q, keys, w, piece.live)
        p = _teacher(call["scale"] * (piece.of(queries) @ piece.keys(bank).mT), *statistics, piece).to(q.dtype)
        y = _log_student(scores, piece.live).exp().where(piece.live, 0)
        d_dots, t_d_dots, t_d_w = student_tangents(w, t_w, dots, t_q @ keys.mT + q @ t_keys.mT, y, y - p)
        of_queries.append(t_d_dots @ keys + d_dots @ t_keys)
        of_weights.append(t_d_w)
        of_bank = piece.added_to(of_bank, t_d_dots.mT @ q + d_dots.mT @ t_q)
    of_keys = of_bank[1:].reshape(index_key.shape)
    return scale_gradients(call["d_kl"], of_queries.joined(), of_keys, of_weights.joined())
