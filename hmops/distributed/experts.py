"""A layer of experts over a mesh: tokens travel to the ranks that hold their experts, and back."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

from hmops.core.checks import check_shape
from hmops.core.torch_glue.compile_cache import key_by_rank
from hmops.ops.moe import moe_token_permute, moe_token_unpermute
from hmops.ops.moe.experts import moe_experts
from hmops.ops.slots import count_slots, slot_weights
from hmops.reference.precision import wide

_key_by_rank_while_tracing = torch.compiler.assume_constant_result(key_by_rank)


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, sent: list[int], received: list[int], group: dist.ProcessGroup) -> Tensor:
        ctx.way_back = received, sent, group
        result = rows.new_empty(sum(received), *rows.shape[1:])
        dist.all_to_all_single(result, rows.contiguous(), received, sent, group)
        return result

    @staticmethod
    def backward(ctx: Any, d_rows: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(d_rows, *ctx.way_back), None, None, None


class _ScaleGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, scale: float) -> Tensor:
        ctx.scale = scale
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, d_weight: Tensor) -> tuple[Tensor, None]:
        return d_weight * ctx.scale, None


class _Anchored(torch.autograd.Function):
    """`value`, which backward then visits on its way to `anchors`, though it gives them nothing."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *anchors: Tensor) -> Tensor:
        return value.view_as(value)

    @staticmethod
    def backward(ctx: Any, d_value: Tensor) -> tuple[Tensor | None, ...]:
        return d_value, *[None] * (len(ctx.needs_input_grad) - 1)


def _alike_on_all_ranks(value: Tensor, needs_gradient: list[int], weights: list[Tensor]) -> Tensor:
    """`value`, needing a gradient on every rank if it does on any, so that all run the same collectives in backward.

    It leads to the weights too, or a backward that asks only for the parameters would skip it on some ranks.
    """
    if not any(needs_gradient):
        return value
    return _Anchored.apply(value, value.new_empty(0).requires_grad_(), *weights)


def _refuse_backward(_: Tensor) -> None:
    raise RuntimeError("GroupedExperts: another rank ran forward under no_grad, expected all ranks to run backward")


@torch.compiler.disable  # how many rows arrive is known only after a collective
def _exchange(
    rows: Tensor, counts: Tensor, probs: Tensor, weights: list[Tensor], limit: float | None, mesh: DeviceMesh
) -> Tensor:
    """Run `rows`, sorted with `counts[e]` for expert e, through experts that lie in equal blocks on `mesh`.

    `probs` [rows, 1] go along and scale the results there, so that their gradient needs no result to be saved.
    """
    group, ranks = mesh.get_group(), mesh.size()
    # With its counts, each rank tells the others what it will need in backward.
    needs = [torch.is_grad_enabled(), rows.requires_grad, any(w.requires_grad for w in weights), probs.requires_grad]
    counts = counts.view(ranks, -1)
    outgoing = torch.cat([counts, counts.new_tensor(needs).expand(ranks, -1)], -1)
    incoming = torch.empty_like(outgoing)
    dist.all_to_all_single(incoming, outgoing, group=group)
    arriving, their_needs = incoming.split([counts.shape[1], len(needs)], -1)
    summary = torch.cat([torch.stack([counts, arriving]).sum(-1), their_needs.T]).tolist()  # the one host sync
    sent, received, records, for_rows, for_weights, for_probs = summary

    # Rows arrive by sender and then by expert. Each is here a token with one slot.
    experts = torch.arange(counts.shape[1], device=counts.device).repeat(ranks)
    expert_of_row = experts.repeat_interleave(arriving.flatten(), output_size=sum(received))
    dropped = len(rows) - sum(sent)  # they are sorted last, and stay here
    rows, probs = (rows[: sum(sent)], probs[: sum(sent)]) if dropped else (rows, probs)
    rows = _AllToAll.apply(_alike_on_all_ranks(rows, for_rows, weights), sent, received, group)
    probs = _AllToAll.apply(_alike_on_all_ranks(probs, for_probs, weights), sent, received, group)
    rows = moe_experts(rows, expert_of_row.unsqueeze(-1), probs, weights[0].mT, weights[1].mT, limit=limit)
    rows = _AllToAll.apply(_alike_on_all_ranks(rows, for_weights, weights), received, sent, group)
    if rows.requires_grad and not all(records):
        rows.register_hook(_refuse_backward)
    return F.pad(rows, (0, 0, 0, dropped)) if dropped else rows


