"""The sparse ops as the attention parts call them: on batch rows of `Documents`, in the queries' dtype."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hmops import primitives
from hmops.integrations.transformers._documents import Documents
from hmops.integrations.transformers._hooks import is_watched
from hmops.integrations.transformers._part import Part
from hmops.ops.token_rows import for_each_row


class Selection(NamedTuple):
    """An indexer's choice of entries, and the operands from which it can learn."""

    slots: Tensor | None  # [B, S, 1, K] for the attention, or None for every visible entry
    scored: Tensor | None  # those of them that the indexer has scored
    operands: tuple[Tensor, Tensor, Tensor]  # its queries, keys and head weights


class Keys(NamedTuple):
    """Entries [B, Sc, 1, D] at the front of their rows, each of which stands for `ratio` tokens."""

    entries: Tensor | None = None
    rope: Tensor | None = None
    ratio: int = 1


class SparseAttention(Part):
    """It runs on the ops when it is given `Documents` for a mask, and else runs the stock forward."""

    def obstacle(self, trains_indexer: bool) -> str | None:
        """Why it must not be given `Documents` now."""
        if self.training and self.attention_dropout:
            return "attention_dropout is set"
        if any("forward" in vars(module) for module in (self, *self._choosers())):
            return "a forward inside the attention has been replaced"
        return None

    def is_observed(self) -> bool:
        """Whether a hook would see other values than the stock ones."""
        return is_watched(self) or any(is_watched(module) for module in self._choosers())

    def _choosers(self) -> list[nn.Module]:
        """The indexer and the compressor, and all within them but the projections."""
        children = [child for name, child in self.named_children() if name in ("indexer", "compressor")]
        return [module for child in children for module in child.modules() if not isinstance(module, nn.Linear)]


def documents_in(attention_mask: Any) -> Documents | None:
    """DeepSeek-V4 hands its layers every kind of mask at once."""
    mask = attention_mask.get("sliding_attention") if isinstance(attention_mask, dict) else attention_mask
    return mask if isinstance(mask, Documents) else None


def pool(kv: Tensor, gate: Tensor, bias: Tensor, documents: Documents, overlap: bool) -> tuple[Tensor, Tensor]:
    """The entries and their positions. Spare rows keep a short sequence's from being empty, and suit the cache."""
    spare = 0, 0, 0, 2 * bias.shape[0]
    kv, gate = (nn.functional.pad(documents.to_front(tokens), spare) for tokens in (kv, gate))
    return primitives.dsa_compress(kv, gate, for_each_row(bias, kv.shape[:1], kv.dtype), documents.key_ends, overlap)


def best_entries(operands: tuple[Tensor, ...], documents: Documents, count: int, ratio: int = 1) -> Tensor:
    return primitives.dsa_indexer(*(operand.detach() for operand in operands), *documents.ends, count, ratio)


def attend(
    query: Tensor,
    query_rope: Tensor | None,
    keys: Keys,
    slots: Tensor | None,
    ends: tuple[Tensor | None, Tensor | None],
    scale: float,
    sinks: Tensor | None,
    window: tuple[Tensor, int] | tuple[None, None] = (None, None),
) -> tuple[Tensor, Tensor, Tensor]:
    """The output [B, S, N, D + Dr], and the softmax's two statistics. `window` is its keys and its length."""
    sinks = None if sinks is None else for_each_row(sinks, query.shape[:1], query.dtype)
    operands = _like(query, keys.entries, query_rope, keys.rope, window[0])
    return primitives.dsa_sparse_attention(query, *operands, sinks, slots, *ends, scale, keys.ratio, window[1])


def divergence(
    selection: Selection,
    query: Tensor,
    query_rope: Tensor | None,
    keys: Keys,
    statistics: list[Tensor],
    documents: Documents,
    scale: float,
) -> Tensor:
    """Each batch row's KL divergence from the attention to the indexer."""
    teacher = [None if t is None else t.detach() for t in _like(query, query, keys.entries, query_rope, keys.rope)]
    learns = torch.is_grad_enabled() and any(operand.requires_grad for operand in selection.operands)
    rest = selection.scored, *statistics, *documents.ends, scale, keys.ratio, learns
    return primitives.dsa_kl_loss(*selection.operands, *teacher, *rest)


def _like(query: Tensor, *tensors: Tensor | None) -> list[Tensor | None]:
    """Under autocast, norms and rotations give wider results than projections do."""
    return [None if tensor is None else tensor.to(query.dtype) for tensor in tensors]
