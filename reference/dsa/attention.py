"""Attention to each query's slots, in which every key is also its own value, and its derivatives."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.dsa.chunks import Collected
from hmops.reference.dsa.slots import Chunk, Slots, bank_of, chunk_stage, flat, with_rope
from hmops.reference.precision import wide_dtype
from hmops.reference.stages import stage


class Inputs(NamedTuple):
    """The differentiable inputs, or their tangents."""

    query_nope: Tensor
    compressed_kv: Tensor | None
    query_rope: Tensor | None
    key_rope: Tensor | None
    window_kv: Tensor | None
    sinks: Tensor | None

    def bank(self) -> Tensor:
        entries = None if self.compressed_kv is None else with_rope(self.compressed_kv, self.key_rope)
        return bank_of(entries, self.window_kv)

    def queries(self) -> Tensor:
        """[all queries, heads, D + Dr]."""
        return flat(with_rope(self.query_nope, self.query_rope), 2)

    def sink_of_each_query(self) -> Tensor:
        """[all queries, heads], wide. No sink is one of -inf."""
        dtype = wide_dtype(self.query_nope.dtype)
        sinks = self.query_nope.new_full((1,), -torch.inf, dtype=dtype) if self.sinks is None else self.sinks.to(dtype)
        return flat(sinks.unsqueeze(-2).expand(self.query_nope.shape[:-1]), 1)

    def gradients(self, d_queries: Tensor, d_bank: Tensor, d_sinks: Tensor) -> tuple[Tensor | None, ...]:
        """Those of the inputs, from those of the queries, the bank and each query's sink."""
        entries, tokens = (0 if keys is None else keys.shape[-3] for keys in (self.compressed_kv, self.window_kv))
        *batch, _, _, width = self.query_nope.shape
        d_keys = d_bank[1:].reshape(*batch, entries + tokens, 1, d_queries.shape[-1])
        gradients = {
            "QueryGrad": d_queries[..., :width],
            "EntryGrad": d_keys[..., :entries, :, :width],
            "QueryRopeGrad": d_queries[..., width:],
            "KeyRopeGrad": d_keys[..., width:],
            "WindowGrad": d_keys[..., entries:, :, :],
            "SinkGrad": d_sinks.sum(-2),
        }
        pairs = zip(self, gradients.items(), strict=True)
        return tuple(None if given is None else stage(name, gradient) for given, (name, gradient) in pairs)


class _Attended(NamedTuple):
    """A chunk's part of the forward, or its tangents."""

    queries: Tensor  # [queries, heads, D + Dr]
    keys: Tensor  # [queries, slots, D + Dr]
    values: Tensor  # [queries, slots, D]
    probabilities: Tensor  # [queries, heads, slots]
    sink_probability: Tensor  # [queries, heads]


def _attend(inputs: Inputs, slots: Slots, scale: float) -> Iterator[tuple[Chunk, _Attended, Tensor, Tensor]]:
    """Each chunk, its softmax, and that softmax's maximum and sum."""
    all_queries, bank, sinks = inputs.queries(), inputs.bank(), inputs.sink_of_each_query()
    for chunk in slots.chunks(sum(all_queries.shape[1:])):
        queries, keys = chunk.rows(all_queries), chunk.gather(bank)
        logits = chunk_stage("Logits", (scale * (queries @ keys.mT)).where(chunk.filled, -torch.inf))
        logits = torch.cat([logits, sinks[chunk.queries].unsqueeze(-1)], -1)
        maximum = chunk_stage("Max", logits.detach().amax(-1))
        weights = (logits - maximum.where(maximum != -torch.inf, 0).unsqueeze(-1)).exp()
        exp_sum = chunk_stage("ExpSum", weights.sum(-1))
        shares = weights / exp_sum.where(exp_sum != 0, 1).unsqueeze(-1)
        probabilities = chunk_stage("Softmax", shares[..., :-1].where(chunk.filled, 0))
        values = keys[..., : inputs.query_nope.shape[-1]]
        yield chunk, _Attended(queries, keys, values, probabilities, shares[..., -1]), maximum, exp_sum.detach()


def _attend_with_tangents(
    inputs: Inputs, tangents: Inputs, slots: Slots, scale: float
) -> Iterator[tuple[Chunk, _Attended, _Attended]]:
    all_t_queries, t_bank = tangents.queries(), tangents.bank()
    t_sinks = tangents.sink_of_each_query().where(inputs.sink_of_each_query() != -torch.inf, 0)
    for chunk, primal, _, _ in _attend(inputs, slots, scale):
        t_queries, t_keys = chunk.rows(all_t_queries), chunk.gather(t_bank)
        t_logits = (scale * (t_queries @ primal.keys.mT + primal.queries @ t_keys.mT)).where(chunk.filled, 0)
        t_sink = chunk.rows(t_sinks)
        mean = (primal.probabilities * t_logits).sum(-1) + primal.sink_probability * t_sink
        t_probabilities = primal.probabilities * (t_logits - mean.unsqueeze(-1))
        t_sink_probability = primal.sink_probability * (t_sink - mean)
        t_values = t_keys[..., : primal.values.shape[-1]]
        yield chunk, primal, _Attended(t_queries, t_keys, t_values, t_probabilities, t_sink_probability)


