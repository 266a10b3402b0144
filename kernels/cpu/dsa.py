"""The dense indexer loss: src/dsa/."""

from typing import Any

from torch import Tensor

from hmops.kernels.cpu.extension import native
from hmops.kernels.interface import Kernel
from hmops.reference.dsa_backward import backward_from


def on_host(*lengths: Tensor | None) -> list[Tensor | None]:
    return [None if ends is None else ends.cpu() for ends in lengths]


def dsa_dense_indexer_lse(
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    out: Any,
) -> None:
    native.dsa_dense_indexer_lse(index_query, index_key, head_weights, *on_host(query_lengths, key_lengths), *out)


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
    native.dsa_dense_attention_lse(query, key, query_rope, key_rope, *on_host(query_lengths, key_lengths), scale, *out)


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
    **rest: Any,
) -> None:
    operands = index_query, index_key, head_weights, query, key, query_rope, key_rope
    statistics = softmax_max, softmax_sum, indexer_max, indexer_sum
    native.dsa_dense_indexer_kl_loss(*operands, *statistics, *on_host(query_lengths, key_lengths), scale, *out)


KERNELS = {
    run.__name__: Kernel(run) for run in (dsa_dense_indexer_lse, dsa_dense_attention_lse, dsa_dense_indexer_kl_loss)
} | {"dsa_dense_indexer_kl_loss_backward": Kernel(backward_from(dsa_dense_indexer_kl_loss))}
