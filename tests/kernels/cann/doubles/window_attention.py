"""After cann_ops_transformer's SparseFlashMla and SparseFlashMlaGrad, in the layout TND.

They follow ops-transformer's attention/sparse_flash_mla/op_kernel/arch22/sparse_flash_mla_csa_block_vector.h, and under
attention/sparse_flash_mla_grad, op_kernel/arch22/sfag_basic.h and op_host/sparse_flash_mla_grad_tiling_general.cpp.
"""

import itertools

import torch

from tests.kernels.cann.doubles.metadata import check_metadata, metadata_of
from tests.kernels.cann.doubles.refusals import HALVES, POWERS_OF_TWO, Family, expect, require, unwritten
from tests.kernels.cann.doubles.tnd import (
    ReadOutside,
    Reads,
    attention_gradients,
    blocks,
    bounds_of,
    masked_logits,
    weighted_sum,
)


def check_empty_documents(query_bounds):
    """A core whose last document has no query still runs a tile: see ProcessBalance in sparse_flash_mla_swa_kernel.h.

    The metadata gives such a document to the core before it, so only those that lead the list are safe.
    """
    if any(start == stop > 0 for start, stop in itertools.pairwise(query_bounds)):
        raise ReadOutside(f"sparse_flash_mla writes a tile for an empty document of {query_bounds}")


