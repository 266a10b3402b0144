"""What `hmops bench` measures of this family. Each builder makes its tensors on the default device."""

from functools import partial

import torch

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


WORKLOADS = Workloads(small=[permute, unpermute, swiglu], vmap={"unpermute": partial(unpermute, 64, 512)})