def _as_wide_as(keys: Tensor, values: Tensor) -> Tensor:
    """A value has zeros in place of the rope."""
    return F.pad(values, (0, keys.shape[-1] - values.shape[-1]))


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
    from_indexer: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attention to the chosen entries and the window, and its softmax's statistics. `from_indexer` is for kernels."""
    inputs = Inputs(query_nope, compressed_kv, query_rope, key_rope, window_kv, sinks)
    lengths = actual_seq_qlen, actual_seq_kvlen
    slots = Slots(query_nope, compressed_kv, topk_indices, *lengths, compress_ratio, window_kv, sliding_window)
    output, softmax_max, softmax_sum = (Collected(query_nope) for _ in range(3))
    for _, attended, maximum, exp_sum in _attend(inputs, slots, scale):
        output.append(chunk_stage("Attend", _as_wide_as(attended.keys, attended.probabilities @ attended.values)))
        softmax_max.append(maximum)
        softmax_sum.append(exp_sum)
    return output.whole(), softmax_max.whole(), softmax_sum.whole()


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
    inputs = Inputs(query_nope, compressed_kv, query_rope, key_rope, window_kv, sinks)
    lengths = actual_seq_qlen, actual_seq_kvlen
    slots = Slots(query_nope, compressed_kv, topk_indices, *lengths, compress_ratio, window_kv, sliding_window)
    cotangents = flat(d_output, 2)[..., : query_nope.shape[-1]]
    d_queries, d_bank, d_sinks = Collected(query_nope), torch.zeros_like(inputs.bank()), Collected(query_nope)
    for chunk, (queries, keys, values, probabilities, sink_probability), _, _ in _attend(inputs, slots, scale):
        cotangent = chunk.rows(cotangents)
        d_probabilities = (cotangent @ values.mT).where(chunk.filled, 0)
        mean = (probabilities * d_probabilities).sum(-1)
        d_logits = scale * probabilities * (d_probabilities - mean.unsqueeze(-1))
        d_logits = chunk_stage("LogitsGrad", d_logits.where(chunk.filled, 0))
        d_queries.append(d_logits @ keys)
        d_sinks.append(-mean * sink_probability)
        d_bank = chunk.scatter_add(d_bank, d_logits.mT @ queries + _as_wide_as(keys, probabilities.mT @ cotangent))
    return inputs.gradients(d_queries.whole(), d_bank, d_sinks.whole())


def dsa_sparse_attention_jvp(
    d_query_nope: Tensor,
    d_compressed_kv: Tensor,
    d_query_rope: Tensor,
    d_key_rope: Tensor,
    d_window_kv: Tensor,
    d_sinks: Tensor,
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
) -> tuple[Tensor, None, None]:
    """An input that is None has None for its tangent."""
    inputs = Inputs(query_nope, compressed_kv, query_rope, key_rope, window_kv, sinks)
    tangents = Inputs(d_query_nope, d_compressed_kv, d_query_rope, d_key_rope, d_window_kv, d_sinks)
    lengths = actual_seq_qlen, actual_seq_kvlen
    slots = Slots(query_nope, compressed_kv, topk_indices, *lengths, compress_ratio, window_kv, sliding_window)
    t_output = Collected(query_nope)
    for _, primal, tangent in _attend_with_tangents(inputs, tangents, slots, scale):
        t_attended = tangent.probabilities @ primal.values + primal.probabilities @ tangent.values
        t_output.append(_as_wide_as(primal.keys, t_attended))
    return t_output.whole(), None, None


def dsa_sparse_attention_hvp(
    d_output: Tensor,
    t_query_nope: Tensor,
    t_compressed_kv: Tensor,
    t_query_rope: Tensor,
    t_key_rope: Tensor,
    t_window_kv: Tensor,
    t_sinks: Tensor,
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
    """The product rule, applied to each line of the VJP."""
    inputs = Inputs(query_nope, compressed_kv, query_rope, key_rope, window_kv, sinks)
    tangents = Inputs(t_query_nope, t_compressed_kv, t_query_rope, t_key_rope, t_window_kv, t_sinks)
    lengths = actual_seq_qlen, actual_seq_kvlen
    slots = Slots(query_nope, compressed_kv, topk_indices, *lengths, compress_ratio, window_kv, sliding_window)
    cotangents = flat(d_output, 2)[..., : query_nope.shape[-1]]
    t_d_queries, t_d_bank, t_d_sinks = Collected(d_output), torch.zeros_like(inputs.bank()), Collected(d_output)
    for chunk, primal, tangent in _attend_with_tangents(inputs, tangents, slots, scale):
        cotangent, p, t_p = chunk.rows(cotangents), primal.probabilities, tangent.probabilities
        d_p, t_d_p = ((cotangent @ side.values.mT).where(chunk.filled, 0) for side in (primal, tangent))
        mean, t_mean = (p * d_p).sum(-1), (t_p * d_p + p * t_d_p).sum(-1)
        centred, t_centred = d_p - mean.unsqueeze(-1), t_d_p - t_mean.unsqueeze(-1)
        d_logits = (scale * p * centred).where(chunk.filled, 0)
        t_d_logits = (scale * (t_p * centred + p * t_centred)).where(chunk.filled, 0)
        t_d_queries.append(t_d_logits @ primal.keys + d_logits @ tangent.keys)
        t_d_sinks.append(-t_mean * primal.sink_probability - mean * tangent.sink_probability)
        t_d_keys = t_d_logits.mT @ primal.queries + d_logits.mT @ tangent.queries
        t_d_bank = chunk.scatter_add(t_d_bank, t_d_keys + _as_wide_as(primal.keys, t_p.mT @ cotangent))
    return inputs.gradients(t_d_queries.whole(), t_d_bank, t_d_sinks.whole())
