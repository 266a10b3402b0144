"""The sparse stage's primitives. Their rows are batch rows, each with its own documents; see reference/key_slots.py."""

from typing import Any

import torch

from hmops.core.checks import INTEGERS, check_dtype, check_floats, check_range, check_shape
from hmops.core.define import define_op, open_to_kernels
from hmops.kernels.interface import Spec
from hmops.ops.sparse import documents, stages
from hmops.ops.sparse.documents import LENGTHS
from hmops.reference import sparse as reference
from hmops.reference.dsa_backward import backward_from, jvp_from_gradients
from hmops.reference.precision import wide_dtype
from hmops.reference.sparse import ATTENDED

_INDEXER = ("index_query", "index_key", "merge_weight")
_STATISTICS = ("softmax_max", "softmax_sum")
_MOST_SLOTS = 2**24


def _check_like(name: str, spec: Spec | None, query: Spec, *axes: Any) -> None:
    if spec is not None:
        check_shape(name, spec, *query.shape[:-3], *axes)
        check_dtype(name, spec, query.dtype)


def _check_indexer(index_query: Spec, index_key: Spec, merge_weight: Spec, **call: Any) -> None:
    check_floats("index_query", index_query, ..., "T", "Hi", "Di")
    _check_like("index_key", index_key, index_query, "Sc", 1, index_query.shape[-1])
    check_floats("merge_weight", merge_weight, *index_query.shape[:-1])
    documents.check_shapes(index_query, "index_key", call | {"index_key": index_key})


def _check_slots(query: Spec, entries: Spec | None, call: dict[str, Any]) -> None:
    query_rope, key_rope, topk_indices = call["query_rope"], call["key_rope"], call["topk_indices"]
    check_range("scale", call["scale"])
    if (query_rope is None) != (key_rope is None):
        raise ValueError("only one of query_rope and key_rope is None, expected both or neither")
    if entries is None and (query_rope or topk_indices):
        raise ValueError("compressed_kv is None, so the ropes and topk_indices must be None too")
    if query_rope is not None and entries is not None:
        _check_like("query_rope", query_rope, query, *query.shape[-3:-1], "Dr")
        _check_like("key_rope", key_rope, query, entries.shape[-3], 1, query_rope.shape[-1])
    if topk_indices is not None:
        check_shape("topk_indices", topk_indices, *query.shape[:-2], 1, "K")
        check_dtype("topk_indices", topk_indices, *INTEGERS)


def _indexer_shapes(**call: Any) -> Spec:
    _check_indexer(**call)
    check_range("sparse_count", call["sparse_count"], 1, _MOST_SLOTS)
    return Spec((*call["index_query"].shape[:-2], 1, call["sparse_count"]), torch.int32)


def _attention_shapes(**call: Any) -> tuple[Spec, Spec, Spec]:
    query, entries, rope, _, window, sinks = (call[name] for name in ATTENDED)
    check_floats("query_nope", query, ..., "T", "N", "D")
    _check_like("compressed_kv", entries, query, "Sc", 1, query.shape[-1])
    _check_like("window_kv", window, query, "Sk", 1, query.shape[-1])
    check_floats("sinks", sinks, *query.shape[:-3], query.shape[-2])
    if entries is None and window is None:
        raise ValueError("compressed_kv and window_kv are both None, expected some keys")
    if (window is None) != (call["sliding_window"] is None):
        raise ValueError("only one of window_kv and sliding_window is None, expected both or neither")
    if window is not None:
        check_range("sliding_window", call["sliding_window"], 1)
        if rope is not None:
            raise ValueError("there are ropes beside a window, whose keys have none: keep the rotated channels in D")
    _check_slots(query, entries, call)
    documents.check_shapes(query, "compressed_kv", call)
    statistic = Spec(query.shape[:-1], wide_dtype(query.dtype))
    return Spec((*query.shape[:-1], query.shape[-1] + _width(rope)), query.dtype), statistic, statistic


def _kl_shapes(**call: Any) -> tuple[Spec | None, ...]:
    _check_indexer(**call)
    index_query, query = call["index_query"], call["query"]
    check_floats("query", query, *index_query.shape[:-2], "N", "D")
    if query.shape[-2] == 0:
        raise ValueError("query has no heads, expected at least one")
    _check_like("key", call["key"], query, call["index_key"].shape[-3], 1, query.shape[-1])
    _check_slots(query, call["key"], call)
    for name in _STATISTICS:
        check_shape(name, call[name], *query.shape[:-1])
        check_dtype(name, call[name], torch.float32, torch.float64)
    dtype = wide_dtype(index_query.dtype)
    kept = [Spec(call[name].shape, dtype) if call["keep_gradients"] else None for name in _INDEXER]
    return Spec(index_query.shape[:-3], dtype), *kept


def _width(spec: Spec | None) -> int:
    return 0 if spec is None else spec.shape[-1]


