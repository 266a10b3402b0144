"""Sizes under torch.export, whose program must serve every size that its `Dim`s allow and so can have no guard."""

from typing import Any

import torch
from torch import Tensor


def is_known(condition: bool) -> bool:
    """A condition on sizes. In an export it counts only if it holds for every allowed size."""
    if not torch.compiler.is_exporting():
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import statically_known_true  # an export has paid for this import

    return statically_known_true(condition)


def with_opaque_length(*tensors: Tensor) -> tuple[Tensor, ...]:
    """The same tensors [B, S, ...], with an S that the trace takes for data.

    torch's ops guard on whether a size such as S // r is 0 or 1, unless they cannot know.
    """
    length: Any = torch.full((), tensors[0].shape[1], dtype=torch.int64, device="cpu").item()
    torch._check(length >= 0)
    torch._check(length <= tensors[0].shape[1])
    return tuple(tensor.narrow(1, 0, length) for tensor in tensors)
