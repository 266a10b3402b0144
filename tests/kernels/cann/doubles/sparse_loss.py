"""After CANN's SparseLightningIndexerGradKLLoss and SparseLightningIndexerKLLossGrad, in the layout TND.

They follow op_kernel/arch22 of ops-transformer's attention/sparse_lightning_indexer_grad_kl_loss (its *_vector.h) and
attention/sparse_lightning_indexer_kl_loss_grad (its *_base.h, and its manual).
"""

import torch

from tests.kernels.cann.doubles.dense_loss import LOG_FLOOR, documents
from tests.kernels.cann.doubles.indexer import check_indexer
from tests.kernels.cann.doubles.metadata import check_metadata, metadata_of
from tests.kernels.cann.doubles.refusals import Family, expect, require, unwritten
from tests.kernels.cann.doubles.tnd import Reads, blocks, bounds_of, weighted_sum


class Student:
    """The indexer's softmax over a block's slots, and the gradients that follow from a cotangent of its scores."""

    def __init__(self, query, key, weights, block, indices):
        self.reads = Reads.of(block, indices)
        self.query, self.key = query[block.queries], key[block.keys, 0]
        self.weights, self.is_used = weights[block.queries].float(), (self.reads.counts(block) > 0)[:, None]
        self.dots = (self.query.float() @ self.key.float().T).relu().where(self.is_used, 0)
        scores = (self.weights[:, None] @ self.dots)[:, 0].gather(1, self.reads.rows)
        scores = scores.where(self.reads.is_valid, torch.nan)  # an empty slot keeps a stale key
        self.probs = scores.where(self.reads.is_read, -torch.inf).softmax(1).where(self.reads.is_read, 0)

    def gradients(self, d_slots):
        d_slots = d_slots.where(self.reads.is_read, 0)
        d_scores = torch.zeros(len(d_slots), len(self.key)).scatter_add(1, self.reads.rows, d_slots)[:, None]
        d_dots = (d_scores * self.weights[..., None]).where(self.dots != 0, 0)
        query = self.query.where(self.is_used.any(-1, keepdim=True), 0).flatten(0, 1)
        d_key = weighted_sum(d_dots.flatten(0, 1).T, query, query.dtype)
        return weighted_sum(d_dots, self.key, query.dtype), d_key[:, None], (self.dots * d_scores).sum(2)


class SparseLoss(Family):
    OPS = "sparse_lightning_indexer_kl_loss_grad", "sparse_lightning_indexer_kl_loss_grad_metadata"

    def npu_sparse_lightning_indexer_grad_kl_loss(
        self,
        query,
        key,
        query_index,
        key_index,
        weights,
        sparse_indices,
        softmax_max,
        softmax_sum,
        scale_value,
        *,
        query_rope=None,
        key_rope=None,
        **layout,
    ):
        check_indexer(query_index, key_index, weights, query_index.dtype, torch.float32)
        tokens, heads, count = len(query_index), query.shape[1], sparse_indices.shape[-1]
        require(heads in (32, 64, 128) and query_index.shape[1] in (8, 16, 32, 64), "other heads")
        require(count in range(1024, 8193, 1024) and tokens <= 8192, "K of 1024s, and up to 8192 queries")
        require(query_rope is not None and key_rope is not None, "both ropes")
        for main, rope, shape in ((query, query_rope, (tokens, heads)), (key, key_rope, (len(key_index), 1))):
            expect("query or key", main, (*shape, 512), query_index.dtype)
            expect("a rope", rope, (*shape, 64), query_index.dtype)
        expect("sparse_indices", sparse_indices, (tokens, 1, count), torch.int32)
        for statistic in (softmax_max, softmax_sum):
            expect("a statistic", statistic, (1, tokens, heads), torch.float32)
        list(documents(tokens, len(key), **layout))  # the limits of the dense op

        queries, keys = torch.cat([query, query_rope], 2).float(), torch.cat([key, key_rope], 2)[:, 0].float()
        d_query, d_weights = unwritten(query_index.shape, query.dtype), unwritten(weights.shape, weights.dtype)
        d_key, loss = torch.zeros(key_index.shape), torch.zeros(1)
        for block in blocks([0, *layout["actual_seq_qlen"]], [0, *layout["actual_seq_klen"]]):
            student, own = Student(query_index, key_index, weights, block, sparse_indices), block.queries
            logits = scale_value * (queries[own] @ keys[block.keys].T)
            probs = (logits - softmax_max[0, own, :, None]).exp() / softmax_sum[0, own, :, None]
            # VectorP divides by the heads, and does not renormalise as the manual says.
            p, y = probs.mean(1).gather(1, student.reads.rows).where(student.reads.is_read, 0), student.probs
            loss += (p * (p.clamp(min=LOG_FLOOR).log() - y.clamp(min=LOG_FLOOR).log())).sum()
            d_query[own], of_keys, d_weights[own] = student.gradients(y - p)
            d_key[block.keys] += of_keys
        return d_query, d_key.to(query.dtype), d_weights, loss

    def sparse_lightning_indexer_kl_loss_grad_metadata(self, num_heads_q, num_heads_k, head_dim, **layout):
        require(num_heads_k == 1, "one head of keys")
        return metadata_of({"heads": num_heads_q, "width": head_dim, "topk": layout["topk"]}, layout)

    def sparse_lightning_indexer_kl_loss_grad(
        self, q, k, w, sparse_indices, attn_softmax_l1_norm, *, metadata=None, **layout
    ):
        check_indexer(q, k, w, torch.float32)
        count, ratio, remainders = sparse_indices.shape[-1], layout["cmp_ratio"], layout["cmp_residual_k"]
        expect("sparse_indices", sparse_indices, (len(q), 1, count), torch.int32)
        expect("attn_softmax_l1_norm", attn_softmax_l1_norm, sparse_indices.shape, torch.float32)
        check_metadata(metadata, {"heads": q.shape[1], "width": 128, "topk": count}, layout)
        require((layout["layout_q"], layout["layout_k"], layout["mask_mode"]) == ("TND", "TND", 3), "causal TND here")
        require(ratio <= 128 and (remainders is not None or ratio == 1), "r up to 128, with remainders")
        query_bounds, key_bounds = bounds_of(layout["cu_seqlens_q"], len(q)), bounds_of(layout["cu_seqlens_k"], len(k))
        if self.chip == "950":
            require(q.shape[1] <= 128 and count <= 2048, "up to 128 heads, and K up to 2048")
        else:
            require(q.shape[1] in (8, 16, 32, 64) and count in (512, 1024, 2048, 4096, 8192), "other heads or K")
            require(len(q) <= 8192 and len(query_bounds) <= 257, "up to 8192 queries in 256 documents")
            require(torch.tensor(key_bounds).diff().max() <= 512 * 1024, "up to 512K keys")

        d_q, d_w, softmax_out = unwritten(q.shape, q.dtype), unwritten(w.shape), unwritten(sparse_indices.shape)
        d_k = torch.zeros(k.shape)
        for block in blocks(query_bounds, key_bounds, ratio, remainders):
            if not block.visible.any():
                continue
            student, own = Student(q, k, w, block, sparse_indices), block.queries
            p = attn_softmax_l1_norm[own, 0].where(student.reads.is_read, 0)
            softmax_out[own, 0] = student.probs.where(student.reads.is_read, torch.nan)
            d_q[own], of_keys, d_w[own] = student.gradients(student.probs * p.sum(1, keepdim=True) - p)
            d_k[block.keys] += of_keys
        return d_q, d_k.to(k.dtype), d_w, softmax_out
