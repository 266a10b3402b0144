"""The indexer's loss over all visible keys, whose teacher is a dense attention: the warm-up of DeepSeek-V3.2."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hmops.core.checks import check_shape, check_tensor, reported_as
from hmops.core.torch_glue.torch_internals import under_torch_func
from hmops.ops.coefficient import check_coefficient, weighted_mean
from hmops.ops.dsa.dense_primitives import attention_lse_op, indexer_lse_op, kl_op
from hmops.ops.index_lists import IndexList, as_index_tensor


def dsa_dense_indexer_lse(
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    *,
    query_lengths: IndexList | None = None,
    key_lengths: IndexList | None = None,
    layout: str = "TND",
) -> tuple[Tensor, Tensor]:
    """The maximum and the sum of exp(I − maximum) over each query's visible keys, for I = Σₕ wₕ·relu(qₕ·k).

    Shapes are shown for layout TND. BSND puts B in front of each.

    Args:
        index_query: [Tq, Hi, Di].
        index_key: [Tk, 1, Di].
        head_weights: [Tq, Hi].
        query_lengths: In TND, the documents' running ends over the queries. In BSND, each row's valid length, or None.
        key_lengths: The same for the keys. A document's last query is aligned with its last key.
        layout: "TND" or "BSND".

    Returns:
        Two tensors [1, Tq], which are at least float32 and have no gradient. A query that sees no key gets -inf and 0.
    """
    lengths = _document_ends("dsa_dense_indexer_lse", index_query, index_key, query_lengths, key_lengths, layout)
    return indexer_lse_op(index_query, index_key, head_weights, *lengths)


def dsa_dense_indexer_kl_loss(
    index_query: Tensor,
    index_key: Tensor,
    head_weights: Tensor,
    query: Tensor,
    key: Tensor,
    softmax_max: Tensor | None,
    softmax_sum: Tensor | None,
    indexer_lse: Sequence[Tensor] | None,
    *,
    scale: float,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    query_lengths: IndexList | None = None,
    key_lengths: IndexList | None = None,
    layout: str = "TND",
    loss_coefficient: float | Tensor = 1.0,
) -> Tensor:
    """The KL divergence from the head-mean attention to the indexer's softmax, averaged over tokens.

    Only the indexer's three inputs get gradients. Shapes are shown for layout TND. BSND puts B in front of each.

    Args:
        index_query: [Tq, Hi, Di].
        index_key: [Tk, 1, Di].
        head_weights: [Tq, Hi].
        query: The attention's, [Tq, N, D].
        key: The attention's, [Tk, Nkv, D], where Nkv divides N.
        softmax_max: The attention's, [Nkv, Tq, N/Nkv], or None to compute it here.
        softmax_sum: Likewise.
        indexer_lse: The result of `dsa_dense_indexer_lse`, or None to compute it here.
        scale: The factor on the attention's logits.
        query_rope: Further channels of `query`, with N heads or one, or None.
        key_rope: Further channels of `key`, with Nkv heads or one, or None if `query_rope` is.
        query_lengths: As in `dsa_dense_indexer_lse`.
        key_lengths: As in `dsa_dense_indexer_lse`.
        layout: "TND" or "BSND".
        loss_coefficient: A factor on the result.

    Returns:
        A scalar, at least float32. The mean is over all Tq tokens in TND, and over the valid ones in BSND.
    """
    op = "dsa_dense_indexer_kl_loss"
    check_coefficient(f"{op}: loss_coefficient", loss_coefficient)
    indexer = index_query, index_key, head_weights
    teacher = query, key, query_rope, key_rope
    lengths = _document_ends(op, index_query, index_key, query_lengths, key_lengths, layout)
    if indexer_lse is None:
        with reported_as(op):
            indexer_lse = indexer_lse_op(*indexer, *lengths)
    elif not isinstance(indexer_lse, (tuple, list)) or len(indexer_lse) != 2:
        raise TypeError(f"{op}: indexer_lse is a {type(indexer_lse).__name__}, expected (maximum, exp_sum) or None")
    if softmax_max is None or softmax_sum is None:
        with reported_as(op):
            softmax_max, softmax_sum = attention_lse_op(*teacher, *lengths, scale)
    keep_gradients = torch.is_grad_enabled() and any(isinstance(t, Tensor) and t.requires_grad for t in indexer)
    kl = kl_op(*indexer, *teacher, softmax_max, softmax_sum, *indexer_lse, *lengths, scale, keep_gradients)
    if layout == "BSND" and lengths[0] is not None:
        count = lengths[0].sum(0).clamp(min=1).to(kl.dtype)
        # A scalar on the host needs no upload, which would be a sync. Under vmap it may be no scalar.
        stays = count.is_cpu and not kl.is_cpu and not under_torch_func()
        tokens: Tensor | int = count[0] if stays else count.to(kl.device)
    else:
        tokens = max(index_query.shape[0] * (index_query.shape[1] if layout == "BSND" else 1), 1)
    return weighted_mean(kl, loss_coefficient, tokens)


def _document_ends(
    op: str,
    index_query: Tensor,
    index_key: Tensor,
    query_lengths: IndexList | None,
    key_lengths: IndexList | None,
    layout: str,
) -> list[Tensor | None]:
    """Both layouts as the primitives take them: a BSND row is one document, followed by padding."""
    check_tensor(op, "index_query", index_query)
    if layout not in ("TND", "BSND"):
        raise ValueError(f"{op}: layout is {layout!r}, expected 'TND' or 'BSND'")
    if index_query.ndim != (3 if layout == "TND" else 4):
        check_shape(f"{op}: index_query", index_query, *(("Tq",) if layout == "TND" else ("B", "Sq")), "Hi", "Di")
    ends: list[Tensor | None] = []
    for name, lengths in (("query_lengths", query_lengths), ("key_lengths", key_lengths)):
        if lengths is None and layout == "TND":
            raise ValueError(f"{op}: {name} is None, expected the documents' running ends in layout TND")
        tensor = None if lengths is None else as_index_tensor(op, name, lengths)
        if tensor is not None and layout == "BSND":
            check_shape(f"{op}: {name}", tensor, index_query.shape[0])
            tensor = tensor.unsqueeze(-1)
        ends.append(tensor)
    if ends[0] is not None and ends[1] is None and isinstance(index_key, Tensor) and index_key.ndim == 4:
        # Keys get as much padding as queries. With all of them valid, a short row would see its own future.
        ends[1] = (ends[0] + (index_key.shape[1] - index_query.shape[1])).clamp(min=0)
    return ends
