"""What the attention parts share, and the sparse ops as they call them: in front order, in the queries' dtype."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.fx.experimental.symbolic_shapes import statically_known_true

from hmops import primitives
from hmops.integrations.transformers.context import Context
from hmops.integrations.transformers.documents import Documents
from hmops.integrations.transformers.model_parallel import with_all_heads
from hmops.integrations.transformers.parts.base import Part, find_part
from hmops.integrations.transformers.parts.dropout import attend_with_dropout
from hmops.ops.token_rows import for_each_row
from hmops.reference.dsa.attention import Inputs
from hmops.reference.dsa.slots import Slots


class Selection(NamedTuple):
    """An indexer's choice of entries, and the operands from which it can learn, in front order."""

    slots: Tensor | None  # [B, S, 1, K] for the attention, or None for every visible entry
    scored: Tensor | None  # those of them that the indexer has scored
    operands: tuple[Tensor, Tensor, Tensor]  # its queries, keys and head weights


class Keys(NamedTuple):
    """Entries [B, Sc, 1, D] at the front of their rows, each of which stands for `ratio` tokens."""

    entries: Tensor | None = None
    rope: Tensor | None = None
    ratio: int = 1


class InContext(Part):
    """Runs `_compute` when it is given a context, and else the stock forward."""

    def forward(self, *args: Any, hmops_context: Context | None = None, **kwargs: Any) -> Any:
        if hmops_context is None:
            return super().forward(*args, **kwargs)
        hidden_states = args[0] if args else kwargs["hidden_states"]
        return self._compute(hmops_context.on(hidden_states.device), *args, **kwargs)

    def is_whole(self) -> bool:
        """Whether its compressor and its indexer are still patched."""
        children = [child for name, child in self.named_children() if name in ("compressor", "indexer")]
        parts = [find_part(child, InContext) for child in children]
        return all(part is not None and part.is_whole() for part in parts)


class SparseAttention(InContext):
    @property
    def dropout_rate(self) -> float:
        return self.attention_dropout if self.training else 0.0

    def loss_obstacle(self) -> str | None:
        """Why it cannot compute its KL term now."""
        return None


def check_no_mask(attention_mask: Any) -> None:
    """The decoder passes none, so one that arrives is a hook's, and would be ignored."""
    masks = attention_mask.values() if isinstance(attention_mask, dict) else [attention_mask]
    if any(mask is not None for mask in masks):
        raise ValueError("a patched attention reads no attention_mask of its own: give the mask to the model")


def move_counters(cache: Any, layer_idx: int, device: torch.device) -> None:
    """A new cache has its counters on the host, and would wait to copy them. As a sum's operands they need no copy."""
    if device.type != "npu" or layer_idx >= len(cache.layers):
        return
    layer = cache.layers[layer_idx]
    for name in ("_sliding_window_tensor", "cumulative_length_linear"):
        if isinstance(counter := getattr(layer, name, None), Tensor) and counter.is_cpu:
            setattr(layer, name, torch.zeros_like(counter, device=device) + counter)


def best_entries(operands: tuple[Tensor, ...], documents: Documents, count: int, ratio: int = 1) -> Tensor:
    """No more slots than there are entries, unless a graph would have to be compiled for each length."""
    rows = operands[1].shape[1]
    if statically_known_true(rows < count):
        count = rows
    return primitives.dsa_indexer(*(operand.detach() for operand in operands), *documents.lengths, count, ratio)


def attend(
    query: Tensor,
    keys: Keys,
    slots: Tensor | None,
    lengths: tuple[Tensor, Tensor],
    scale: float,
    *,
    dropout: float,
    query_rope: Tensor | None = None,
    sinks: Tensor | None = None,
    window_keys: Tensor | None = None,
    window: int | None = None,
    from_indexer: bool = False,
) -> tuple[Tensor, ...]:
    """The output [B, S, N, D + Dr], and the softmax's two statistics."""
    sinks = None if sinks is None else for_each_row(sinks, query.shape[:1], query.dtype)
    operands = _like(query, keys.entries, query_rope, keys.rope, window_keys)
    if dropout:
        inputs = Inputs._make((query, *operands, sinks))
        seen = Slots(query, inputs.compressed_kv, slots, *lengths, keys.ratio, inputs.window_kv, window)
        return attend_with_dropout(inputs, seen, scale, dropout)
    return primitives.dsa_sparse_attention(
        query,
        *operands,
        sinks,
        slots,
        *lengths,
        scale,
        keys.ratio,
        window,
        from_indexer=from_indexer,
    )


def add_divergence(
    context: Context,
    selection: Selection | None,
    query: Tensor,
    keys: Keys,
    statistics: list[Tensor],
    scale: float,
    *,
    query_rope: Tensor | None = None,
    from_indexer: bool,
    head_mesh: DeviceMesh | None = None,
) -> None:
    """Add each batch row's KL divergence from the attention to its own indexer, if it has one that is trained."""
    if context.terms is None or selection is None:
        return
    if head_mesh is not None:  # the teacher is a mean over the heads of all ranks
        query, *statistics = (with_all_heads(heads.detach(), head_mesh) for heads in (query, *statistics))
        query_rope = None if query_rope is None else with_all_heads(query_rope.detach(), head_mesh)
    teacher = [None if t is None else t.detach() for t in _like(query, query, keys.entries, query_rope, keys.rope)]
    learns = torch.is_grad_enabled() and any(operand.requires_grad for operand in selection.operands)
    term = primitives.dsa_kl_loss(
        *selection.operands,
        *teacher,
        selection.scored,
        *statistics,
        *context.documents.lengths,
        scale,
        keys.ratio,
        learns,
        from_indexer=from_indexer,
        token_weights=context.token_weights,
    )
    context.terms.add(term)


def _like(query: Tensor, *tensors: Tensor | None) -> list[Tensor | None]:
    """Under autocast, norms and rotations give wider results than projections do."""
    return [None if tensor is None else tensor.to(query.dtype) for tensor in tensors]
