"""Example calls of the gate, for `hmops check`, the compile checks and the shared suites."""

from dataclasses import replace
from typing import Any

from torch import Tensor

import hmops
from hmops.testing._records import Draw, Record


def gate(name: str, width: int | None, experts: int, top_k: int, vision: bool = False, **options: Any) -> Record:
    """With no `width`, routing alone."""

    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        scored = [draw(tokens, experts)] if width is None else [draw(tokens, width), draw(experts, width, scale=0.4)]
        biases = [draw(experts, scale=0.1, wide=True) for _ in range(1 + vision)]
        return *scored, *biases, *([draw.integers(2, tokens).bool()] if vision else [])

    def call(*tensors: Tensor) -> tuple[Tensor, ...]:
        function: Any = hmops.mega_gate_route if width is None else hmops.mega_gate
        images = {"vision_bias": tensors[-2], "image_mask": tensors[-1]} if vision else {}
        return function(*tensors[: -2 if vision else None], top_k=top_k, routed_scaling_factor=2.5, **images, **options)

    return Record(name, call, operands, 1 if width is None else 2)


def with_given_experts(name: str, width: int | None, experts: int, top_k: int, **options: Any) -> Record:
    """Some tokens name an expert twice."""

    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        return *gate(name, width, experts, top_k).operands(draw, tokens), draw.integers(experts, tokens, top_k)

    def call(*tensors: Tensor) -> tuple[Tensor, ...]:
        return gate(name, width, experts, top_k, expert_indices=tensors[-1], **options).call(*tensors[:-1])

    return Record(name, call, operands, 1 if width is None else 2)


def weights_only(record: Record) -> Record:
    """As a model calls it: the logits get no cotangent."""
    return replace(record, call=lambda *tensors: record.call(*tensors)[1:])


_AS_V3: dict[str, Any] = {"scoring_func": "sigmoid", "num_groups": 8, "top_k_groups": 4}
ODD = (
    gate("mega_gate", 12, 10, 3, vision=True),
    gate("mega_gate_route", None, 11, 4),
    gate("mega_gate-groups", 6, 15, 3, scoring_func="sigmoid", normalize=False, num_groups=5, top_k_groups=2),
    with_given_experts("mega_gate_route-given-softmax", None, 5, 3, scoring_func="softmax"),
)
VENDOR = (
    gate("mega_gate_route-top1-sigmoid", None, 11, 1, scoring_func="sigmoid"),
    gate("mega_gate_route-softmax", None, 11, 2, scoring_func="softmax"),
    gate("mega_gate_route-256-experts", None, 256, 6),
    gate("mega_gate_route-256-in-groups", None, 256, 8, **_AS_V3),
)
MODEL = (
    *(weights_only(gate(f"mega_gate-{e}-top{k}", 7168, e, k)) for e in (256, 384) for k in (8, 6, 1)),
    gate("mega_gate-256-vision", 4096, 256, 6, vision=True),
    gate("mega_gate_route-256-sigmoid", None, 256, 8, vision=True, scoring_func="sigmoid"),
    gate("mega_gate_route-64-softmax", None, 64, 8, scoring_func="softmax"),
    gate("mega_gate_route-32-softmax", None, 32, 2, vision=True, scoring_func="softmax"),
    weights_only(gate("mega_gate-256-in-groups", 7168, 256, 8, **_AS_V3)),
    gate("mega_gate_route-160-in-groups", None, 160, 6, scoring_func="softmax", num_groups=8, group_top_k=1),
    gate("mega_gate_route-most-groups", None, 512, 256, vision=True, num_groups=128, top_k_groups=64),
    with_given_experts("mega_gate_route-256-given", None, 256, 6),
    gate("mega_gate_route-largest", None, 2048, 512, vision=True),
)
