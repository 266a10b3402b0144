"""Multi-head latent attention (MLA) over the tokens that an indexer chooses, as in DeepSeek-V3.2, GLM-5 and Hy4.

`kv_b_proj` expands a token's latent into every head's key and value. There are three forms:

- *absorbed*: it is applied to the queries and the outputs instead, so that all heads share the latent as key and value;
- *by head*: it is called, and each head is a batch row of the sparse op;
- *masked*: it is called, and the stock attention function runs under an [S, S] mask, which is cheapest for a short S.
"""

import importlib
import math
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.masking_utils import build_attention_mask_from_topk
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.deepseek_v32.modeling_deepseek_v32 import apply_rotary_pos_emb_interleave

from hmops.core.torch_glue.torch_internals import under_torch_func
from hmops.integrations.transformers.context import Context
from hmops.integrations.transformers.documents import Documents
from hmops.integrations.transformers.model_parallel import is_split_by_output, mesh_of_heads
from hmops.integrations.transformers.parts.absorption import as_matrix, can_absorb
from hmops.integrations.transformers.parts.attention import (
    Keys,
    Selection,
    SparseAttention,
    add_divergence,
    attend,
    check_no_mask,
)
from hmops.integrations.transformers.parts.base import stock_class
from hmops.integrations.transformers.parts.divergence_by_head import add_divergence_by_head
from hmops.integrations.transformers.static_cache import newest_last

_GATHERING_COST = 1.5  # of a product with gathered keys, over that of a dense one


class _Projections(NamedTuple):
    """[B, tokens, heads, width] in column order. The keys have one head, and include those of a cache."""

    query: Tensor
    query_rope: Tensor
    latent: Tensor
    key_rope: Tensor


