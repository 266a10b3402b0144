"""Multi-head latent attention (MLA) over the tokens that an indexer chooses, as in DeepSeek-V3.2, GLM-5 and Hy4.

`kv_b_proj` expands a token's latent into every head's key and value. The *absorbed* form applies it to the queries and
the outputs instead, so that all heads share the latent as key and value, as the sparse op needs.
"""

import importlib
import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.distributed.tensor import DTensor
from transformers.masking_utils import build_attention_mask_from_topk
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.deepseek_v32.modeling_deepseek_v32 import apply_rotary_pos_emb_interleave

from hmops.core.torch_glue.torch_internals import under_torch_func
from hmops.integrations.transformers._documents import Documents
from hmops.integrations.transformers._hooks import has_own_hooks
from hmops.integrations.transformers._indexer_loss import Tally
from hmops.integrations.transformers._part import stock_class
from hmops.integrations.transformers._sparse import Keys, Selection, SparseAttention, attend, divergence, documents_in

_UNQUANTISED = Tensor, nn.Parameter, FakeTensor, DTensor  # FSDP's, until the layer is called
_GATHERING_COST = 1.5  # of a product with gathered keys, over that of a dense one


def _is_a_matrix(projection: Any) -> bool:
    """Whether it is one linear map for all tokens, as a bare Linear is, and a LoRA layer without dropout."""
    is_lora = type(projection).__module__ == "peft.tuners.lora.layer" and not projection.lora_variant
    for module in list(projection.modules())[is_lora:]:
        if type(module) is nn.Linear:
            is_plain = module.bias is None and type(module.weight) in _UNQUANTISED
        else:
            is_idle = type(module) is nn.Dropout and not (module.training and module.p)
            is_plain = is_idle or type(module) in (nn.Identity, nn.ModuleDict, nn.ParameterDict)
        if not is_plain or has_own_hooks(module):
            return False
    return not has_own_hooks(projection)


