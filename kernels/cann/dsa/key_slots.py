"""Each query's keys as rows of one bank: a batch row's entries, and then its window's tokens.

It is reference/key_slots.py for the AI Core, which sorts only floats, sums and divides only int32, and cannot search.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.kernels.counting import count_at_most
from hmops.kernels.transfer import upload
from hmops.reference.dsa.documents import MOST_KEY_TOKENS
from hmops.reference.grouped_matmul import group_ends

MOST_EXACT = 2**24  # rows and tokens are counted in float32


def _ends(lengths: Tensor | None, query: Tensor, most: int) -> Tensor:
    if lengths is None:
        return torch.full((len(query), 1), query.shape[1], device=query.device)
    return upload(group_ends(lengths, 0, most), query.device)


def bank_slots(
    query: Tensor,
    entry_rows: int,
    window_rows: int,
    topk_indices: Tensor | None,
    query_lengths: Tensor | None,
    key_lengths: Tensor | None,
    ratio: int,
    window: int | None,
) -> Tensor:
    """[batch, queries, 1, slots] in int32, with the valid ones first and then -1. No lengths lead out of the bank."""
    queries = query.shape[1]
    query_ends = _ends(query_lengths, query, queries)
    key_bounds = F.pad(_ends(key_lengths, query, window_rows if window else MOST_KEY_TOKENS), (1, 0))
    tokens = key_bounds.diff().clamp(max=2 * MOST_EXACT).int()
    documents = count_at_most(query_ends, queries)

    def of_each_query(table: Tensor) -> Tensor:
        return table.gather(1, documents)[..., None, None]

    counts = torch.arange(1, queries + 1, dtype=torch.int32, device=query.device).view(-1, 1, 1)
    seen = (counts + of_each_query(F.pad(tokens - query_ends.int(), (0, 1), value=-queries))).clamp(min=0)
    parts = []
    if topk_indices is not None:
        starts = F.pad((tokens // ratio).cumsum(1, dtype=torch.int32), (1, 0))
        first, chosen = of_each_query(starts.clamp(0, entry_rows)), topk_indices.float()
        visible = (seen // ratio).minimum(entry_rows - first)
        parts.append((chosen + first).where((chosen >= 0) & (chosen < visible), -1))
    if window:
        back = torch.arange(1, min(window, window_rows) + 1, dtype=torch.float32, device=query.device)
        stop = entry_rows + of_each_query(key_bounds.int()) + seen
        parts.append((stop - back).where(back <= seen, -1))
    return torch.cat(parts, -1).sort(descending=True).values.int()
