"""The indexers that choose tokens for latent attention."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.deepseek_v32.modeling_deepseek_v32 import apply_rotary_pos_emb, apply_rotary_pos_emb_interleave
from transformers.models.glm5_next.modeling_glm5_next import prepare_compression_groups

from hmops.integrations.transformers._documents import Documents, rows_at
from hmops.integrations.transformers._part import Part
from hmops.integrations.transformers._sparse import Selection, best_entries, pool


class Indexer(Part):
    """DeepSeek-V3.2's, which rotates the two halves of its first channels against each other.

    Keys go into a cache in the stock dtype, since the stock code will add to them.
    """

    holds: ClassVar = {"wq_b", "wk", "k_norm", "weights_proj"}
    rotate = staticmethod(apply_rotary_pos_emb)
    rotates_last = False

    def forward(self, *args: Any, documents: Documents | None = None, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs) if documents is None else self._compute(documents, *args, **kwargs)

    def _compute(
        self, documents: Documents, hidden: Tensor, latent: Tensor, angles: Any, cache: Any, stage: str | None
    ) -> Selection:
        with torch.set_grad_enabled(torch.is_grad_enabled() and stage is not None):
            hidden = hidden.detach()
            query = self.wq_b(latent.detach()).unflatten(-1, (-1, self.head_dim))
            weights = self.weights_proj(hidden.to(self.weights_proj.weight.dtype)).float()
            weights = weights * (self.softmax_scale * self.n_heads**-0.5)
            return self._select(documents, hidden, query, weights, angles, cache, stage == "dense")

    def _key(self, hidden: Tensor) -> Tensor:
        return self.k_norm(self.wk(hidden))

    def _select(
        self, documents: Documents, hidden: Tensor, query: Tensor, weights: Tensor, angles: Any, cache: Any, dense: bool
    ) -> Selection:
        start = self.head_dim - self.qk_rope_head_dim if self.rotates_last else 0
        stop, plain = start + self.qk_rope_head_dim, (query, self._key(hidden).unsqueeze(2))
        turned = self.rotate(*(heads[..., start:stop] for heads in plain), *angles, unsqueeze_dim=2)
        rotated, key = (
            torch.cat([heads[..., :start], part, heads[..., stop:]], -1)
            for heads, part in zip(plain, turned, strict=True)
        )
        key = documents.to_front(key)
        if cache is not None:
            cache.update_compressed_states(key[:, :, 0], self.layer_idx, documents.counts, query.shape[1])
        operands = rotated.to(query.dtype), key.to(query.dtype), weights
        slots = None if dense else best_entries(operands, documents, self.index_topk)
        return Selection(slots, slots, operands)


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

    holds: ClassVar = Indexer.holds | {"index_kpool_compress_ape", "index_kpool_compress_gate"}

    def _select(
        self, documents: Documents, hidden: Tensor, query: Tensor, weights: Tensor, angles: Any, cache: Any, dense: bool
    ) -> Selection:
        size, key, gate = self.index_kpool, self._key(hidden), F.linear(hidden, self.index_kpool_compress_gate)
        pools = pool(key, gate, self.index_kpool_compress_ape, documents, overlap=False)[0]
        if cache is not None:
            groups, tail = prepare_compression_groups(torch.cat([key, gate], -1), documents.counts, size)
            known = pools[:, : groups.shape[1]], self.layer_idx, documents.counts, query.shape[1]
            cache.update_compressed_states(*known, group_size=size, tail=tail, groups=groups)
        pools = pools.unsqueeze(2).to(query.dtype)

        # For the loss every token takes its pool's key, which gives the gradient of the divergence between pools.
        places = documents.positions
        closed = (places + 1) % size == 0
        pool_of = documents.to_front((closed & documents.real).cumsum(-1) - closed.long())
        operands = query, rows_at(pools, pool_of), weights

        members = torch.arange(size, device=query.device)
        unpooled = ((places + 1) // size * size)[..., None, None]  # the first token of the pool that is still open
        if dense:
            tokens = documents.index[:, None, None].int()
            return Selection(None, tokens.where(tokens < unpooled, -1), operands)
        best = best_entries((query, pools, weights), documents, self.index_topk // size, size)
        scored = (best.unsqueeze(-1) * size + members.int()).flatten(-2).clamp(min=-1)
        if not self.index_kpool_always_select_tail:
            return Selection(scored, scored, operands)
        newest = unpooled + members[:-1]
        newest = newest.where((newest <= places[..., None, None]) & documents.real[..., None, None], -1)
        return Selection(torch.cat([scored, newest.int()], -1), scored, operands)
