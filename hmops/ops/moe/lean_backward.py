"""An expert layer that saves only its input x and its first product z, and repeats no product.

For a slot of token t, with the expert's weights W1 and W2 and the routing weight w:

    z = x[t]·W1          a = swiglu(z)          out[t] = Σₖ w·(a·W2)
    u = d_out[t]·W2ᵀ     dw = ⟨u, a⟩            dz = swiglu′(z)·(w·u)
    dW2 = Σ (w·a)ᵀ·d_out[t]                     dW1 = Σ x[t]ᵀ·dz          dx[t] = Σₖ dz·W1ᵀ

Both passes are calls of other primitives, so they run on every backend. There are two Functions, so that z is the
output of one and the input of the other, and second derivatives flow through it.
"""

from typing import Any

import torch
from torch import Tensor

from hmops.core.dispatch import backends
from hmops.core.torch_glue.torch_internals import will_backward_reach
from hmops.ops.autocast import as_autocast
from hmops.ops.grouped_matmul import PackedWeight
from hmops.ops.grouped_matmul.packed_primitives import packed_op, transposed_op
from hmops.ops.grouped_matmul.primitives import matmul_op, matmul_vjp
from hmops.ops.moe.fusions import slot_gradients_op, spread_op
from hmops.ops.moe.primitives import permute_op, swiglu_op, unpermute_op

Packing = tuple[str, tuple[int, ...]] | None  # the codes' format and the block
_SIZES = 1  # as a group_list_type


def lean_experts(
    tokens: Tensor,
    expert_indices: Tensor,
    sizes: Tensor,
    routing_weights: Tensor,
    gate_up_weight: Tensor | PackedWeight,
    down_weight: Tensor | PackedWeight,
    limit: float | None,
) -> Tensor:
    """`sizes` counts each expert's slots."""
    backend = backends.forced.name
    z, order = _GateUp.apply(as_autocast(tokens), *_flat(gate_up_weight), expert_indices, sizes, backend)
    return _Down.apply(z, routing_weights, *_flat(down_weight), order, sizes, limit, backend)


def _flat(weight: Tensor | PackedWeight) -> tuple[Tensor, Tensor | None, Packing]:
    if not isinstance(weight, PackedWeight):
        return as_autocast(weight), None, None
    codes, scales, code_format, block = weight.bits()
    return codes, scales, (code_format, block)


class _Products:
    """The grouped products with one weight, plain or packed, on the forward's backend."""

    def __init__(self, weight: Tensor, scales: Tensor | None, packing: Packing, sizes: Tensor, backend: str) -> None:
        self.weight, self.sizes, self.backend = weight, sizes, backend
        self.bits = None if packing is None else (weight, scales, *packing)

    def bind(self, op: Any, *operands: Any) -> Any:
        return op.primitive(*operands, backend=self.backend)

    def forward(self, rows: Tensor) -> Tensor:
        if self.bits is None:
            return matmul_op(rows, self.weight, None, self.sizes, _SIZES)
        return packed_op(rows, *self.bits, None, self.sizes, _SIZES)

    def rows_gradient(self, d_product: Tensor) -> Tensor:
        if self.bits is None:
            return self.bind(matmul_op, d_product, self.weight.mT, None, self.sizes, _SIZES)
        return self.bind(transposed_op, d_product, *self.bits, self.sizes, _SIZES)

    def weight_gradient(self, d_product: Tensor, rows: Tensor) -> Tensor | None:
        return matmul_vjp(self.bind, ["weight"], d_product, rows, self.weight, None, self.sizes, _SIZES)[1]


def _asked_for(ctx: Any, count: int) -> list[bool]:
    """Of the first inputs. A pipeline may ask for dx now and for dW later."""
    needed = list(ctx.needs_input_grad[:count])
    if torch.compiler.is_compiling():
        return needed
    return [is_needed and will_backward_reach(ctx.next_functions[i][0]) for i, is_needed in enumerate(needed)]


def _sum_slots(d_rows: Tensor, order: Tensor, backend: str) -> Tensor:
    """The permutation's backward, which reads only the shape and dtype of its tokens."""
    like_tokens = d_rows.new_empty(()).expand(order.shape[0], d_rows.shape[1])
    return torch.ops.hmops.moe_token_permute_backward(
        d_rows, order.flatten(), like_tokens, order, [True], backend=backend
    )


class _GateUp(torch.autograd.Function):
    """z, sorted by expert, and each slot's row in it as [T, K]."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        scales: Tensor | None,
        packing: Packing,
        expert_indices: Tensor,
        sizes: Tensor,
        backend: str,
    ) -> tuple[Tensor, Tensor]:
        rows, order = permute_op(x, expert_indices)
        order, ctx.options = order.view_as(expert_indices), (packing, backend)
        ctx.save_for_backward(x if weight.requires_grad else None, weight, scales, order, sizes)
        ctx.mark_non_differentiable(order)
        if not torch.compiler.is_compiling():  # a compiler drops the order's zero cotangent by itself
            ctx.set_materialize_grads(False)
        return _Products(weight, scales, packing, sizes, backend).forward(rows), order

    @staticmethod
    def backward(ctx: Any, d_z: Tensor | None, _: Tensor | None) -> tuple[Tensor | None, ...]:
        if d_z is None:
            return (None,) * 7
        (x, weight, scales, order, sizes), (packing, backend) = ctx.saved_tensors, ctx.options
        products, (wants_x, wants_weight) = _Products(weight, scales, packing, sizes, backend), _asked_for(ctx, 2)
        d_x = d_weight = None
        if wants_x:
            d_x = _sum_slots(products.rows_gradient(d_z), order, backend)
        if wants_weight:
            d_weight = products.weight_gradient(d_z, spread_op(x, order, backend=backend))
        return d_x, d_weight, *[None] * 5


class _Down(torch.autograd.Function):
    """From z to the layer's output."""

    @staticmethod
    def forward(
        ctx: Any,
        z: Tensor,
        w: Tensor,
        weight: Tensor,
        scales: Tensor | None,
        packing: Packing,
        order: Tensor,
        sizes: Tensor,
        limit: float | None,
        backend: str,
    ) -> Tensor:
        ctx.options = packing, limit, backend
        ctx.save_for_backward(z, w, weight, scales, order, sizes)
        rows = _Products(weight, scales, packing, sizes, backend).forward(swiglu_op(z, limit))
        return unpermute_op(rows, order.flatten(), w)

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (z, w, weight, scales, order, sizes), (packing, limit, backend) = ctx.saved_tensors, ctx.options
        products = _Products(weight, scales, packing, sizes, backend)
        wants_z, wants_w, wants_weight = _asked_for(ctx, 3)
        d_rows = spread_op(d_out, order, backend=backend)
        u = products.rows_gradient(d_rows) if wants_z or wants_w else None
        wanted = [wants_z, wants_w, wants_weight]
        d_z, d_w, weighted = slot_gradients_op(z, u, w, order, limit, wanted, backend=backend)
        del u
        return d_z, d_w, products.weight_gradient(d_rows, weighted) if wants_weight else None, *[None] * 6