def _entry_pairs(query: Spec, call: dict[str, Any]) -> int:
    indices = call.get("topk_indices")
    return documents.pairs(query, call["compress_ratio"], indices and indices.shape[-1], call)


def _indexer_flops(index_query: Spec, **call: Any) -> int:
    return 2 * _entry_pairs(index_query, call) * index_query.shape[-2] * index_query.shape[-1]


def _attention_flops(query_nope: Spec, **call: Any) -> int:
    pairs = 0 if call["compressed_kv"] is None else _entry_pairs(query_nope, call)
    pairs += documents.pairs(query_nope, 1, call["sliding_window"] or 0, call)
    return 2 * pairs * query_nope.shape[-2] * (2 * query_nope.shape[-1] + _width(call["query_rope"]))


def _kl_flops(query: Spec, **call: Any) -> int:
    teacher = 2 * _entry_pairs(query, call) * query.shape[-2] * (query.shape[-1] + _width(call["query_rope"]))
    return teacher + _indexer_flops(**call)


def _kl_vjp_flops(wanted: Any, **call: Any) -> int:
    return (bool(wanted.d_index_query) + bool(wanted.d_index_key)) * _indexer_flops(**call)


def _documents(query: str, entries: str) -> dict[str, Any]:
    """What the three declare alike, given the names of their queries and their entries."""
    return {
        "row_ndim": 3,
        "host_inputs": LENGTHS,
        "broadcasts": True,
        "check_values": lambda **call: documents.check_values(call[query], entries, call),
        "padding": lambda **call: documents.padding(call[query], entries, call),
    }


_INDEXER_AXES = {"index_query": "q hi di", "index_key": "e _ di", "merge_weight": "q hi", "topk_indices": "q _ k"}
_SHARED_AXES = {"query_rope": "q n dr", "key_rope": "e _ dr", "softmax_max softmax_sum": "q n"}

indexer_op = define_op(
    "hmops::dsa_indexer",
    reference.dsa_indexer,
    None,
    _indexer_shapes,
    outputs=("topk_indices",),
    rows=(*_INDEXER, *LENGTHS),
    axes=_INDEXER_AXES,
    tokens="q e",
    selects={"topk_indices": reference.indexer_scores},
    flops=_indexer_flops,
    stages=stages.INDEXER,
    **_documents("index_query", "index_key"),
)
attention_op = define_op(
    "hmops::dsa_sparse_attention",
    reference.dsa_sparse_attention,
    reference.dsa_sparse_attention_vjp,
    _attention_shapes,
    jvp=reference.dsa_sparse_attention_jvp,
    hvp=reference.dsa_sparse_attention_hvp,
    outputs=("output", *_STATISTICS),
    detached=_STATISTICS,
    differentiable=ATTENDED,
    rows=(*ATTENDED, "topk_indices", *LENGTHS),
    axes={"query_nope": "q n d", "compressed_kv": "e _ d", "window_kv": "w _ d", "sinks": "n", "output": "q n _"}
    | {"topk_indices": "q _ k"}
    | _SHARED_AXES,
    tokens="q e w",
    independent="n",
    masks=("sinks", "logits", "softmax_max"),
    flops=_attention_flops,
    stages=stages.ATTENTION,
    vjp_stages=stages.ATTENTION_GRAD,
    **_documents("query_nope", "compressed_kv"),
)
kl_op = define_op(
    "hmops::dsa_kl_loss",
    reference.dsa_kl_loss,
    reference.dsa_kl_loss_vjp,
    _kl_shapes,
    jvp=jvp_from_gradients(*_INDEXER),
    hvp=reference.dsa_kl_loss_hvp,
    outputs=("kl",),
    residuals=("kept_query", "kept_key", "kept_weights"),
    differentiable=_INDEXER,
    rows=(*_INDEXER, "query", "key", "query_rope", "key_rope", "topk_indices", *_STATISTICS, *LENGTHS),
    axes=_INDEXER_AXES
    | _SHARED_AXES
    | {"query": "q n d", "key": "e _ d", "kept_query": "q hi di", "kept_key": "e _ di", "kept_weights": "q hi"},
    tokens="q e",
    masks=("softmax_max",),
    flops=_kl_flops,
    vjp_flops=_kl_vjp_flops,
    stages=stages.KL,
    vjp_stages=stages.KL_GRAD,
    **_documents("index_query", "index_key"),
)
kl_op.register_vjp_kernel("reference")(backward_from(reference.dsa_kl_loss_into, "merge_weight"))

# As kernels these rules are opaque, so that no graph keeps their pieces.
open_to_kernels(attention_op)
open_to_kernels(kl_op, rules=["hvp"])
attention_op.register_jvp_kernel("reference")(reference.dsa_sparse_attention_jvp)
attention_op.register_hvp_kernel("reference")(reference.dsa_sparse_attention_hvp)
kl_op.register_hvp_kernel("reference")(reference.dsa_kl_loss_hvp)
