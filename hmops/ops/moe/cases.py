"""Example calls of the ops around the experts, for `hmops check`, the compile checks and the shared suites."""

from torch import Tensor

import hmops
from hmops.testing._records import Draw, Record


def permute(name: str, width: int, top_k: int) -> Record:
    return Record(
        name, hmops.moe_token_permute, lambda draw, tokens: (draw(tokens, width), draw.integers(4, tokens, top_k)), 1
    )


def unpermute(name: str, width: int, top_k: int) -> Record:
    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        return draw(top_k * tokens, width), draw(tokens, top_k, wide=True), draw.permutation(top_k * tokens)

    return Record(name, lambda rows, probs, order: (hmops.moe_token_unpermute(rows, order, probs),), operands, 2)


def swiglu(name: str, width: int, limit: float | None, scale: float = 1.0) -> Record:
    return Record(
        name, lambda x: (hmops.swiglu(x, limit=limit),), lambda draw, tokens: (draw(tokens, width, scale=scale),), 1
    )


def experts(name: str, width: int, inner: int, count: int, top_k: int, limit: float | None = None) -> Record:
    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        weights = draw(count, width, 2 * inner, scale=0.4), draw(count, inner, width, scale=0.4)
        return draw(tokens, width), draw(tokens, top_k, wide=True), *weights, draw.integers(count, tokens, top_k)

    def call(x: Tensor, probs: Tensor, gate_up: Tensor, down: Tensor, indices: Tensor) -> tuple[Tensor]:
        return (hmops.moe_experts(x, indices, probs, gate_up, down, limit=limit),)

    return Record(name, call, operands, 4, follows_autocast=True)


ODD = (
    permute("moe_token_permute", 5, 3),
    unpermute("moe_token_unpermute", 5, 2),
    swiglu("swiglu", 10, 1.1),
    experts("moe_experts", 6, 5, 4, 2),
)
VENDOR = swiglu("swiglu-no-limit", 256, None), swiglu("swiglu-limit-10", 256, 10.0, scale=8)
MODEL = (
    permute("moe_token_permute-4096", 4096, 8),
    unpermute("moe_token_unpermute-2048", 2048, 8),
    permute("moe_token_permute-top1", 4096, 1),
    unpermute("moe_token_unpermute-top1", 2048, 1),
    swiglu("swiglu-4096", 4096, 10.0),
    experts("moe_experts-4096", 4096, 2048, 32, 6, 10.0),
)
