"""From a public function's [B, S, ...] to a primitive's rows, each of which packs documents of its own."""

import math
from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import FLOATS, check_dtype, check_shape, check_tensor, holds, is_dtensor
from hmops.ops.index_lists import as_index_tensor
from hmops.ops.token_rows import for_each_row
from hmops.reference.sizes import larger


def _reshapable(tensor: Any, batch: int, axes: int) -> Tensor:
    """A DTensor can regroup its first `axes` axes only if each shard holds as many whole batch rows."""
    if not is_dtensor(tensor):
        return tensor
    from torch.distributed.tensor import Replicate

    shards = math.prod(tensor.device_mesh.size(i) for i, lying in enumerate(tensor.placements) if lying.is_shard(0))
    gathered = range(0 if batch % shards else 1, axes)
    placements = [Replicate() if any(map(lying.is_shard, gathered)) else lying for lying in tensor.placements]
    return tensor.redistribute(placements=placements)


def merged(tensor: Tensor) -> Tensor:
    """[B, S, ...] as [B·S, ...]."""
    tensor = _reshapable(tensor, tensor.shape[0], 2)
    if torch.compiler.is_exporting() and not is_dtensor(tensor):
        # Merging only two symbolic axes gives a stride that torch cannot simplify, and on which a later view guards.
        return tensor.flatten().view(tensor.shape[0] * tensor.shape[1], *tensor.shape[2:])
    return tensor.flatten(0, 1)


def _batched(tensor: Tensor, batch: int, length: int) -> Tensor:
    return _reshapable(tensor, batch, 1).view(batch, length, *tensor.shape[1:])


def unmerged(name: str, tensor: Tensor, batch: int) -> Tensor:
    """[B·S, ...] as [B, S, ...]."""
    length = tensor.shape[0] // larger(batch, 1)
    if not holds(batch * length == tensor.shape[0]):
        raise ValueError(f"{name} has {tensor.shape[0]} rows, expected as many for each of the {batch} batch rows")
    return _batched(tensor, batch, length)


class BatchLayout:
    """Lengths run through all batch rows, which are then merged into one. Without them each stays a row.

    Shapes are checked here, since merging would hide a mismatch. An operand that is None stays None.
    """

    def __init__(self, op: str, name: str, first: Tensor, axes: tuple[str, ...], lengths: dict[str, Any]) -> None:
        check_tensor(op, name, first)
        check_shape(f"{op}: {name}", first, "B", "S", *axes)
        self.op, self.batch, self.length = op, first.shape[0], first.shape[1]
        self.tokens = self.batch * self.length
        self.ends = [None if ends is None else as_index_tensor(op, key, ends) for key, ends in lengths.items()]
        self.merges = any(ends is not None for ends in self.ends)
        self.first = merged(first) if self.merges else first

    def _check(self, name: str, tensor: Tensor, *axes: Any) -> None:
        check_tensor(self.op, name, tensor)
        check_shape(f"{self.op}: {name}", tensor, *axes)

    def _placed(self, name: str, tensor: Tensor | None, *axes: Any) -> Tensor | None:
        if tensor is None:
            return None
        self._check(name, tensor, *axes)
        return merged(tensor) if self.merges else tensor

    def queries(self, name: str, tensor: Tensor | None, *axes: Any) -> Tensor | None:
        return self._placed(name, tensor, self.batch, self.length, *axes)

    def keys(self, name: str, tensor: Tensor | None, *axes: Any) -> Tensor | None:
        return self._placed(name, tensor, self.batch, "rows", *axes)

    def per_token(self, name: str, tensor: Tensor | None, *axes: Any) -> Tensor | None:
        """An operand that comes as [B·S, ...]."""
        if tensor is None:
            return None
        self._check(name, tensor, self.tokens, *axes)
        return tensor if self.merges else _batched(tensor, self.batch, self.length)

    def parameter(self, name: str, tensor: Tensor | None, *axes: Any) -> Tensor | None:
        if tensor is None:
            return None
        self._check(name, tensor, *axes)
        check_dtype(f"{self.op}: {name}", tensor, *FLOATS)
        return for_each_row(tensor, () if self.merges else (self.batch,), self.first.dtype)

    def merged(self, result: Tensor) -> Tensor:
        return result if self.merges else merged(result)

    def batched(self, result: Tensor, length: int) -> Tensor:
        return _batched(result, self.batch, length) if self.merges else result