class LatentAttention(SparseAttention):
    holds: ClassVar = {
        *("q_a_proj", "q_a_layernorm", "q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"),
    }
    may_hold: ClassVar = {"indexer", "sinks", "gate_proj"}

    def loss_obstacle(self) -> str | None:
        if self.indexer is None or can_absorb(self.kv_b_proj):
            return None
        is_split = any(map(is_split_by_output, self.kv_b_proj.modules()))
        return "kv_b_proj is split among ranks, and has a hook, a bias or a wrapper" if is_split else None

    def _compute(
        self,
        context: Context,
        hidden_states: Tensor,
        position_embeddings: Any = None,
        attention_mask: Any = None,
        cache: Any = None,
        prev_topk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor | None, ...]:
        check_no_mask(attention_mask)
        documents = context.documents
        query_latent = self.q_a_layernorm(self.q_a_proj(hidden_states))
        query = self.q_b_proj(query_latent).unflatten(-1, (-1, self.qk_head_dim))
        query, query_rope = query.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        latent, rope = self.kv_a_proj_with_mqa(hidden_states).split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        latent, rope = self.kv_a_layernorm(latent).unsqueeze(2), rope.unsqueeze(2)
        if self.qk_rope_head_dim:
            cos, sin = position_embeddings
            query_rope, rope = apply_rotary_pos_emb_interleave(query_rope, rope, cos, sin, unsqueeze_dim=2)
        if cache is not None:
            cached = cache.update(latent.transpose(1, 2), rope.transpose(1, 2), self.layer_idx, kwargs=kwargs)
            if documents.past:
                latent, rope = (newest_last(keys, cache, self.layer_idx) for keys in cached)
        latent, rope = documents.all_keys(latent, query.dtype), documents.all_keys(rope, query.dtype)

        selection, slots = None, prev_topk_indices
        if self.indexer is not None:
            selection = self.indexer(hidden_states, query_latent, position_embeddings, cache, hmops_context=context)
            slots = selection.slots
        elif slots is None and not context.is_dense:
            raise ValueError(f"layer {self.layer_idx} has no indexer, and the layer before it passed on no selection")

        projections = _Projections(query, query_rope, latent, rope)
        if slots is not None and self._is_cheapest_masked(context, query):
            output = self._masked(projections, slots, documents)
        elif can_absorb(self.kv_b_proj):
            output = self._absorbed(projections, slots, selection, context)
        else:
            output = self._by_head(projections, slots, selection, context)
        if hasattr(self, "gate_proj"):
            output = output * self.gate_proj(hidden_states).sigmoid().view_as(output)
        output = self.o_proj(output.flatten(2))
        if not hasattr(self, "skip_topk"):  # no layer of this model borrows a selection
            return output, None
        return output, None, slots if getattr(self, "next_skip_topk", True) else None

    def _is_cheapest_masked(self, context: Context, query: Tensor) -> bool:
        """The absorbed form pays more for a pair, but meets K·S − K²/2 of them where the masked form meets S²."""
        has_other_keys = context.documents.past or context.documents.span is not None
        if context.trains_indexers or has_other_keys or query.device.type == "npu":
            return False
        if query.dtype.itemsize < 4:  # in which the forms round apart, and training would not match generation
            return False
        if self.config._attn_implementation not in ("eager", "sdpa") or under_torch_func():
            return False
        price = _GATHERING_COST * (2 * self.kv_lora_rank + self.qk_rope_head_dim) / (self.qk_head_dim + self.v_head_dim)
        if price <= 2:
            return False
        return query.shape[1] < int(self.config.index_topk * (price + math.sqrt(price * (price - 2))) / 2)

    def _expand(self, projections: _Projections) -> tuple[Tensor, ...]:
        """Every head's query, key and value, as [B, tokens, N, width]."""
        key, value = self.expand_kv(projections.latent.transpose(1, 2), projections.key_rope.transpose(1, 2))
        return torch.cat([projections.query, projections.query_rope], -1), key.transpose(1, 2), value.transpose(1, 2)

    def _masked(self, projections: _Projections, slots: Tensor, documents: Documents) -> Tensor:
        query, key, value = (heads.transpose(1, 2) for heads in self._expand(projections))
        padding = documents.queries
        slots = padding.to_columns(slots[:, :, 0])
        first_tokens = padding.counts[:, 1:] - 1 - documents.positions
        columns = (slots + first_tokens.unsqueeze(-1)).clamp(min=0)
        if padding.sources is not None:
            columns = padding.sources.gather(-1, columns.flatten(1)).view_as(columns)
        mask = build_attention_mask_from_topk(self.config, columns.where(slots >= 0, -1), query, key.shape[2])
        function = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, _eager_attention_of(self))
        return function(self, query, key, value, mask, dropout=self.dropout_rate, scaling=self.scaling)[0]

    def _absorbed(
        self, projections: _Projections, slots: Tensor | None, selection: Selection | None, context: Context
    ) -> Tensor:
        documents, padding = context.documents, context.documents.queries
        latent, matrix = as_matrix(self.kv_b_proj, projections.latent)
        widths = [self.qk_nope_head_dim, self.v_head_dim]
        to_keys, to_values = matrix.unflatten(0, (-1, sum(widths))).split(widths, 1)
        if to_keys.shape[0] != projections.query.shape[2]:
            raise ValueError("the tensor-parallel plan must split the heads of q_b_proj and of kv_b_proj alike")
        query = torch.einsum("bsnk,nkd->bsnd", padding.to_front(projections.query), to_keys)
        query_rope, keys = None, Keys(documents.keys.to_front(latent))
        if self.qk_rope_head_dim:
            query_rope = padding.to_front(projections.query_rope)
            keys = Keys(keys.entries, documents.keys.to_front(projections.key_rope))

        options: dict[str, Any] = {"query_rope": query_rope, "from_indexer": self._takes_slots_as_chosen}
        sinks = getattr(self, "sinks", None)
        output, *statistics = attend(
            query, keys, slots, documents.lengths, self.scaling, dropout=self.dropout_rate, sinks=sinks, **options
        )
        add_divergence(
            context,
            selection,
            query,
            keys,
            statistics,
            self.scaling,
            head_mesh=mesh_of_heads(self.kv_b_proj),
            **options,
        )
        output = output[..., : latent.shape[-1]]
        if self._padding_sees_all(documents):
            queries = query if query_rope is None else torch.cat([query, query_rope], -1)
            evenly = _attend_evenly(self.scaling * queries, torch.cat([latent, projections.key_rope], -1), latent)
            output = output.where(padding.real_in_front[..., None, None], evenly.to(output.dtype))
        return padding.to_columns(torch.einsum("bsnd,nvd->bsnv", output, to_values))

    def _by_head(
        self, projections: _Projections, slots: Tensor | None, selection: Selection | None, context: Context
    ) -> Tensor:
        """The op's keys are their own values, so a head's value rides behind its key, where the query has zeros."""
        query, key, value = self._expand(projections)
        documents, padding = context.documents, context.documents.queries
        batch, heads = query.shape[0], query.shape[2]

        def as_rows(tensor: Tensor) -> Tensor:
            return tensor.transpose(1, 2).unsqueeze(3)

        def for_each_head(tensor: Tensor) -> Tensor:
            return tensor.unsqueeze(1).expand(batch, heads, *tensor.shape[1:])

        query_ends, key_ends = documents.lengths
        front_query = padding.to_front(query).to(value.dtype)
        entries = documents.keys.to_front(torch.cat([key, value], -1))
        output, *statistics = attend(
            as_rows(F.pad(front_query, (0, self.v_head_dim))),
            Keys(as_rows(entries)),
            None if slots is None else for_each_head(slots),
            (for_each_head(query_ends), for_each_head(key_ends)),
            self.scaling,
            dropout=self.dropout_rate,
            sinks=self.sinks.unsqueeze(-1) if hasattr(self, "sinks") else None,
        )
        statistics = [statistic.squeeze(-1).mT for statistic in statistics]
        add_divergence_by_head(
            context, selection, front_query, entries[..., : self.qk_head_dim], statistics, self.scaling
        )
        output = padding.to_columns(output[:, :, :, 0, self.qk_head_dim :].transpose(1, 2))
        if self._padding_sees_all(documents):
            evenly = _attend_evenly(self.scaling * query, key, value)
            output = output.where(padding.real[..., None, None], evenly.to(output.dtype))
        return output.contiguous()

    @property
    def _takes_slots_as_chosen(self) -> bool:
        """Whether slots are `dsa_indexer`'s own. Those made of pools have gaps."""
        return not hasattr(self.config, "index_kpool")

    def _padding_sees_all(self, documents: Documents) -> bool:
        is_eager = self.config._attn_implementation == "eager"
        return is_eager and documents.queries.may_exist and not hasattr(self, "sinks")


@torch.compiler.assume_constant_result
def _eager_attention_of(attention: nn.Module) -> Any:
    return importlib.import_module(stock_class(attention).__module__).eager_attention_forward


def _attend_evenly(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """What transformers' eager attention gives padding, whose last position may count in the loss.

    The mask swamps every logit, so the output is the mean of the row's values, but with a softmax's gradient.
    """
    mean = values.mean(1, keepdim=True)
    slope = torch.einsum("bsnk,bsnd->bnkd", keys, (values - mean).detach()) / values.shape[1]
    change = torch.einsum("bsnk,bnkd->bsnd", query, slope)
    return mean + (change - change.detach())
