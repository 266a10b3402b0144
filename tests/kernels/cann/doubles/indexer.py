"""After CANN's LightningIndexer and LightningIndexerV2, in the layout TND.

The limits are from torch_npu's manual, and from ops-transformer's attention/lightning_indexer_v2. The vendor promises
no order of ties and none for NaN, so these take the least convenient.
"""

import torch

from tests.kernels.cann.doubles.metadata import check_metadata, metadata_of
from tests.kernels.cann.doubles.refusals import HALVES, POWERS_OF_TWO, Family, expect, require
from tests.kernels.cann.doubles.tnd import blocks, bounds_of


def check_indexer(query, key, weights, *weight_dtypes):
    expect("the indexer's query", query, (*query.shape[:2], 128), *HALVES)
    expect("the indexer's key", key, (len(key), 1, 128), query.dtype)
    expect("the indexer's weights", weights, query.shape[:2], *weight_dtypes)


class Indexer(Family):
    OPS = "lightning_indexer", "lightning_indexer_metadata"

    def select(self, query, key, weights, count, walk):
        indices = torch.full((len(query), 1, count), -1, dtype=torch.int32)
        values = torch.full(indices.shape, -torch.inf)
        for block in walk:
            dots = (query[block.queries].float() @ key[block.keys, 0].float().T).relu()
            scores = (weights[block.queries, None].float() @ dots)[:, 0]
            if self.chip == "950":
                scores = scores.bfloat16().float()  # it selects on 16 bits
            # A later entry wins a tie, and the filler, which is -inf with index -1, beats -inf and NaN.
            scores = scores.where(block.is_visible & ~scores.isnan(), -torch.inf)
            best = scores.flip(1).sort(descending=True, stable=True)
            found = (scores.shape[1] - 1 - best.indices[:, :count]).where(best.values[:, :count] > -torch.inf, -1)
            if self.chip == "950":  # and does not sort what it has selected
                order = found.where(found >= 0, scores.shape[1]).argsort(1)
            else:
                order = torch.arange(found.shape[1]).expand_as(found)
            indices[block.queries, 0, : found.shape[1]] = found.gather(1, order).int()
            values[block.queries, 0, : found.shape[1]] = best.values.gather(1, order)
        return indices, values

    def npu_lightning_indexer(
        self,
        query,
        key,
        weights,
        *,
        actual_seq_lengths_query=None,
        actual_seq_lengths_key=None,
        layout_query="BSND",
        layout_key="BSND",
        sparse_count=2048,
        sparse_mode=3,
        return_value=False,
    ):
        check_indexer(query, key, weights, query.dtype, *[torch.float32] * (self.chip != "950"))
        require(query.shape[1] in ((8, 16, 24, 32, 64) if self.chip == "950" else range(1, 65)), "other heads")
        require((layout_query, layout_key, sparse_mode) == ("TND", "TND", 3), "TND here, and a causal mask")
        require(sparse_count in (*range(1, 2048), *range(2048, 8193, 1024)), "K up to 2048, or 1024s up to 8192")
        query_bounds = bounds_of(actual_seq_lengths_query, len(query), leading_zero=False)
        key_bounds = bounds_of(actual_seq_lengths_key, len(key), leading_zero=False)
        indices, values = self.select(query, key, weights, sparse_count, blocks(query_bounds, key_bounds))
        return indices, (values if return_value else torch.empty(0)).to(query.dtype)

    def lightning_indexer_metadata(self, num_heads_q, num_heads_k, head_dim, topk, **layout):
        require(num_heads_k == 1, "one head of keys")
        return metadata_of({"heads": num_heads_q, "width": head_dim, "topk": topk}, layout)

    def lightning_indexer(self, q, k, w, topk, *, metadata=None, return_value=0, **layout):
        check_indexer(q, k, w, torch.float32)
        check_metadata(metadata, {"heads": q.shape[1], "width": 128, "topk": topk}, layout)
        ratio, remainders = layout["cmp_ratio"], layout["cmp_residual_k"]
        require((layout["layout_q"], layout["layout_k"], layout["mask_mode"]) == ("TND", "TND", 3), "causal TND here")
        require((remainders is not None) == (ratio > 1), "remainders for compressed entries, and only for them")
        if self.chip == "950":
            require(q.shape[1] <= 64 and topk <= 8192 and ratio <= 128, "up to 64 heads, K of 8192 and r of 128")
        else:
            require(q.shape[1] == 64 and topk <= 2048 and ratio in POWERS_OF_TWO, "64 heads, K up to 2048, another r")
            require(not return_value, "no return_value")
        query_bounds, key_bounds = bounds_of(layout["cu_seqlens_q"], len(q)), bounds_of(layout["cu_seqlens_k"], len(k))
        require(len(query_bounds) <= 65536, "fewer than 65536 documents")
        indices, values = self.select(q, k, w, topk, blocks(query_bounds, key_bounds, ratio, remainders))
        return indices, values if return_value else torch.empty(0)
