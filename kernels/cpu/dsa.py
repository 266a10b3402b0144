"""DeepSeek sparse attention: src/dsa/."""

from typing import Any

from torch import Tensor

from hmops.kernels.cpu.extension import native
from hmops.kernels.interface import Kernel
from hmops.reference.dsa.losses import backward_from


def _on_host(*lengths: Tensor | None) -> list[Tensor | None]:
    return [None if ends is None else ends.cpu() for ends in lengths]


def dsa_compress(kv: Tensor, gate: Tensor, position_bias: Tensor, actual_seq_len: Tensor | None, out: Any) -> None:
    if out.pooled.numel():
        native.dsa_compress(kv, gate, position_bias, *_on_host(actual_seq_len), *out)


def dsa_compress_backward(
    d_pooled: Tensor, kv: Tensor, gate: Tensor, position_bias: Tensor, actual_seq_len: Tensor | None, out: Any
) -> None:
    native.dsa_compress_backward(d_pooled, kv, gate, position_bias, *_on_host(actual_seq_len), *out)


def dsa_indexer(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    compress_ratio: int,
    out: Any,
) -> None:
    lengths = _on_host(actual_seq_qlen, actual_seq_kvlen)
    native.dsa_indexer(index_query, index_key, merge_weight, *lengths, compress_ratio, *out)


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
    compress_ratio: int,
    sliding_window: int | None,
    out: Any,
) -> None:
    operands = query_nope, compressed_kv, query_rope, key_rope, window_kv, sinks, topk_indices
    lengths = _on_host(actual_seq_qlen, actual_seq_kvlen)
    native.dsa_sparse_attention(*operands, *lengths, scale, compress_ratio, sliding_window or 0, *out)


def dsa_sparse_attention_backward(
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
    out: Any,
) -> None:
    operands = d_output, query_nope, compressed_kv, query_rope, key_rope, window_kv, sinks, topk_indices
    lengths = _on_host(actual_seq_qlen, actual_seq_kvlen)
    native.dsa_sparse_attention_backward(*operands, *lengths, scale, compress_ratio, sliding_window or 0, *out)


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
    compress_ratio: int,
    token_weights: Tensor | None,
    out: Any,
) -> None:
    student = index_query, index_key, merge_weight
    teacher = query, key, query_rope, key_rope, topk_indices, softmax_max, softmax_sum
    lengths = _on_host(actual_seq_qlen, actual_seq_kvlen)
    native.dsa_kl_loss(*student, *teacher, *lengths, token_weights, scale, compress_ratio, *out)


def dsa_dense_indexer_lse(
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    out: Any,
) -> None:
    native.dsa_dense_indexer_lse(index_query, index_key, head_weights, *_on_host(query_lengths, key_lengths), *out)


def dsa_dense_attention_lse(
    query: Tensor,
    key: Tensor,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    scale: float,
    out: Any,
) -> None:
    native.dsa_dense_attention_lse(query, key, query_rope, key_rope, *_on_host(query_lengths, key_lengths), scale, *out)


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
    out: Any,
) -> None:
    operands = index_query, index_key, head_weights, query, key, query_rope, key_rope
    statistics = softmax_max, softmax_sum, indexer_max, indexer_sum
    native.dsa_dense_indexer_kl_loss(*operands, *statistics, *_on_host(query_lengths, key_lengths), scale, *out)


KERNELS = {
    "dsa_compress": Kernel(dsa_compress),
    "dsa_compress_backward": Kernel(dsa_compress_backward),
    "dsa_indexer": Kernel(dsa_indexer),
    "dsa_sparse_attention": Kernel(dsa_sparse_attention),
    "dsa_sparse_attention_backward": Kernel(dsa_sparse_attention_backward),
    "dsa_kl_loss": Kernel(dsa_kl_loss),
    "dsa_kl_loss_backward": Kernel(backward_from(dsa_kl_loss, "merge_weight")),
    "dsa_dense_indexer_lse": Kernel(dsa_dense_indexer_lse),
    "dsa_dense_attention_lse": Kernel(dsa_dense_attention_lse),
    "dsa_dense_indexer_kl_loss": Kernel(dsa_dense_indexer_kl_loss),
    "dsa_dense_indexer_kl_loss_backward": Kernel(backward_from(dsa_dense_indexer_kl_loss)),
}
