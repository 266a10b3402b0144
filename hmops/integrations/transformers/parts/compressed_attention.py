"""DeepSeek-V4's attention: a sliding window, and entries that each pool a group of tokens."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.deepseek_v4.modeling_deepseek_v4 import apply_rotary_pos_emb

from hmops.integrations.transformers.context import Context
from hmops.integrations.transformers.documents import Documents
from hmops.integrations.transformers.model_parallel import is_split_by_output
from hmops.integrations.transformers.parts.attention import (
    InContext,
    Keys,
    Selection,
    SparseAttention,
    add_divergence,
    attend,
    best_entries,
    check_no_mask,
    move_counters,
)
from hmops.integrations.transformers.parts.decoders import Arguments, SparseDecoder
from hmops.integrations.transformers.parts.pooling import Pooling
from hmops.integrations.transformers.static_cache import newest_last
from hmops.integrations.transformers.values import to_device
from hmops.ops.token_rows import count_up_to, row_numbers, rows_at, running_count
from hmops.reference.precision import wide
from hmops.reference.sizes import smaller


def _rotate(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """`heads` is [B, S, N, D]."""
    return apply_rotary_pos_emb(heads, cos, sin, unsqueeze_dim=2)


class _Compressing(InContext):
    holds: ClassVar = {"kv_proj", "gate_proj", "position_bias", "kv_norm", "rotary_emb"}

    def _entries(self, hidden: Tensor, documents: Documents, overlap: bool, cache: Any, name: str) -> Tensor:
        pooling = Pooling(documents, self.compress_rate, overlap, cache, self.layer_idx, name)
        pooled, positions = pooling.pool(self.kv_proj(hidden), self.gate_proj(hidden), self.position_bias)
        pooled = self.kv_norm(pooled)
        entries = _rotate(pooled.unsqueeze(2), *self.rotary_emb(pooled, position_ids=positions, layer_type="compress"))
        return pooling.remember(entries.squeeze(2)).unsqueeze(2)


class CompressedIndexer(_Compressing):
    holds: ClassVar = _Compressing.holds | {"q_b_proj", "scorer"}

    def _compute(self, context: Context, hidden: Tensor, latent: Tensor, position_ids: Tensor, cache: Any) -> Selection:
        documents, scorer = context.documents, self.scorer
        with torch.set_grad_enabled(torch.is_grad_enabled() and context.trains_indexers):
            hidden = hidden.detach()
            query = self.q_b_proj(latent.detach()).unflatten(-1, (-1, self.head_dim))
            query = _rotate(query, *self.rotary_emb(hidden, position_ids=position_ids, layer_type="compress"))
            weights = scorer.weights_proj(hidden).float() * (scorer.weights_scaling * scorer.softmax_scale)
            keys = self._entries(hidden, documents, True, cache, "indexer").to(query.dtype)
            operands = documents.queries.to_front(query), keys, documents.queries.to_front(weights)
        slots = None if context.is_dense else best_entries(operands, documents, self.index_topk, self.compress_rate)
        return Selection(slots, slots, operands)


class Compressor(_Compressing):
    may_hold: ClassVar = {"indexer"}

    def _compute(
        self, context: Context, hidden: Tensor, latent: Tensor, position_ids: Tensor, cache: Any
    ) -> tuple[Keys, Selection | None]:
        entries = self._entries(hidden, context.documents, bool(self.overlap_groups), cache, "compressor")
        keys = Keys(entries, ratio=self.compress_rate)
        if self.indexer is None:
            return keys, None
        return keys, self.indexer(hidden, latent, position_ids, cache, hmops_context=context)


class CompressedAttention(SparseAttention):
    holds: ClassVar = {
        *("q_a_proj", "q_a_norm", "q_b_proj", "q_b_norm", "kv_proj", "kv_norm", "o_a_proj", "o_b_proj", "sinks"),
    }
    may_hold: ClassVar = {"compressor"}

    def loss_obstacle(self) -> str | None:
        return "DeepSeek-V4's heads are split among ranks" if is_split_by_output(self.q_b_proj) else None

    def _compute(
        self,
        context: Context,
        hidden_states: Tensor,
        position_embeddings: dict[str, tuple[Tensor, Tensor]],
        position_ids: Tensor,
        attention_mask: Any = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        check_no_mask(attention_mask)
        documents, (cos, sin) = context.documents, position_embeddings[self.rope_layer_type]
        latent = self.q_a_norm(self.q_a_proj(hidden_states))
        heads = self.q_b_proj(latent).unflatten(-1, (-1, self.head_dim))
        normed = self.q_b_norm(wide(heads).transpose(1, 2)).transpose(1, 2)  # a hook sees the stock axes
        query = _rotate(normed, cos, sin).to(heads.dtype)
        recent = _rotate(self.kv_norm(self.kv_proj(hidden_states)).unsqueeze(2), cos, sin)
        if cache is not None:
            move_counters(cache, self.layer_idx, recent.device)
            cached, _ = cache.update(recent.transpose(1, 2), recent.transpose(1, 2), self.layer_idx, kwargs=kwargs)
            recent = newest_last(cached, cache, self.layer_idx) if documents.past else recent
        recent = documents.all_keys(recent, query.dtype)

        keys, selection = Keys(), None
        if self.compressor is not None:
            keys, selection = self.compressor(hidden_states, latent, position_ids, cache, hmops_context=context)
        slots = None if selection is None else selection.slots
        front_query = documents.queries.to_front(query)
        attend_to = self._attend_by_slots if documents.past or documents.has_holes else self._attend_by_window
        output, *statistics = attend_to(front_query, keys, slots, recent, documents)
        add_divergence(context, selection, front_query, keys, statistics, self.scaling, from_indexer=True)

        groups = _rotate(output, cos, -sin).flatten(2).unflatten(-1, (self.config.o_groups, -1))
        return self.o_b_proj(self.o_a_proj(groups).flatten(2)), None

    def _attend_by_window(
        self, query: Tensor, keys: Keys, slots: Tensor | None, recent: Tensor, documents: Documents
    ) -> tuple[Tensor, ...]:
        """The output in column order, and the statistics in front order, for queries in front order."""
        padding = documents.queries
        output, *statistics = attend(
            query,
            keys,
            slots,
            documents.lengths,
            self.scaling,
            dropout=self.dropout_rate,
            sinks=self.sinks,
            window_keys=documents.keys.to_front(recent),
            window=self.config.sliding_window,
            from_indexer=True,
        )
        output = padding.to_columns(output)
        if documents.keys.most_trailing and self.config.sliding_window > 1:
            output = self._with_trailing_padding(output, query, recent, documents)
        return output, *statistics

    def _with_trailing_padding(self, output: Tensor, query: Tensor, recent: Tensor, documents: Documents) -> Tensor:
        """In the stock layer, padding after the last real token sees those that are still in its window."""
        padding, length, reach = documents.keys, recent.shape[1], self.config.sliding_window - 1
        ahead = count_up_to(smaller(reach, padding.most_trailing), query.device)
        back = count_up_to(smaller(reach, length), query.device)
        stop = length - padding.trailing
        query_columns, key_columns = stop + ahead, stop - 1 - back
        numbers = documents.whole.numbers
        in_last_document = padding.real & (numbers == numbers[:, -1:])
        is_key = rows_at(in_last_document, key_columns) & (key_columns >= 0)
        is_query, query_columns = query_columns < length, query_columns - documents.first_column
        is_query = is_query & (query_columns >= 0) & (query_columns < query.shape[1])
        sees = is_key[:, None] & is_query[..., None] & (ahead[:, None] + back < reach)

        keys = wide(rows_at(recent, key_columns)[:, :, 0])
        queries = wide(rows_at(query, query_columns))  # trailing padding has the same place in both orders
        logits = self.scaling * torch.einsum("bqnd,bkd->bqnk", queries, keys)
        sinks = self.sinks.to(logits.dtype).unsqueeze(-1).expand(*logits.shape[:-1], 1)
        shares = torch.cat([logits.masked_fill(~sees.unsqueeze(2), -torch.inf), sinks], -1).softmax(-1)
        seen = torch.einsum("bqnk,bkd->bqnd", F.dropout(shares[..., :-1], self.dropout_rate), keys).to(output.dtype)
        return output.flatten(0, 1).index_add(0, row_numbers(output, query_columns), seen.flatten(0, 1)).view_as(output)

    def _attend_by_slots(
        self, query: Tensor, keys: Keys, slots: Tensor | None, recent: Tensor, documents: Documents
    ) -> tuple[Tensor, ...]:
        """The same, with the window's keys named in slots after the entries.

        The op's own window needs all of a document's keys, where a cache has only the last. And it counts real tokens,
        where the stock window counts columns.
        """
        named = self._window_slots(recent.shape[1], documents)
        if documents.span is not None:  # the op aligns the last query with the last key
            recent = F.pad(recent, (0, 0, 0, 0, 0, documents.span.filler))
        if keys.entries is not None:
            named = (named + keys.entries.shape[1]).where(named >= 0, -1)
            named = torch.cat([_entry_slots(keys, slots, documents), named], -1)
            recent = torch.cat([keys.entries.to(query.dtype), recent.to(query.dtype)], 1)
        padding = documents.queries
        lengths = torch.full_like(padding.total, query.shape[1]), torch.full_like(padding.total, recent.shape[1])
        output, *statistics = attend(
            padding.to_columns(query),
            Keys(recent),
            named.unsqueeze(2),
            lengths,
            self.scaling,
            dropout=self.dropout_rate,
            sinks=self.sinks,
        )
        return output, *(padding.to_front(statistic) for statistic in statistics)

    def _window_slots(self, key_count: int, documents: Documents) -> Tensor:
        """[B, S, window]: which of the last `key_count` columns each query sees, or -1."""
        numbers, all_numbers = documents.numbers, documents.whole.numbers
        width = smaller(self.config.sliding_window, key_count)
        first = key_count - all_numbers.shape[1] + documents.first_column
        last = count_up_to(numbers.shape[1], numbers.device) + first
        columns = last.unsqueeze(-1) + (count_up_to(width, numbers.device) + 1 - width)
        known = columns.clamp(0, key_count - 1)
        sees = (columns == known) & documents.keys.real[:, -key_count:][:, known]
        if documents.may_be_packed and not documents.past:
            sees = sees & (all_numbers[:, known] == numbers.unsqueeze(-1))
        return columns.where(sees, -1)


def _entry_slots(keys: Any, slots: Tensor | None, documents: Documents) -> Tensor:
    """[B, S, K] in column order: each query's entries, counted from its row's first and not its document's, or -1."""
    padding, whole = documents.queries, documents.whole
    seen = (whole.positions + 1).where(whole.queries.real, 0)
    visible = seen // keys.ratio
    first = (running_count(whole.queries.real & (seen % keys.ratio == 0)) - visible).clamp(min=0)
    if documents.span is not None:
        visible, first = documents.span.cut(visible), documents.span.cut(first)
    chosen = count_up_to(keys.entries.shape[1], seen.device) if slots is None else padding.to_columns(slots[:, :, 0])
    return (chosen + first.unsqueeze(-1)).where((chosen >= 0) & (chosen < visible.unsqueeze(-1)), -1)


class CompressedDecoder(SparseDecoder):
    def _prepare(self, documents: Documents, arguments: Arguments) -> None:
        super()._prepare(documents, arguments)
        if documents.may_have_holes and not documents.has_holes:
            documents.refuse(
                documents.after_holes,
                "attention_mask has padding between real tokens of one document, which a patched DeepSeek-V4 serves "
                "only where it can read the mask: outside torch.compile, and for an NPU on the host",
            )
        if set(self.config.layer_types) == {"sliding_attention"}:
            return
        # Entries take their positions within the document, so the queries must too.
        if (given := arguments.get("position_ids")) is None:
            arguments["position_ids"] = documents.positions.long()
        elif arguments.get("cu_seq_lens_q") is not None and documents.may_be_packed:
            given = to_device(given, documents.ends.device).expand_as(documents.positions)
            first_tokens = documents.queries.counts[:, 1:] - 1 - documents.positions
            arguments["position_ids"] = given - rows_at(documents.queries.to_front(given), first_tokens)
