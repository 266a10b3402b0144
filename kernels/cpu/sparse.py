"""The sparse stage of DSA: src/sparse/."""

from typing import Any

from torch import Tensor

from hmops.kernels.cpu.dsa import on_host
from hmops.kernels.cpu.extension import native
from hmops.kernels.interface import Kernel
from hmops.reference.dsa_backward import backward_from

_ATTENDED = ("query_nope", "compressed_kv", "query_rope", "key_rope", "window_kv", "sinks", "topk_indices")
_COMPARED = ("index_query", "index_key", "merge_weight", "query", "key", "query_rope", "key_rope", "topk_indices")


def _ends(call: dict[str, Any]) -> list[Tensor | None]:
    return on_host(call["actual_seq_qlen"], call["actual_seq_kvlen"])


def _attention_arguments(call: dict[str, Any]) -> tuple[Any, ...]:
    return *map(call.get, _ATTENDED), *_ends(call), call["scale"], call["compress_ratio"], call["sliding_window"] or 0


def dsa_indexer(index_query: Tensor, index_key: Tensor, merge_weight: Tensor, out: Any, **call: Any) -> None:
    native.dsa_indexer(index_query, index_key, merge_weight, *_ends(call), call["compress_ratio"], *out)


def dsa_sparse_attention(out: Any, **call: Any) -> None:
    native.dsa_sparse_attention(*_attention_arguments(call), *out)


def dsa_sparse_attention_backward(d_output: Tensor, out: Any, **call: Any) -> None:
    native.dsa_sparse_attention_backward(d_output, *_attention_arguments(call), *out)


def dsa_kl_loss(softmax_max: Tensor, softmax_sum: Tensor, out: Any, **call: Any) -> None:
    options = call["scale"], call["compress_ratio"]
    native.dsa_kl_loss(*map(call.get, _COMPARED), softmax_max, softmax_sum, *_ends(call), *options, *out)


KERNELS = {
    run.__name__: Kernel(run) for run in (dsa_indexer, dsa_sparse_attention, dsa_sparse_attention_backward, dsa_kl_loss)
} | {"dsa_kl_loss_backward": Kernel(backward_from(dsa_kl_loss, "merge_weight"))}
