"""After CANN's SparseFlashAttention, in the layout BSND with no lengths and blocks of one token."""

import torch

from tests.kernels.cann.doubles.refusals import HALVES, Family, expect, require

MASKED = -2e38
LARGEST_SUM = 1e10


class SparseAttention(Family):
    def npu_sparse_flash_attention(
        self,
        query,
        key,
        value,
        sparse_indices,
        scale_value,
        *,
        query_rope=None,
        key_rope=None,
        sparse_mode=3,
        attention_mode=0,
        return_softmax_lse=False,
    ):
        (batch, queries, heads), rows, count = query.shape[:3], key.shape[1], sparse_indices.shape[-1]
        require(heads in (range(1, 129) if self.chip == "950" else [2**i for i in range(8)]), "other heads")
        require(attention_mode == 2 and sparse_mode in (0, 3), "attention_mode 2, and sparse_mode 0 or 3")
        require(query_rope is not None and key_rope is not None, "both ropes")
        expect("query", query, (batch, queries, heads, 512), *HALVES)
        expect("query_rope", query_rope, (batch, queries, heads, 64), query.dtype)
        expect("key", key, (batch, rows, 1, 512), query.dtype)
        expect("key_rope", key_rope, (batch, rows, 1, 64), query.dtype)
        expect("sparse_indices", sparse_indices, (batch, queries, 1, count), torch.int32)
        require(torch.equal(value.view(torch.int16), key.view(torch.int16)), "the keys as values")

        # It reads as many slots as the query sees rows. What follows an empty one may be dropped.
        sees = torch.arange(rows - queries + 1, rows + 1) if sparse_mode == 3 else torch.full((queries,), rows)
        slots, sees = sparse_indices[:, :, 0].long(), sees[:, None]
        read = torch.arange(count) < sees
        live = read & (slots >= 0).cummin(-1).values & (slots < sees)
        gathered = torch.cat([key, key_rope], 3).float()[torch.arange(batch)[:, None, None], slots.where(live, 0), 0]
        gathered = gathered.where(live[..., None], 0)
        logits = scale_value * (torch.cat([query, query_rope], 3).float() @ gathered.mT)
        gap = torch.nan if self.chip == "950" else MASKED  # the 950 multiplies by whatever its buffer held
        logits = logits.where(live[:, :, None], gap).where(read[:, None], -torch.inf)

        maximum = logits.amax(3).clamp(min=MASKED)
        weights = (logits - maximum[..., None]).exp()
        total = weights.sum(3)
        sums = weights.to(query.dtype).float() @ gathered[..., :512]  # narrowed for the matmul
        output = (sums.where(sums.abs() <= LARGEST_SUM, 0) / total[..., None]).to(query.dtype)
        return output, *(statistic[:, None] if return_softmax_lse else torch.empty(0) for statistic in (maximum, total))