class WindowAttention(Family):
    OPS = "sparse_flash_mla", "sparse_flash_mla_metadata", "sparse_flash_mla_grad", "sparse_flash_mla_grad_metadata"

    def sparse_flash_mla_metadata(self, num_heads_q, num_heads_kv, head_dim, **layout):
        require(num_heads_kv == 1 and layout["has_ori_kv"], "one head of keys, and a window")
        sizes = {"heads": num_heads_q, "width": head_dim, "topk": layout["cmp_topk"], "entries": layout["has_cmp_kv"]}
        return metadata_of(sizes, layout)

    def sparse_flash_mla_grad_metadata(self, num_heads_q, num_heads_kv, head_dim, **layout):
        if self.chip == "950":
            return self.sparse_flash_mla_metadata(num_heads_q, num_heads_kv, head_dim, **layout)

    def check(self, q, ori_kv, cmp_kv, indices, sinks, metadata, layout, needs_metadata=True):
        heads, ratio = q.shape[1], layout["cmp_ratio"]
        require(ori_kv is not None and sinks is not None, "a window and sinks")
        expect("q", q, (len(q), heads, 512), *HALVES)
        for keys in (ori_kv, cmp_kv):
            expect("keys", keys, (0 if keys is None else len(keys), 1, 512), q.dtype)
        expect("sinks", sinks, (heads,), torch.float32)
        count = 0 if indices is None else indices.shape[-1]
        expect("cmp_sparse_indices", indices, (len(q), 1, count), torch.int32)
        require(layout["layout_q"] == layout["layout_kv"] == "TND", "TND here")
        require((layout["ori_mask_mode"], layout["ori_win_right"]) == (4, 0), "a causal band")
        require(layout["cmp_mask_mode"] == (0 if cmp_kv is None else 3), "a causal mask on entries alone")
        require(ratio == 1 if cmp_kv is None else layout["cmp_residual_kv"] is not None, "r = 1, or remainders")
        require(heads <= 128 and ratio <= 128, "up to 128 heads, and a ratio up to 128")
        if self.chip != "950":
            require(heads in POWERS_OF_TWO and layout["ori_win_left"] == 127, "other heads, or a window of 128")
            require(cmp_kv is None or (ratio, count) in ((4, 512), (4, 1024), (128, 0)), "one of V4's layers")
        if needs_metadata:
            sizes = {"heads": heads, "width": 512, "topk": count, "entries": cmp_kv is not None}
            check_metadata(metadata, sizes, layout)

    def walk(self, q, ori_kv, cmp_kv, indices, layout):
        """For each block: its queries, the rows of its keys in cat(ori_kv, cmp_kv), their counts, and who is stale."""
        query_bounds = bounds_of(layout["cu_seqlens_q"], len(q))
        if self.chip != "950" and indices is None:
            check_empty_documents(query_bounds)
        of_window = blocks(query_bounds, bounds_of(layout["cu_seqlens_ori_kv"], len(ori_kv)))
        if cmp_kv is not None:
            entry_bounds = bounds_of(layout["cu_seqlens_cmp_kv"], len(cmp_kv))
            of_entries = blocks(query_bounds, entry_bounds, layout["cmp_ratio"], layout["cmp_residual_kv"])
        for block in of_window:
            rows = torch.arange(block.keys.start, block.keys.stop)
            is_recent = rows - block.keys.start >= block.visible[:, None] - 1 - layout["ori_win_left"]
            counts, is_stale = (block.is_visible & is_recent).float(), torch.zeros(len(block.visible), dtype=torch.bool)
            if cmp_kv is not None:
                entries = next(of_entries)
                rows = torch.cat([rows, len(ori_kv) + torch.arange(entries.keys.start, entries.keys.stop)])
                reads = None if indices is None else Reads.of(entries, indices)
                counts = torch.cat([counts, entries.is_visible.float() if reads is None else reads.counts(entries)], 1)
                is_stale = is_stale if reads is None else reads.is_stale
            is_used = counts.any(0)
            yield block.queries, rows[is_used], counts[:, is_used], is_stale

    def sparse_flash_mla(
        self,
        q,
        *,
        ori_kv=None,
        cmp_kv=None,
        cmp_sparse_indices=None,
        sinks=None,
        metadata=None,
        softmax_scale=1.0,
        return_softmax_lse=False,
        **layout,
    ):
        self.check(q, ori_kv, cmp_kv, cmp_sparse_indices, sinks, metadata, layout)
        keys = torch.cat([part for part in (ori_kv, cmp_kv) if part is not None])[:, 0]
        output, log_sums = unwritten(q.shape, q.dtype), unwritten((1, *q.shape[:2]))
        for own, rows, counts, is_stale in self.walk(q, ori_kv, cmp_kv, cmp_sparse_indices, layout):
            logits = masked_logits(q[own], keys[rows], counts, softmax_scale)
            logits = torch.cat([logits, sinks[:, None].expand(len(logits), -1, 1)], 2)
            maximum = logits.amax(2, keepdim=True)
            weights = (logits - maximum).exp()
            total = weights.sum(2, keepdim=True)
            total[is_stale | ~counts.any(1)] = torch.nan  # nothing is promised for a query with no key
            output[own] = weighted_sum(weights[..., :-1], keys[rows], q.dtype) / total
            log_sums[0, own] = (maximum + total.log())[..., 0]
        return output, log_sums if return_softmax_lse else torch.zeros(())

    def sparse_flash_mla_grad(
        self,
        q,
        dout,
        attn_out,
        softmax_lse,
        ori_kv=None,
        cmp_kv=None,
        *,
        cmp_sparse_indices=None,
        sinks=None,
        metadata=None,
        softmax_scale=None,
        **layout,
    ):
        self.check(q, ori_kv, cmp_kv, cmp_sparse_indices, sinks, metadata, layout, self.chip == "950")
        expect("softmax_lse", softmax_lse, (1, *q.shape[:2]), torch.float32)
        for rows in (dout, attn_out):
            expect("the output or its cotangent", rows, q.shape, q.dtype)
        keys = torch.cat([part for part in (ori_kv, cmp_kv) if part is not None])[:, 0]
        d_q, d_keys = unwritten(q.shape), torch.zeros(keys.shape)
        for own, rows, counts, is_stale in self.walk(q, ori_kv, cmp_kv, cmp_sparse_indices, layout):
            if is_stale.any():
                raise ReadOutside("sparse_flash_mla_grad gathers and scatters by a slot that is not valid")
            d_q[own], as_keys, as_values = attention_gradients(
                q[own], keys[rows], counts, dout[own], attn_out[own], softmax_lse[0, own], softmax_scale
            )
            # Without slots it multiplies tiles of queries, where 0 · NaN from one with no key reaches the others' keys.
            spread = 0 if cmp_sparse_indices is not None else (0 * q[own].float() + 0 * dout[own].float()).sum()
            d_keys[rows] += as_keys + as_values + spread
        d_sinks = -((sinks - softmax_lse[0]).exp() * (dout.float() * attn_out.float()).sum(2)).sum(0)
        d_ori, d_cmp = d_keys[:, None].to(q.dtype).tensor_split([len(ori_kv)])
        teacher = None if cmp_sparse_indices is None else unwritten(cmp_sparse_indices.shape)  # not bound
        return d_q.to(q.dtype), d_ori.clone(), None if cmp_kv is None else d_cmp.clone(), d_sinks, None, teacher