class LatentAttention(SparseAttention):
    holds: ClassVar = {
        *("q_a_proj", "q_a_layernorm", "q_b_proj", "kv_a_proj_with_mqa", "kv_a_layernorm", "kv_b_proj", "o_proj"),
    }
    may_hold: ClassVar = {"indexer", "sinks", "gate_proj"}

    def obstacle(self, trains_indexer: bool) -> str | None:
        if trains_indexer and not _is_a_matrix(self.kv_b_proj):
            return "kv_b_proj has a hook, dropout or a wrapper, and so cannot be absorbed"
        return super().obstacle(trains_indexer)

    def forward(self, *args: Any, tally: Tally | None = None, **kwargs: Any) -> Any:
        if (documents := documents_in(kwargs.get("attention_mask"))) is None:
            return super().forward(*args, **kwargs)
        output, slots = self._compute(documents, tally, *args, **kwargs)
        if not hasattr(self, "skip_topk"):  # no layer of this model borrows a selection
            return output, None
        return output, None, slots if getattr(self, "next_skip_topk", True) else None

    def _compute(
        self,
        documents: Documents,
        tally: Tally | None,
        hidden_states: Tensor,
        position_embeddings: Any = None,
        cache: Any = None,
        prev_topk_indices: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Tensor | None]:
        query_latent = self.q_a_layernorm(self.q_a_proj(hidden_states))
        query = self.q_b_proj(query_latent).unflatten(-1, (-1, self.qk_head_dim))
        query, query_rope = query.split([self.qk_nope_head_dim, self.qk_rope_head_dim], -1)
        latent, rope = self.kv_a_proj_with_mqa(hidden_states).split([self.kv_lora_rank, self.qk_rope_head_dim], -1)
        latent, rope = self.kv_a_layernorm(latent).unsqueeze(2), rope.unsqueeze(2)
        if self.qk_rope_head_dim:
            cos, sin = position_embeddings
            query_rope, rope = apply_rotary_pos_emb_interleave(query_rope, rope, cos, sin, unsqueeze_dim=2)
        if cache is not None:
            cache.update(latent.transpose(1, 2), rope.transpose(1, 2), self.layer_idx, kwargs=kwargs)

        stage, selection, slots = None if tally is None else tally.stage, None, prev_topk_indices
        if self.indexer is not None:
            selection = self.indexer(
                hidden_states, query_latent, position_embeddings, cache, stage, documents=documents
            )
            slots = selection.slots
        elif slots is None and stage != "dense":
            raise ValueError(f"layer {self.layer_idx} has no indexer, and the layer before it passed on no selection")

        operands = query, query_rope, latent, rope, slots, documents
        if tally is not None or self._should_absorb(hidden_states.shape[1]):
            output = self._absorbed(*operands, selection, tally)
        else:
            output = self._expanded(*operands)
        if hasattr(self, "gate_proj"):
            output = output * self.gate_proj(hidden_states).sigmoid().view_as(output)
        return self.o_proj(output.flatten(2)), slots

    def _should_absorb(self, length: int) -> bool:
        """The absorbed form pays more for a pair, but meets K·S − K²/2 of them where the expanded form meets S²."""
        if not _is_a_matrix(self.kv_b_proj):
            return False
        if self.config._attn_implementation not in ("eager", "sdpa") or under_torch_func():
            return True
        price = _GATHERING_COST * (2 * self.kv_lora_rank + self.qk_rope_head_dim) / (self.qk_head_dim + self.v_head_dim)
        return price <= 2 or length >= int(self.config.index_topk * (price + math.sqrt(price * (price - 2))) / 2)

    def _expanded(
        self, query: Tensor, query_rope: Tensor, latent: Tensor, rope: Tensor, slots: Any, documents: Documents
    ) -> Tensor:
        """The stock attention function, under a mask of the slots."""
        query = torch.cat([query, query_rope], -1).transpose(1, 2)
        key, value = self.expand_kv(latent.transpose(1, 2), rope.transpose(1, 2))
        tokens = (slots[:, :, 0] + documents.first.unsqueeze(-1)).where(slots[:, :, 0] >= 0, -1)
        mask = build_attention_mask_from_topk(self.config, tokens, query, key.shape[2])
        function = ALL_ATTENTION_FUNCTIONS.get_interface(self.config._attn_implementation, _eager_attention_of(self))
        return function(self, query, key, value, mask, dropout=0.0, scaling=self.scaling)[0]

    def _absorbed(
        self,
        query: Tensor,
        query_rope: Any,
        latent: Tensor,
        rope: Tensor,
        slots: Tensor | None,
        documents: Documents,
        selection: Selection | None,
        tally: Tally | None,
    ) -> Tensor:
        to_keys, to_values = self._expansion(latent)
        query, sinks = torch.einsum("bsnk,nkd->bsnd", query, to_keys), getattr(self, "sinks", None)
        has_rope = self.qk_rope_head_dim > 0
        keys = Keys(documents.to_front(latent), documents.to_front(rope) if has_rope else None)
        queries = query, query_rope if has_rope else None
        output, *statistics = attend(*queries, keys, slots, documents.ends, self.scaling, sinks)
        if tally is not None and selection is not None:
            tally.add(divergence(selection, *queries, keys, statistics, documents, self.scaling))
        output = output[..., : self.kv_lora_rank]
        if documents.is_padded and sinks is None and self.config._attn_implementation == "eager":
            idle = _evenly(self.scaling * torch.cat([query, query_rope], -1), torch.cat([latent, rope], -1), latent)
            output = output.where(documents.real[..., None, None], idle.to(output.dtype))
        return torch.einsum("bsnd,nvd->bsnv", output, to_values)

    def _expansion(self, latent: Tensor) -> tuple[Tensor, ...]:
        """`kv_b_proj` as [N, key width, D] and [N, value width, D]. An adapter shows its matrix on the identity."""
        if type(self.kv_b_proj) is nn.Linear:
            matrix = self.kv_b_proj.weight
        else:
            matrix = self.kv_b_proj(torch.eye(self.kv_lora_rank, dtype=latent.dtype, device=latent.device)).mT
        widths = [self.qk_nope_head_dim, self.v_head_dim]
        return matrix.unflatten(0, (-1, sum(widths))).split(widths, 1)


@torch.compiler.assume_constant_result
def _eager_attention_of(attention: nn.Module) -> Any:
    return importlib.import_module(stock_class(attention).__module__).eager_attention_forward


def _evenly(query: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    """What transformers' eager attention gives padding, whose last position may count in the loss.

    The mask swamps every logit, so the output is the mean of the row's values, but with a softmax's gradient.
    """
    mean = values.mean(1, keepdim=True)
    slope = torch.einsum("bsk,bsd->bkd", keys[:, :, 0], (values - mean).detach()[:, :, 0]) / values.shape[1]
    change = torch.einsum("bsnk,bkd->bsnd", query, slope)
    return mean + (change - change.detach())
