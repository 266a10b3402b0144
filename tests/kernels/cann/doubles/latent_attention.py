"""After CANN's SparseFlashAttention and SparseFlashAttentionGrad, with blocks of one token.

The backward follows ops-transformer's attention/sparse_flash_attention_grad/op_kernel/arch22/*_bs1_basic.h.
"""

import torch

from tests.kernels.cann.doubles.refusals import HALVES, POWERS_OF_TWO, Family, expect, require, unwritten
from tests.kernels.cann.doubles.tnd import (
    Block,
    ReadOutside,
    Reads,
    attention_gradients,
    blocks,
    bounds_of,
    masked_logits,
    weighted_sum,
)

MASKED = -2e38
LARGEST_SUM = 1e10


class LatentAttention(Family):
    def check_operands(self, query, key, value, sparse_indices, query_rope, key_rope, attention_mode):
        """Gives the queries and the keys with their ropes."""
        *tokens, heads, _ = query.shape
        require(heads in (range(1, 129) if self.chip == "950" else POWERS_OF_TWO), "other heads")
        require(attention_mode == 2, "attention_mode 2")
        require(query_rope is not None and key_rope is not None, "both ropes")
        expect("query", query, (*tokens, heads, 512), *HALVES)
        expect("query_rope", query_rope, (*tokens, heads, 64), query.dtype)
        expect("key", key, (*key.shape[:-2], 1, 512), query.dtype)
        expect("key_rope", key_rope, (*key.shape[:-2], 1, 64), query.dtype)
        expect("sparse_indices", sparse_indices, (*tokens, 1, sparse_indices.shape[-1]), torch.int32)
        require(torch.equal(value.view(torch.int16), key.view(torch.int16)), "the keys as values")
        return torch.cat([query, query_rope], -1).flatten(0, -3), torch.cat([key, key_rope], -1).flatten(0, -2)

    def npu_sparse_flash_attention(
        self,
        query,
        key,
        value,
        sparse_indices,
        scale_value,
        *,
        actual_seq_lengths_query=None,
        actual_seq_lengths_kv=None,
        query_rope=None,
        key_rope=None,
        layout_query="BSND",
        layout_kv="BSND",
        sparse_mode=3,
        attention_mode=0,
        return_softmax_lse=False,
    ):
        queries, keys = self.check_operands(query, key, value, sparse_indices, query_rope, key_rope, attention_mode)
        require(layout_query == layout_kv and len(layout_query) == query.ndim, "one layout, which fits the operands")
        require(sparse_mode in (0, 3), "sparse_mode 0 or 3")
        if layout_query == "TND":
            query_bounds = bounds_of(actual_seq_lengths_query, len(queries), leading_zero=False)
            key_bounds = bounds_of(actual_seq_lengths_kv, len(keys), leading_zero=False)
        else:
            query_bounds, key_bounds = ([t.shape[1] * row for row in range(len(t) + 1)] for t in (query, key))

        output = unwritten((*queries.shape[:2], 512), query.dtype)
        maximum, total = unwritten(queries.shape[:2]), unwritten(queries.shape[:2])
        for block in blocks(query_bounds, key_bounds):
            if sparse_mode == 0:
                block = Block(*block[:3], torch.full_like(block.visible, block.keys.stop - block.keys.start))
            if block.keys.stop > block.keys.start:
                reads = Reads.of(block, sparse_indices.flatten(0, -3))
                results = self.attend(queries[block.queries], keys[block.keys], block, reads, scale_value)
                output[block.queries], maximum[block.queries], total[block.queries] = results
        shape = (1, *total.shape) if layout_query == "TND" else (len(query), 1, *query.shape[1:3])
        statistics = [statistic.view(shape) if return_softmax_lse else torch.empty(0) for statistic in (maximum, total)]
        return output.view(query.shape), *statistics

    def attend(self, queries, keys, block, reads, scale):
        """A2 and A3 mask an empty slot with a finite logit. The 950 multiplies by whatever its buffer held."""
        counts = reads.counts(block)
        logits = masked_logits(queries, keys, counts, scale)
        maximum = masked_logits(queries, keys, counts.sign(), scale).amax(2).clamp(min=MASKED)
        if self.chip == "950":
            maximum[reads.is_stale] = torch.nan
        weights = (logits - maximum[..., None]).exp()
        empty_slots = (reads.is_read & ~reads.is_valid).sum(1, keepdim=True)
        total = weights.sum(2) + empty_slots * (MASKED - maximum).exp()
        each_time = (weights / counts.clamp(min=1)[:, None]).to(queries.dtype).float()  # narrowed for the cube
        sums = weighted_sum(each_time * counts[:, None], keys[:, :512], torch.float32)
        return sums.where(sums.abs() <= LARGEST_SUM, 0) / total[..., None], maximum, total

    def npu_sparse_flash_attention_grad(
        self,
        query,
        key,
        value,
        sparse_indices,
        d_out,
        out,
        softmax_max,
        softmax_sum,
        scale_value,
        sparse_block_size,
        query_rope=None,
        key_rope=None,
        actual_seq_qlen=None,
        actual_seq_kvlen=None,
        layout="BSND",
        sparse_mode=3,
        *,
        attention_mode=0,
    ):
        queries, keys = self.check_operands(query, key, value, sparse_indices, query_rope, key_rope, attention_mode)
        count = sparse_indices.shape[-1]
        require((layout, sparse_mode, sparse_block_size) == ("TND", 3, 1), "TND here, a causal mask and single tokens")
        require(query.shape[1] in POWERS_OF_TWO, "a power of two of heads")
        require(count in range(1024, 8192 + 1, 1024), "K a multiple of 1024 up to 8192")
        for statistic in (softmax_max, softmax_sum):
            expect("a statistic", statistic, (1, *query.shape[:2]), torch.float32)
        for rows in (d_out, out):
            expect("the output or its cotangent", rows, query.shape, query.dtype)
        query_bounds = bounds_of(actual_seq_qlen, len(queries), leading_zero=False)
        key_bounds = bounds_of(actual_seq_kvlen, len(keys), leading_zero=False)
        require(len(actual_seq_qlen) <= 256, "at most 256 documents")
        require(max(len(queries), *torch.tensor(key_bounds).diff()) <= 128 * 1024, "at most 128K tokens")

        d_queries, d_keys, d_values = torch.zeros(queries.shape), torch.zeros(keys.shape), torch.zeros(len(keys), 512)
        log_sums = (softmax_max + softmax_sum.log())[0]
        for block in blocks(query_bounds, key_bounds):
            reads, own = Reads.of(block, sparse_indices), block.queries
            counts = reads.counts(block)
            sees_few = (block.visible <= count) & (self.chip != "950")  # isSmallS2: it takes the keys as they lie
            if (reads.is_stale & ~sees_few).any():
                raise ReadOutside("npu_sparse_flash_attention_grad gathers and scatters by a slot that is not valid")
            counts = block.is_visible.float().where(sees_few[:, None], counts)
            d_queries[own], as_keys, as_values = attention_gradients(
                queries[own], keys[block.keys], counts, d_out[own], out[own], log_sums[own], scale_value
            )
            d_keys[block.keys] += as_keys
            d_values[block.keys] += as_values
        gradients = d_queries[..., :512], d_keys[:, None, :512], d_values[:, None], d_queries[..., 512:]
        return tuple(gradient.to(query.dtype).contiguous() for gradient in (*gradients, d_keys[:, None, 512:]))
