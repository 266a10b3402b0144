"""After CANN's DenseLightningIndexerSoftmaxLse and DenseLightningIndexerGradKLLoss, in the layout TND."""

import itertools

import torch

from tests.kernels.cann.doubles.refusals import HALVES, Family, expect, require, unwritten

LOG_FLOOR = 1e-8


def documents(query_count, key_count, *, actual_seq_qlen=None, actual_seq_klen=None, layout="BSND", sparse_mode=3):
    """Each one's queries and keys, and the keys that are hidden from each query."""
    require(layout == "TND", "TND here: in BSND it ignores the lengths")
    require(sparse_mode == 3, "sparse_mode 3")
    for ends, count in ((actual_seq_qlen, query_count), (actual_seq_klen, key_count)):
        require(isinstance(ends, list) and 1 <= len(ends) <= 256, "lists of 1 to 256 ends")
        require(ends[-1] <= count, "ends inside the buffer")
    bounds = itertools.pairwise([0, *actual_seq_qlen]), itertools.pairwise([0, *actual_seq_klen])
    for (q_start, q_stop), (k_start, k_stop) in zip(*bounds, strict=True):
        queries, keys = q_stop - q_start, k_stop - k_start
        require(1 <= queries <= keys <= 128 * 1024, "1 <= S1 <= S2 <= 128K in each document")
        hidden = torch.ones(queries, keys, dtype=torch.bool).triu(keys - queries + 1)
        yield slice(q_start, q_stop), slice(k_start, k_stop), hidden


def index_scores(query_index, key_index, weights, hidden):
    """The scores [S1, S2], and their terms before weighting [heads, S1, S2]."""
    terms = torch.relu(query_index.float().transpose(0, 1) @ key_index[:, 0].float().T)
    return (terms * weights.T[..., None]).sum(0).masked_fill(hidden, -torch.inf), terms


class DenseLoss(Family):
    def check_indexer(self, query_index, key_index, weights):
        tokens, heads = query_index.shape[:2]
        require(heads in (8, 16, 32, 64), "8, 16, 32 or 64 indexer heads")
        expect("query_index", query_index, (tokens, heads, 128), *HALVES)
        expect("key_index", key_index, (len(key_index), 1, 128), query_index.dtype)
        expect("weights", weights, (tokens, heads), query_index.dtype, torch.float32)

    def npu_dense_lightning_indexer_softmax_lse(self, query_index, key_index, weights, **layout):
        self.check_indexer(query_index, key_index, weights)
        maxima, sums = unwritten((1, len(query_index))), unwritten((1, len(query_index)))
        for q, k, hidden in documents(len(query_index), len(key_index), **layout):
            scores, _ = index_scores(query_index[q], key_index[k], weights[q], hidden)
            maxima[0, q] = scores.amax(1)
            sums[0, q] = (scores - maxima[0, q, None]).exp().sum(1)
        return maxima, sums

    def npu_dense_lightning_indexer_grad_kl_loss(
        self,
        query,
        key,
        query_index,
        key_index,
        weights,
        softmax_max,
        softmax_sum,
        softmax_max_index,
        softmax_sum_index,
        scale_value,
        *,
        query_rope=None,
        key_rope=None,
        **layout,
    ):
        self.check_indexer(query_index, key_index, weights)
        queries, keys, heads, dtype = len(query_index), len(key_index), query.shape[1], query_index.dtype
        require(heads in (32, 64, 128), "32, 64 or 128 heads")
        require((query_rope is None) == (key_rope is None), "both ropes or neither")
        for main, rope, tokens in ((query, query_rope, queries), (key, key_rope, keys)):
            expect("query or key", main, (tokens, heads, 128), dtype)
            expect("a rope", rope, (tokens, heads, 64), dtype)
        for attention, indexer in ((softmax_max, softmax_max_index), (softmax_sum, softmax_sum_index)):
            expect("attention's statistic", attention, (heads, queries, 1), torch.float32)
            expect("the indexer's statistic", indexer, (1, queries), torch.float32)
        if query_rope is not None:
            query, key = torch.cat([query, query_rope], 2), torch.cat([key, key_rope], 2)

        d_query, d_key, d_weights = (unwritten(t.shape, t.dtype) for t in (query_index, key_index, weights))
        loss = torch.zeros(1)
        for q, k, hidden in documents(queries, keys, **layout):
            logits = query[q].float().transpose(0, 1) @ key[k].float().permute(1, 2, 0) * scale_value
            p = ((logits.masked_fill(hidden, -torch.inf) - softmax_max[:, q]).exp() / softmax_sum[:, q]).sum(0) / heads
            scores, terms = index_scores(query_index[q], key_index[k], weights[q], hidden)
            y = (scores - softmax_max_index[0, q, None]).exp() / softmax_sum_index[0, q, None]
            loss += (p * (p.clamp(min=LOG_FLOOR).log() - y.clamp(min=LOG_FLOOR).log())).sum()
            d_weights[q] = (terms * (y - p)).sum(2).T
            d_terms = ((y - p) * weights[q].T[..., None] * (terms > 0)).to(dtype).float()  # narrowed for the matmuls
            d_query[q] = (d_terms @ key_index[k, 0].float()).transpose(0, 1)
            d_key[k, 0] = (d_terms.mT @ query_index[q].float().transpose(0, 1)).sum(0)
        return d_query, d_key, d_weights, loss
