"""The indexer's scores, and each query's choice of the best entries."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.reference.dsa.chunks import Collected
from hmops.reference.dsa.slots import Slots, bank_of, chunk_stage, flat


def score_slots(queries: Tensor, keys: Tensor, weights: Tensor, filled: Tensor) -> tuple[Tensor, Tensor]:
    """relu(q·k) [queries, heads, slots], and the scores [queries, 1, slots]."""
    dots = chunk_stage("ReluDots", (queries @ keys.mT).relu().where(filled, 0))
    return dots, chunk_stage("Scores", weights.unsqueeze(1) @ dots)


def _score_entries(slots: Slots, index_key: Tensor, merge_weight: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    """For each chunk, the scores of its documents' entries with -inf for the hidden ones, and which are visible."""
    bank, queries, weights = bank_of(index_key), flat(slots.query, 2), flat(merge_weight, 1)
    for chunk in slots.chunks(sum(queries.shape[1:])):
        _, scores = score_slots(
            chunk.rows(queries), chunk.gather(bank), chunk.rows(weights).to(bank.dtype), chunk.filled
        )
        yield scores.where(chunk.filled, -torch.inf), chunk.filled


def indexer_scores(
    index_query: Tensor,
    index_key: Tensor,
    merge_weight: Tensor,
    actual_seq_qlen: Tensor | None,
    actual_seq_kvlen: Tensor | None,
    compress_ratio: int,
) -> Iterator[Tensor]:
    """What `dsa_indexer` ranks, a chunk at a time."""
    slots = Slots(index_query, index_key, None, actual_seq_qlen, actual_seq_kvlen, compress_ratio)
    return (scores for scores, _ in _score_entries(slots, index_key, merge_weight))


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
    slots = Slots(index_query, index_key, None, actual_seq_qlen, actual_seq_kvlen, compress_ratio)
    indices = Collected(index_query)
    for scores, visible in _score_entries(slots, index_key, merge_weight):
        best = scores.argsort(dim=-1, descending=True, stable=True).where(visible, -1)[..., :sparse_count]
        indices.append(chunk_stage("TopK", F.pad(best.int(), (0, sparse_count - best.shape[-1]), value=-1)))
    return indices.whole()
