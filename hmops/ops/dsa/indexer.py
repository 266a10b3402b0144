"""Choosing each query's entries."""

import torch
from torch import Tensor

from hmops.core.checks import check_range
from hmops.core.define import define_op
from hmops.kernels.interface import Spec
from hmops.ops.dsa import documents
from hmops.ops.dsa.batch_layout import BatchLayout, merged
from hmops.ops.dsa.documents import SPARSE_LENGTHS
from hmops.ops.dsa.operands import check_indexer
from hmops.ops.index_lists import IndexList
from hmops.reference.dsa import indexer as reference
from hmops.reference.dsa.documents import Documents, most_key_tokens
from hmops.reference.dsa.slots import as_kernel

MOST_SLOTS = 2**24


def dsa_indexer(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    actual_seq_qlen: IndexList | None,
    actual_seq_kvlen: IndexList | None,
    sparse_count: int,
    *,
    compress_ratio: int = 1,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Choose each query's best visible entries, by the score Σₕ wₕ·relu(qₕ·k).

    Args:
        index_query: [B, S, Hi, Di].
        index_key: [B, Sc, 1, Di], a row for each entry.
        merge_weight: [B, S, Hi], the heads' weights. The score has no scale, so fold yours in here.
        actual_seq_qlen: The documents' running ends over the B·S queries. With None, each batch row is one document.
        actual_seq_kvlen: Their running ends in key tokens, or None if `actual_seq_qlen` is.
        sparse_count: K, how many entries to choose.
        compress_ratio: How many key tokens an entry stands for.

    Returns:
        `topk_indices`, and then the three inputs with their first two axes merged. The indices are [B·S, 1, K] in
        int32. They count from their document's first entry, fall by score, and end in -1 where too few are visible.
    """
    lengths = {"actual_seq_qlen": actual_seq_qlen, "actual_seq_kvlen": actual_seq_kvlen}
    layout = BatchLayout("dsa_indexer", "index_query", index_query, ("Hi", "Di"), lengths)
    keys = layout.keys("index_key", index_key, 1, index_query.shape[-1])
    weights = layout.queries("merge_weight", merge_weight, "Hi")
    indices = indexer_op(layout.first, keys, weights, *layout.ends, sparse_count, compress_ratio)
    return layout.merged(indices), merged(index_query), merged(index_key), merged(merge_weight)


def _shapes(
    index_query: Spec,
    index_key: Spec,
    merge_weight: Spec,
    actual_seq_qlen: Spec | None,
    actual_seq_kvlen: Spec | None,
    sparse_count: int,
    compress_ratio: int,
) -> Spec:
    check_indexer(index_query, index_key, "merge_weight", merge_weight, ("T", "Sc"))
    lengths = actual_seq_qlen, actual_seq_kvlen
    documents.check_sparse_length_shapes(index_query, *lengths, compress_ratio, "index_key", index_key)
    check_range("sparse_count", sparse_count, 1, MOST_SLOTS)
    return Spec((*index_query.shape[:-2], 1, sparse_count), torch.int32)


def check_values(
    index_query: Tensor,
    index_key: Tensor,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    compress_ratio: int,
) -> None:
    lengths = actual_seq_qlen, actual_seq_kvlen
    documents.check_sparse_lengths(index_query, *lengths, compress_ratio, "index_key", index_key)


def padding(
    index_query: Tensor,
    index_key: Tensor,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    compress_ratio: int,
) -> dict[str, Tensor]:
    key_tokens = most_key_tokens(index_query.shape[1], actual_seq_kvlen)
    packed = Documents.of(actual_seq_qlen, actual_seq_kvlen, index_query.shape[:2], key_tokens, "cpu")
    queries, entries, _ = documents.padding(packed, compress_ratio, index_key.shape[1])
    return {"q": queries, "e": entries}


def _flops(
    index_query: Spec, actual_seq_qlen: Tensor | None, actual_seq_kvlen: Tensor | None, compress_ratio: int
) -> int:
    pairs = documents.count_pairs(index_query, actual_seq_qlen, actual_seq_kvlen, compress_ratio)
    return 2 * pairs * index_query.shape[-2] * index_query.shape[-1]


SCORE_STAGES = """
    ReluDots  index_query index_key* -> dots
    Scores    dots merge_weight -> scores
"""

indexer_op = define_op(
    "hmops::dsa_indexer",
    reference.dsa_indexer,
    None,
    _shapes,
    outputs=("topk_indices",),
    rows=("index_query", "index_key", "merge_weight", *SPARSE_LENGTHS),
    row_ndim=3,
    broadcasts=True,
    host_inputs=SPARSE_LENGTHS,
    check_values=check_values,
    axes={"index_query": "q hi di", "index_key": "e _ di", "merge_weight": "q hi", "topk_indices": "q _ k"},
    tokens="q e",
    padding=padding,
    selects={"topk_indices": reference.indexer_scores},
    flops=_flops,
    stages=SCORE_STAGES + "TopK scores -> topk_indices",
)
indexer_op.register_kernel("reference")(as_kernel(reference.dsa_indexer))
