"""One record for each form of each op. It drives the transform suite, the backend suite and `hmops check`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hmops
from hmops.reference.precision import wide_dtype


class Draw:
    """Seeded operands. Every dtype and device gets the same numbers, up to rounding."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str, seed: int) -> None:
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator().manual_seed(seed)

    def __call__(self, *shape: int, scale: float = 1.0, wide: bool = False) -> Tensor:
        values = scale * torch.randn(shape, dtype=torch.float64, generator=self.generator)
        return values.to(wide_dtype(self.dtype) if wide else self.dtype).to(self.device)

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator).to(self.device)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator).int().to(self.device)

    def ends(self, count: int, total: int) -> Tensor:
        """Running ends that repeat one, and stop short of `total`."""
        ends = self.integers(total - 1, count - 2).sort().values
        return torch.cat([ends[:1], ends, ends.new_full((1,), total - 1)])


@dataclass(frozen=True)
class Record:
    """`call(*args)` takes only tensors and returns a tuple. Its first `differentiable` arguments get gradients."""

    name: str
    call: Callable[..., tuple[Tensor, ...]]
    operands: Callable[[Draw, int], tuple[Tensor, ...]]
    differentiable: int

    def args(
        self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu", tokens: int = 7, seed: int = 0
    ) -> tuple[Tensor, ...]:
        return self.operands(Draw(dtype, device, seed), tokens)


def _gate(hidden: Tensor, weight: Tensor, bias: Tensor, vision_bias: Tensor, mask: Tensor) -> tuple[Tensor, ...]:
    return hmops.mega_gate(
        hidden, weight, bias, vision_bias=vision_bias, image_mask=mask, top_k=3, routed_scaling_factor=1.5
    )


def _gate_operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
    biases = draw(10, scale=0.1, wide=True), draw(10, scale=0.1, wide=True)
    return draw(tokens, 12), draw(10, 12, scale=0.4), *biases, draw.integers(2, tokens).bool()


def _route(name: str, **options: Any) -> Record:
    call = partial(hmops.mega_gate_route, routed_scaling_factor=2.5, **options)
    return Record(name, call, lambda draw, tokens: (draw(tokens, 11), draw(11, scale=0.1, wide=True)), 1)


def _projection_operands(draw: Draw, tokens: int, rows: int, branches: int) -> tuple[Tensor, ...]:
    parameters = draw(rows, 15, scale=0.3, wide=True), draw(branches, wide=True), draw(rows, wide=True)
    return draw(tokens, 15), *parameters, draw(15, wide=True)


def _dsa_operands(draw: Draw, *tokens: int) -> tuple[Tensor, ...]:
    indexer = draw(*tokens, 3, 6), draw(*tokens, 1, 6), draw(*tokens, 3, scale=0.3, wide=True)
    return *indexer, draw(*tokens, 4, 5), draw(*tokens, 2, 5), draw(*tokens, 4, 2), draw(*tokens, 1, 2)


def _dsa_loss(layout: str, *tensors: Tensor) -> tuple[Tensor]:
    index_query, index_key, head_weights, query, key, query_rope, key_rope, lengths = tensors
    loss = hmops.dsa_dense_indexer_kl_loss(
        *(index_query, index_key, head_weights, query, key, None, None, None),
        scale=0.4,
        query_rope=query_rope,
        key_rope=key_rope,
        query_lengths=lengths,
        key_lengths=lengths,
        layout=layout,
        loss_coefficient=0.7,
    )
    return (loss,)


def _experts_operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
    weights = draw(4, 6, 10, scale=0.4), draw(4, 5, 6, scale=0.4)
    return draw(tokens, 6), draw(tokens, 2, wide=True), *weights, draw.integers(4, tokens, 2)


RECORDS = (
    Record("mega_gate", _gate, _gate_operands, 2),
    _route("mega_gate_route", top_k=4),
    _route("mega_gate_route-top1-sigmoid", top_k=1, scoring_func="sigmoid"),
    _route("mega_gate_route-softmax", top_k=2, scoring_func="softmax"),
    Record(
        "grouped_matmul",
        lambda x, weight, bias, ends: (hmops.grouped_matmul(x, weight, bias, ends),),
        lambda draw, tokens: (draw(tokens, 6), draw(4, 6, 5), draw(4, 5, wide=True), draw.ends(4, tokens)),
        3,
    ),
    Record(
        "grouped_matmul-type2",
        lambda x, weight, sizes: (hmops.grouped_matmul(x, weight, None, sizes, 2, 1),),
        lambda draw, tokens: (draw(6, tokens), draw(tokens, 5), draw.ends(5, tokens).diff()),
        2,
    ),
    Record(
        "mhc_pre",
        lambda x, phi, alpha, beta, gamma: hmops.mhc_pre(x, phi, alpha, beta, 3, sinkhorn_iters=2, gamma=gamma),
        partial(_projection_operands, rows=15, branches=3),
        5,
    ),
    Record("sinkhorn", lambda logits: (hmops.sinkhorn(logits, 3),), lambda draw, tokens: (draw(tokens, 4, 4),), 1),
    Record(
        "mhc_post",
        lambda x, residual, h_post, h_res: (hmops.mhc_post(x, residual, h_post, h_res, 3),),
        lambda draw, tokens: (
            draw(tokens, 5),
            draw(tokens, 15),
            draw(tokens, 3, wide=True),
            draw(tokens, 3, 3, wide=True),
        ),
        4,
    ),
    Record(
        "mhc_head",
        lambda x, phi, alpha, beta, gamma: (hmops.mhc_head(x, phi, alpha, beta, 3, gamma=gamma),),
        partial(_projection_operands, rows=3, branches=1),
        5,
    ),
    Record(
        "dsa_dense_indexer_lse",
        lambda q, k, w, ends: hmops.dsa_dense_indexer_lse(q, k, w, query_lengths=ends, key_lengths=ends),
        lambda draw, tokens: (*_dsa_operands(draw, tokens)[:3], draw.ends(3, tokens)),
        0,
    ),
    Record(
        "dsa_dense_indexer_kl_loss",
        partial(_dsa_loss, "TND"),
        lambda draw, tokens: (*_dsa_operands(draw, tokens), draw.ends(3, tokens)),
        3,
    ),
    Record(
        "dsa_dense_indexer_kl_loss-bsnd",
        partial(_dsa_loss, "BSND"),
        lambda draw, tokens: (*_dsa_operands(draw, 2, tokens), draw.integers(tokens - 2, 2) + 3),
        3,
    ),
    Record(
        "moe_token_permute",
        hmops.moe_token_permute,
        lambda draw, tokens: (draw(tokens, 5), draw.integers(4, tokens, 3)),
        1,
    ),
    Record(
        "moe_token_unpermute",
        lambda permuted, probs, order: (hmops.moe_token_unpermute(permuted, order, probs),),
        lambda draw, tokens: (draw(2 * tokens, 5), draw(tokens, 2, wide=True), draw.permutation(2 * tokens)),
        2,
    ),
    Record("swiglu", lambda x: (hmops.swiglu(x, limit=1.1),), lambda draw, tokens: (draw(tokens, 10),), 1),
    Record(
        "moe_experts",
        lambda x, probs, gate_up, down, indices: (hmops.moe_experts(x, indices, probs, gate_up, down),),
        _experts_operands,
        4,
    ),
)
