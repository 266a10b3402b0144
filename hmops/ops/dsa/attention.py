"""Attending to the chosen entries and to a sliding window."""

import numbers

from torch import Tensor

from hmops.core.checks import check_floats, check_range
from hmops.core.define import define_op, register_tangent_primitives
from hmops.kernels.interface import Spec
from hmops.ops.dsa import documents
from hmops.ops.dsa.batch_layout import BatchLayout
from hmops.ops.dsa.documents import SPARSE_LENGTHS
from hmops.ops.dsa.operands import check_both_or_neither, check_indices, check_like, check_ropes, width_of
from hmops.ops.index_lists import IndexList
from hmops.reference.dsa import attention as reference
from hmops.reference.dsa.documents import MOST_KEY_TOKENS, Documents, most_key_tokens
from hmops.reference.dsa.slots import as_kernel
from hmops.reference.precision import wide_dtype


def dsa_sparse_attention(
    query_nope: Tensor,
    compressed_kv: Tensor | None,
    query_rope: Tensor | None,
    key_rope: Tensor | None,
    topk_indices: Tensor | None,
    scale: float,
    actual_seq_qlen: IndexList | None,
    actual_seq_kvlen: IndexList | None,
    *,
    compress_ratio: int = 1,
    window_kv: Tensor | None = None,
    sliding_window: int | None = None,
    sinks: Tensor | None = None,
    from_indexer: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attend to the chosen entries and to a sliding window. All heads share each key, which is also its own value.

    Args:
        query_nope: [B, S, N, D].
        compressed_kv: The entries [B, Sc, 1, D], or None for the window alone.
        query_rope: [B, S, N, Dr], further channels for the logits only, or None.
        key_rope: [B, Sc, 1, Dr], or None if `query_rope` is.
        topk_indices: [B·S, 1, K], as `dsa_indexer` gives them, or None for every visible entry. An index that is
            negative, out of range or not yet visible is skipped.
        scale: The factor on the logits.
        actual_seq_qlen: The documents' running ends over the B·S queries. With None, each batch row is one document.
        actual_seq_kvlen: Their running ends in key tokens, or None if `actual_seq_qlen` is. A document's last query
            is aligned with its last key token.
        compress_ratio: How many key tokens an entry stands for.
        window_kv: [B, Sk, 1, D], a key for each key token, or None for no window.
        sliding_window: How many of the latest tokens a query reads, its own included. It may exceed the sequence.
        sinks: [N], one more logit for each head, whose value is zero, or None.
        from_indexer: Your promise that each query's first min(K, visible) slots hold distinct visible indices and the
            rest are empty, as `dsa_indexer` gives them for the same lengths and ratio. It lets `cann` run Huawei's
            fused kernels, on which a query that breaks the promise may get NaN. Other backends ignore it.

    Returns:
        The output [B, S, N, D + Dr], whose last Dr channels are zero, and then the softmax's maximum and sum
        [1, B·S, N], which are at least float32 and have no gradient.
    """
    if isinstance(sliding_window, numbers.Integral) and sliding_window > MOST_KEY_TOKENS:
        sliding_window = MOST_KEY_TOKENS  # no document is longer, and a schema's integers have 64 bits
    lengths = {"actual_seq_qlen": actual_seq_qlen, "actual_seq_kvlen": actual_seq_kvlen}
    layout = BatchLayout("dsa_sparse_attention", "query_nope", query_nope, ("N", "D"), lengths)
    output, maximum, exp_sum = attention_op(
        layout.first,
        layout.keys("compressed_kv", compressed_kv, 1, query_nope.shape[3]),
        layout.queries("query_rope", query_rope, "N", "Dr"),
        layout.keys("key_rope", key_rope, 1, "Dr"),
        layout.keys("window_kv", window_kv, 1, query_nope.shape[3]),
        layout.parameter("sinks", sinks, query_nope.shape[2]),
        layout.per_token("topk_indices", topk_indices, 1, "K"),
        *layout.ends,
        scale,
        compress_ratio,
        sliding_window,
        from_indexer,
    )
    return layout.batched(output, query_nope.shape[1]), layout.merged(maximum)[None], layout.merged(exp_sum)[None]


def _shapes(
    query_nope: Spec,
    compressed_kv: Spec | None,
    query_rope: Spec | None,
    key_rope: Spec | None,
    window_kv: Spec | None,
    sinks: Spec | None,
    topk_indices: Spec | None,
    actual_seq_qlen: Spec | None,
    actual_seq_kvlen: Spec | None,
    scale: float,
    compress_ratio: int,
    sliding_window: int | None,
) -> tuple[Spec, Spec, Spec]:
    check_floats("query_nope", query_nope, ..., "T", "N", "D")
    *batch, queries, heads, width = query_nope.shape
    check_like("compressed_kv", compressed_kv, query_nope, "Sc", 1, width)
    check_like("window_kv", window_kv, query_nope, "Sk", 1, width)
    check_floats("sinks", sinks, *batch, heads)
    check_range("scale", scale)
    if compressed_kv is None and window_kv is None:
        raise ValueError("compressed_kv and window_kv are both None, expected some keys")
    check_both_or_neither(window_kv=window_kv, sliding_window=sliding_window)
    if sliding_window is not None:
        check_range("sliding_window", sliding_window, 1)
        if query_rope is not None:
            raise ValueError("there are ropes beside a window, whose keys have none: keep the rotated channels in D")
    if compressed_kv is not None:
        check_ropes(query_nope, compressed_kv, query_rope, key_rope)
        check_indices(query_nope, topk_indices)
    elif key_rope is not None or topk_indices is not None:
        raise ValueError("compressed_kv is None, so the ropes and topk_indices must be None too")
    lengths = actual_seq_qlen, actual_seq_kvlen
    documents.check_sparse_length_shapes(query_nope, *lengths, compress_ratio, "compressed_kv", compressed_kv)
    if actual_seq_qlen is None:
        documents.check_rows("window_kv", window_kv, queries, 1)
    statistic = Spec((*batch, queries, heads), wide_dtype(query_nope.dtype))
    return Spec((*batch, queries, heads, width + width_of(query_rope)), query_nope.dtype), statistic, statistic


def _check_values(
    query_nope: Tensor,
    compressed_kv: Tensor | None,
    window_kv: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    compress_ratio: int,
) -> None:
    lengths = actual_seq_qlen, actual_seq_kvlen
    documents.check_sparse_lengths(query_nope, *lengths, compress_ratio, "compressed_kv", compressed_kv, window_kv)


def _padding(
    query_nope: Tensor,
    compressed_kv: Tensor | None,
    window_kv: Tensor | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    compress_ratio: int,
    sliding_window: int | None,
) -> dict[str, Tensor]:
    key_tokens = most_key_tokens(query_nope.shape[1], actual_seq_kvlen, window_kv)
    packed = Documents.of(actual_seq_qlen, actual_seq_kvlen, query_nope.shape[:2], key_tokens, "cpu")
    entry_rows, window_rows = (0 if keys is None else keys.shape[1] for keys in (compressed_kv, window_kv))
    queries, entries, tokens = documents.padding(packed, compress_ratio, entry_rows, sliding_window or 0, window_rows)
    return {"q": queries, "e": entries, "w": tokens}


def _flops(
    query_nope: Spec,
    compressed_kv: Spec | None,
    query_rope: Spec | None,
    topk_indices: Spec | None,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    compress_ratio: int,
    sliding_window: int | None,
) -> int:
    lengths, top_k = (actual_seq_qlen, actual_seq_kvlen), None if topk_indices is None else topk_indices.shape[-1]
    pairs = 0 if compressed_kv is None else documents.count_pairs(query_nope, *lengths, compress_ratio, top_k)
    pairs += documents.count_pairs(query_nope, *lengths, 1, sliding_window or 0)
    return 2 * pairs * query_nope.shape[-2] * (2 * query_nope.shape[-1] + width_of(query_rope))


_SOFTMAX_STAGES = """
    Logits   query_nope compressed_kv* query_rope key_rope* window_kv* topk_indices -> logits
    Max      logits sinks* -> softmax_max
    ExpSum   logits sinks* softmax_max -> softmax_sum
    Softmax  logits softmax_max softmax_sum -> probabilities
"""
_GRADIENT_STAGES = """
    LogitsGrad      d_output probabilities compressed_kv* window_kv* -> logits_grad
    QueryGrad       logits_grad compressed_kv* window_kv* -> d_query_nope
    EntryGrad       logits_grad query_nope probabilities d_output -> d_compressed_kv*
    QueryRopeGrad?  logits_grad key_rope* -> d_query_rope
    KeyRopeGrad?    logits_grad query_rope -> d_key_rope*
    WindowGrad      logits_grad query_nope probabilities d_output -> d_window_kv*
    SinkGrad        d_output probabilities sinks* -> d_sinks*
"""

attention_op = define_op(
    "hmops::dsa_sparse_attention",
    reference.dsa_sparse_attention,
    reference.dsa_sparse_attention_vjp,
    _shapes,
    jvp=reference.dsa_sparse_attention_jvp,
    hvp=reference.dsa_sparse_attention_hvp,
    outputs=("output", "softmax_max", "softmax_sum"),
    detached=("softmax_max", "softmax_sum"),
    saved_on={"output": ("npu", "cuda", "meta")},  # the fused backwards read it, and meta stands in for their devices
    differentiable=reference.Inputs._fields,
    rows=(*reference.Inputs._fields, "topk_indices", *SPARSE_LENGTHS),
    row_ndim=3,
    broadcasts=True,
    host_inputs=SPARSE_LENGTHS,
    check_values=_check_values,
    axes={
        "query_nope": "q n d",
        "compressed_kv": "e _ d",
        "query_rope": "q n dr",
        "key_rope": "e _ dr",
        "window_kv": "w _ d",
        "sinks": "n",
        "topk_indices": "q _ k",
        "output": "q n _",
        "softmax_max softmax_sum": "q n",
    },
    tokens="q e w",
    independent="n",
    padding=_padding,
    masks=("sinks", "logits", "softmax_max"),
    flops=_flops,
    stages=_SOFTMAX_STAGES + "Attend probabilities compressed_kv* window_kv* -> output",
    vjp_stages=_SOFTMAX_STAGES + _GRADIENT_STAGES,
)
# As kernels the rules are opaque, so that no graph keeps their chunks.
register_tangent_primitives(attention_op)
attention_op.register_kernel("reference")(as_kernel(reference.dsa_sparse_attention))
attention_op.register_vjp_kernel("reference")(as_kernel(reference.dsa_sparse_attention_vjp))
attention_op.register_jvp_kernel("reference")(as_kernel(reference.dsa_sparse_attention_jvp))
attention_op.register_hvp_kernel("reference")(as_kernel(reference.dsa_sparse_attention_hvp))