def _expert_parallel(
    tokens: Tensor, indices: Tensor, probs: Tensor, weights: list[Any], limit: float | None, gradient_scale: float
) -> Tensor:
    local = [weight.to_local() for weight in weights]
    if gradient_scale != 1:
        local = [_ScaleGradient.apply(weight, gradient_scale) for weight in local]
    rows, order = moe_token_permute(tokens, indices)
    counts = count_slots(indices, weights[0].shape[0])
    row_probs, _ = moe_token_permute(wide(probs).flatten().unsqueeze(-1), order.unsqueeze(-1))
    rows = _exchange(rows, counts, row_probs, local, limit, weights[0].device_mesh)
    return moe_token_unpermute(rows, order, slot_weights(torch.ones_like(probs), indices, len(counts)))


def distributed_experts(
    hidden_states: Tensor,
    expert_indices: Tensor,
    routing_weights: Tensor,
    weights: list[Any],
    limit: float | None,
    average_gradients: bool,
) -> Tensor:
    """GroupedExperts' forward when its `weights`, gate_up_proj and down_proj, are DTensors."""
    mesh = weights[0].device_mesh
    check_shape("GroupedExperts: hidden_states", hidden_states, ..., weights[0].shape[-1])
    tokens = hidden_states.unsqueeze(0) if hidden_states.ndim == 1 else hidden_states.flatten(0, -2)
    check_shape("GroupedExperts: expert_indices", expert_indices, tokens.shape[0], "K")
    check_shape("GroupedExperts: routing_weights", routing_weights, *expert_indices.shape)
    inputs: list[Any] = [tokens, expert_indices, routing_weights]
    by_expert = all(weight.placements == (Shard(0),) and len(weight) % mesh.size() == 0 for weight in weights)

    if by_expert and not any(isinstance(value, DTensor) for value in inputs):
        scale = 1 / mesh.size() if average_gradients else 1
        return _expert_parallel(tokens, expert_indices, routing_weights, weights, limit, scale).view_as(hidden_states)
    if not all(isinstance(value, DTensor) and value.device_mesh == mesh for value in inputs):
        raise TypeError(
            f"GroupedExperts: the weights are DTensors on {mesh}, expected all three inputs to be too. "
            "After shard(), all three may be plain instead."
        )

    if torch.compiler.is_compiling():
        _key_by_rank_while_tracing()
    # DTensors describe one model with one loss, so nothing is averaged.
    by_token = [p if getattr(p, "dim", None) == 0 else Shard(0) for p in inputs[0].placements]
    x, indices, probs = (value.redistribute(mesh, by_token).to_local() for value in inputs)
    if by_expert:
        y = _expert_parallel(x, indices, probs, weights, limit, 1)
    else:
        everywhere, summed = [Replicate()] * mesh.ndim, [Partial()] * mesh.ndim
        gate_up, down = (weight.redistribute(mesh, everywhere).to_local(grad_placements=summed) for weight in weights)
        y = moe_experts(x, indices, probs, gate_up.mT, down.mT, limit=limit)
    result = DTensor.from_local(y, mesh, by_token, shape=tokens.shape, stride=(tokens.shape[1], 1))
    as_given = [Replicate() if p.is_partial() else p for p in inputs[0].placements]
    return result.redistribute(mesh, as_given).view(hidden_states.shape)
