"""What `hmops bench` measures of this family. Each builder makes its tensors on the default device."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hmops.bench.case import BF16, Case, Workloads, same_call
from hmops.ops.gate import plain


def route(tokens: int = 8192, experts: int = 384, top_k: int = 6, **options: Any) -> Case:
    bias = 0.1 * torch.randn(experts)

    def run(lib: Any, logits: Tensor) -> Tensor:
        return lib.mega_gate_route(logits, bias, top_k=top_k, routed_scaling_factor=1.5, **options)[0]

    return same_call(plain, [torch.randn(tokens, experts)], run)


def gate(tokens: int = 2048, width: int = 5120, experts: int = 384, top_k: int = 6) -> Case:
    bias = 0.1 * torch.randn(experts)

    def run(lib: Any, hidden: Tensor, weight: Tensor) -> Tensor:
        return lib.mega_gate(hidden, weight, bias, top_k=top_k, routed_scaling_factor=1.5)[1]

    return same_call(plain, [torch.randn(tokens, width).to(BF16), (0.02 * torch.randn(experts, width)).to(BF16)], run)


route_groups = partial(route, experts=256, top_k=8, scoring_func="sigmoid", num_groups=8, top_k_groups=4)

WORKLOADS = Workloads(
    speed={"route": (route, 6), "route_groups": (route_groups, 8), "gate": (gate, 2.2)},
    also_compiled=["gate"],
    shapes={"route_256_top8": partial(route, experts=256, top_k=8), "gate_odd": partial(gate, 2047, 3001, 250, 8)},
    small=[route, gate],
    vmap={"gate": partial(gate, 64, 512, 64), "gate_short": partial(gate, 4, 128, 16, 2)},
    growth={"route": (route, 32768, 10), "gate": (gate, 2048, 10)},
    tangents={"route": (route, 6, 4.5)},
)
