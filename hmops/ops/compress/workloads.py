"""What `hmops bench` measures of this family."""

import torch

from hmops.bench.case import BF16, Case, Workloads, same_call
from hmops.ops.compress import plain


def compress(tokens: int = 8192) -> Case:
    inputs = [torch.randn(1, tokens, 512).to(BF16), torch.randn(1, tokens, 512).to(BF16), torch.randn(128, 512)]
    return same_call(plain, inputs, lambda library, *tensors: library.dsa_compress(*tensors, None)[0], per_token=2)


WORKLOADS = Workloads(shapes={"compress": compress})
