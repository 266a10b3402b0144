"""What `hmops bench` measures of this family. Each builder makes its tensors on the default device."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from hmops.bench.case import BF16, Case, Workloads, same_call
from hmops.ops.moe import plain


def permute(tokens: int) -> Case:
    experts = torch.randint(384, (tokens, 6))
    return same_call(plain, [torch.randn(tokens, 4096).to(BF16)], lambda lib, x: lib.moe_token_permute(x, experts)[0])


def unpermute(tokens: int, width: int = 4096) -> Case:
    rows = torch.randperm(6 * tokens).int()
    inputs = [torch.randn(6 * tokens, width).to(BF16), torch.rand(tokens, 6)]
    return same_call(plain, inputs, lambda lib, x, probs: lib.moe_token_unpermute(x, rows, probs), per_token=2)


def swiglu(tokens: int) -> Case:
    return same_call(plain, [torch.randn(tokens, 4096).to(BF16)], lambda lib, x: lib.swiglu(x))


def experts(tokens: int = 1024) -> Case:
    """Top 6 of 32 experts, whose weights lie as in a checkpoint."""
    probs, indices = torch.randn(tokens, 32).softmax(-1).topk(6)
    weights = [(0.03 * torch.randn(32, 1024, columns)).to(BF16) for columns in (1024, 512)]

    def run(lib: Any, x: Tensor, probs: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        return lib.moe_experts(x, indices, probs, gate_up.mT, down.mT)

    case = same_call(plain, [torch.randn(tokens, 1024).to(BF16), probs, *weights], run, per_token=2)
    case.compiles = False  # the split depends on the data
    return case


WORKLOADS = Workloads(
    speed={"experts": (experts, 2.5)},
    small=[permute, unpermute, swiglu],
    vmap={"unpermute": partial(unpermute, 64, 512)},
)
