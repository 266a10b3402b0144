"""What `hmops bench` measures of this family. Each builder makes its tensors on the default device."""

from functools import partial

import torch

from hmops.bench.case import Case, Workloads, same_call
from hmops.ops.log_probs import plain


def log_probs(tokens: int = 1024, width: int = 256, vocabulary: int = 129280) -> Case:
    targets = torch.randint(vocabulary, (tokens,))
    inputs = [torch.randn(tokens, width), 0.05 * torch.randn(vocabulary, width)]
    return same_call(plain, inputs, lambda lib, hidden, weight: lib.linear_log_probs(hidden, weight, targets))


WORKLOADS = Workloads(
    speed={"log_probs": (log_probs, 1.2)},
    peak={"log_probs": (partial(log_probs, width=64), 4096, 256)},  # the logits alone would take 2 GiB
)
