"""The indexer's loss where each head of the attention has keys of its own. `dsa_kl_loss` needs them shared."""

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from hmops.core.torch_glue.torch_internals import under_torch_func
from hmops.integrations.transformers.context import Context
from hmops.integrations.transformers.parts.attention import Selection
from hmops.reference.dsa.losses import scale_gradients
from hmops.reference.dsa.slots import Chunk, Slots
from hmops.reference.dsa.sparse_loss import Teacher, divergence


def add_divergence_by_head(
    context: Context, selection: Selection | None, query: Tensor, key: Tensor, statistics: list[Tensor], scale: float
) -> None:
    """As `add_divergence`, for a query and a key [B, tokens, N, D] and statistics [B, S, N], all in front order."""
    if context.terms is None or selection is None:
        return
    maximum, total = statistics
    teacher = _TeacherByHead(query.detach(), key.detach().flatten(2).unsqueeze(2), maximum, total, scale)
    operands = selection.operands
    slots = Slots(*operands[:2], selection.scored, *context.documents.lengths, ratio=1)
    arguments = *operands, teacher, slots, context.token_weights
    with torch.autocast(query.device.type, enabled=False):
        is_traced = under_torch_func() or torch.compiler.is_compiling()
        if is_traced or not any(operand.requires_grad for operand in operands):
            context.terms.add(divergence(*arguments, keep_gradients=False)[0])
        else:
            context.terms.add(_Divergence.apply(*arguments))


class _TeacherByHead(Teacher):
    """A row of its bank holds all heads' keys."""

    def logits(self, chunk: Chunk) -> Tensor:
        keys = chunk.gather(self.bank).unflatten(-1, self.queries.shape[1:])
        return self.scale * torch.einsum("qnd,qknd->qnk", chunk.rows(self.queries), keys)


class _Divergence(torch.autograd.Function):
    """Like the op, it makes the gradients in its one pass over the teacher, and saves nothing else."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Tensor:
        kl, *gradients = partial(divergence, keep_gradients=True)(*arguments)
        ctx.save_for_backward(*gradients)
        return kl

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_kl: Tensor) -> tuple[Tensor | None, ...]:
        return *scale_gradients(d_kl, *ctx.saved_tensors), None, None, None
