"""DeepSeek-V4's attention: a sliding window, and entries that each pool a group of tokens."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb, prepare_compression_groups

from hmops.integrations.transformers._documents import Documents, rows_at
from hmops.integrations.transformers._indexer_loss import Tally
from hmops.integrations.transformers._part import Part
from hmops.integrations.transformers._sparse import (
    Keys,
    Selection,
    SparseAttention,
    attend,
    best_entries,
    divergence,
    documents_in,
    pool,
)
from hmops.reference.precision import wide


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is [B, S, N, D]."""
    return apply_rotary_pos_emb(heads, cos, sin, unsqueeze_dim=2)


class _Pooling(Part):
    holds: ClassVar = {"kv_proj", "gate_proj", "position_bias", "kv_norm", "rotary_emb"}

    def forward(self, *args: Any, documents: Documents | None = None, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs) if documents is None else self._compute(documents, *args, **kwargs)

    def _entries(self, hidden: Tensor, documents: Documents, overlap: int, cache: Any, name: str) -> Tensor:
        kv, gate, ratio = self.kv_proj(hidden), self.gate_proj(hidden), self.compress_rate
        pooled, positions = pool(kv, gate, self.position_bias, documents, bool(overlap))
        pooled = self.kv_norm(pooled)
        entries = _rotate(pooled.unsqueeze(2), *self.rotary_emb(pooled, position_ids=positions, layer_type="compress"))
        if cache is not None:
            groups, tail = prepare_compression_groups(torch.cat([kv, gate], -1), documents.counts, ratio, overlap)
            dtype = kv[:, :1].sum().dtype  # of the entries that the stock code will add, which autocast may widen
            known = entries[:, : groups.shape[1], 0].to(dtype), self.layer_idx, documents.counts, hidden.shape[1]
            cache.update_compressed_states(*known, group_size=ratio, name=name, tail=tail, groups=groups)
        return entries


class CompressedIndexer(_Pooling):
    holds: ClassVar = _Pooling.holds | {"q_b_proj", "scorer"}

    def _compute(
        self, documents: Documents, hidden: Tensor, latent: Tensor, position_ids: Tensor, cache: Any, stage: str | None
    ) -> Selection:
        with torch.set_grad_enabled(torch.is_grad_enabled() and stage is not None):
            hidden, scorer = hidden.detach(), self.scorer
            query = self.q_b_proj(latent.detach()).unflatten(-1, (-1, self.head_dim))
            query = _rotate(query, *self.rotary_emb(hidden, position_ids=position_ids, layer_type="compress"))
            weights = scorer.weights_proj(hidden).float() * (scorer.weights_scaling * scorer.softmax_scale)
            operands = query, self._entries(hidden, documents, 1, cache, "indexer").to(query.dtype), weights
        slots = None if stage == "dense" else best_entries(operands, documents, self.index_topk, self.compress_rate)
        return Selection(slots, slots, operands)


class Compressor(_Pooling):
    may_hold: ClassVar = {"indexer"}

    def _compute(
        self, documents: Documents, hidden: Tensor, latent: Tensor, position_ids: Tensor, cache: Any, stage: str | None
    ) -> tuple[Keys, Selection | None]:
        keys = Keys(
            self._entries(hidden, documents, self.overlap_groups, cache, "compressor"), None, self.compress_rate
        )
        if self.indexer is None:
            return keys, None
        return keys, self.indexer(hidden, latent, position_ids, cache, stage, documents=documents)


class CompressedAttention(SparseAttention):
    holds: ClassVar = {
        *("q_a_proj", "q_a_norm", "q_b_proj", "q_b_norm", "kv_proj", "kv_norm", "o_a_proj", "o_b_proj", "sinks"),
    }
    may_hold: ClassVar = {"compressor"}

    def forward(self, *args: Any, tally: Tally | None = None, **kwargs: Any) -> Any:
        if (documents := documents_in(kwargs.get("attention_mask"))) is None:
            return super().forward(*args, **kwargs)
        return self._compute(documents, tally, *args, **kwargs), None

    def _compute(
        self,
        documents: Documents,
        tally: Tally | None,
        hidden_states: Tensor,
        position_embeddings: dict[str, tuple[Tensor, Tensor]],
        position_ids: Tensor,
        cache: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        cos, sin = position_embeddings[self.rope_layer_type]
        latent = self.q_a_norm(self.q_a_proj(hidden_states))
        heads = self.q_b_proj(latent).unflatten(-1, (-1, self.head_dim))
        normed = self.q_b_norm(wide(heads).transpose(1, 2)).transpose(1, 2)  # a hook sees the stock axes
        query = _rotate(normed, cos, sin).to(heads.dtype)
        recent = _rotate(self.kv_norm(self.kv_proj(hidden_states)).unsqueeze(2), cos, sin)
        if cache is not None:
            cache.update(recent.transpose(1, 2), recent.transpose(1, 2), self.layer_idx, kwargs=kwargs)

        keys, selection = Keys(), None
        if self.compressor is not None:
            stage = None if tally is None else tally.stage
            keys, selection = self.compressor(hidden_states, latent, position_ids, cache, stage, documents=documents)
        slots = None if selection is None else selection.slots
        window = documents.to_front(recent), self.config.sliding_window
        output, *statistics = attend(query, None, keys, slots, documents.ends, self.scaling, self.sinks, window)
        if tally is not None and selection is not None:
            tally.add(divergence(selection, query, None, keys, statistics, documents, self.scaling))
        if documents.is_padded and self.config.sliding_window > 1:
            output = self._with_trailing_padding(output, query, recent, documents)

        groups = _rotate(output, cos, -sin).flatten(2).unflatten(-1, (self.config.o_groups, -1))
        return self.o_b_proj(self.o_a_proj(groups).flatten(2))

    def _with_trailing_padding(self, output: Tensor, query: Tensor, recent: Tensor, documents: Documents) -> Tensor:
        """In the stock layer, padding after the last real token sees those that are still in its window.

        Each sees one fewer than the one before it, so with queries and keys reversed this is causal attention.
        """
        reach = self.config.sliding_window - 1
        steps = torch.arange(reach, device=query.device)
        places = documents.stop - 1 - steps
        slots = steps.where(places >= documents.first[:, -1:], -1).int()[:, None, None].expand(-1, reach, 1, -1)
        queries, keys = rows_at(query, places + reach), Keys(rows_at(recent, places))
        seen = attend(queries, None, keys, slots, (None, None), self.scaling, self.sinks)[0]
        # The row after the last is zeros, for every token that is not among these.
        rows = (documents.stop + reach - 1 - documents.index).where(documents.index >= documents.stop, -1)
        return output + rows_at(F.pad(seen, (0, 0, 0, 0, 0, 1)), rows.where(rows >= 0, reach))
