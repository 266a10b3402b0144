"""The indexers that choose tokens for latent attention."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.deepseek_v32.modeling_deepseek_v32 import apply_rotary_pos_emb, apply_rotary_pos_emb_interleave

from hmops.integrations.transformers.context import Context
from hmops.integrations.transformers.parts.attention import InContext, Selection, best_entries
from hmops.integrations.transformers.parts.pooling import Pooling
from hmops.ops.token_rows import count_up_to, rows_at, running_count


class Indexer(InContext):
    """DeepSeek-V3.2's, which rotates the two halves of its first channels against each other."""

    holds: ClassVar = {"wq_b", "wk", "k_norm", "weights_proj"}
    rotate = staticmethod(apply_rotary_pos_emb)
    rotates_last = False

    def _compute(self, context: Context, hidden: Tensor, latent: Tensor, angles: Any, cache: Any) -> Selection:
        with torch.set_grad_enabled(torch.is_grad_enabled() and context.trains_indexers):
            hidden = hidden.detach()
            query = self.wq_b(latent.detach()).unflatten(-1, (-1, self.head_dim))
            weights = self.weights_proj(hidden.to(self.weights_proj.weight.dtype)).float()
            weights = context.documents.queries.to_front(weights * (self.softmax_scale * self.n_heads**-0.5))
            return self._select(context, hidden, query, weights, angles, cache)

    def _key(self, hidden: Tensor) -> Tensor:
        return self.k_norm(self.wk(hidden))

    def _select(
        self, context: Context, hidden: Tensor, query: Tensor, weights: Tensor, angles: Any, cache: Any
    ) -> Selection:
        documents, dtype = context.documents, query.dtype
        query, key = self._rotated(query, self._key(hidden).unsqueeze(2), angles)
        query, key = documents.queries.to_front(query), documents.whole.queries.to_front(documents.all_keys(key, dtype))
        if cache is not None:  # in the stock dtype, so that the stock code can continue it
            known = cache.update_compressed_states(key[:, :, 0], self.layer_idx, documents.keys.counts, key.shape[1])
            key = known.unsqueeze(2) if documents.past else key
        operands = query.to(dtype), key.to(dtype), weights
        slots = None if context.is_dense else best_entries(operands, documents, self.index_topk)
        return Selection(slots, slots, operands)

    def _rotated(self, query: Tensor, key: Tensor, angles: Any) -> list[Tensor]:
        start = self.head_dim - self.qk_rope_head_dim if self.rotates_last else 0
        stop = start + self.qk_rope_head_dim
        turned = self.rotate(query[..., start:stop], key[..., start:stop], *angles, unsqueeze_dim=2)
        return [
            torch.cat([heads[..., :start], middle, heads[..., stop:]], -1)
            for heads, middle in zip((query, key), turned, strict=True)
        ]


class InterleavedIndexer(Indexer):
    """GLM-5's, which rotates neighbouring channels against each other."""

    rotate = staticmethod(apply_rotary_pos_emb_interleave)


class TrailingIndexer(InterleavedIndexer):
    """Hy4's, which rotates its last channels and keeps its norm in float32."""

    rotates_last = True

    def _key(self, hidden: Tensor) -> Tensor:
        return self.k_norm(self.wk(hidden).to(self.k_norm.weight.dtype)).to(hidden.dtype)


class PooledIndexer(Indexer):
    """GLM-5-Next's, which has no rotation, and scores and chooses whole pools of tokens."""

    can_be_cut = False
    holds: ClassVar = Indexer.holds | {"index_kpool_compress_ape", "index_kpool_compress_gate"}

    def _select(
        self, context: Context, hidden: Tensor, query: Tensor, weights: Tensor, angles: Any, cache: Any
    ) -> Selection:
        documents, size = context.documents, self.index_kpool
        pooling = Pooling(documents, size, False, cache, self.layer_idx, "indexer")
        gate = F.linear(hidden, self.index_kpool_compress_gate)
        pools = pooling.remember(pooling.pool(self._key(hidden), gate, self.index_kpool_compress_ape)[0])
        pools, query = pools.unsqueeze(2).to(query.dtype), documents.queries.to_front(query)

        # For the loss every token takes its pool's key, which gives the gradient of the divergence between pools.
        positions, real = documents.queries.to_front(documents.positions), documents.queries.real_in_front
        closes_pool = (positions + 1) % size == 0
        operands = query, rows_at(pools, running_count(closes_pool & real) - closes_pool.int()), weights

        members = count_up_to(size, query.device)
        unpooled = ((positions + 1) // size * size)[..., None, None]  # the first token of the pool that is still open
        if context.is_dense:
            tokens = count_up_to(query.shape[1], query.device)
            return Selection(None, tokens.where(tokens < unpooled, -1), operands)
        best = best_entries((query, pools, weights), documents, self.index_topk // size, size)
        scored = (best.unsqueeze(-1) * size + members).flatten(-2).clamp(min=-1)
        if not self.index_kpool_always_select_tail:
            return Selection(scored, scored, operands)
        newest = unpooled + members[:-1]
        newest = newest.where((newest <= positions[..., None, None]) & real[..., None, None], -1)
        return Selection(torch.cat([scored, newest], -1), scored, operands)
