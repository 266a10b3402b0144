"""Sets of token rows."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from hmops.core.workers import shard_size
from hmops.diagnostics._format import Layout

_SHOWN_RUNS = 6


@dataclass(frozen=True)
class Rows:
    """Some of a tensor's token rows.

    Attributes:
        indices: Their positions, rising, among all the rows flattened.
        shape: The sizes of the axes across which rows are numbered.
        batch_dims: How many of those axes are vmap's.
    """

    indices: tuple[int, ...]
    shape: tuple[int, ...]
    batch_dims: int = 0

    def workers(self, num_workers: int) -> tuple[int, ...]:
        """Who owns these rows, when one kernel call's rows are sharded as in a `MegaGatePlan`."""
        tokens = math.prod(self.shape[self.batch_dims :])
        return tuple(sorted({row % tokens // shard_size(tokens, num_workers) for row in self.indices}))

    def __str__(self) -> str:
        text = f"{listed('row', self.indices)} of {math.prod(self.shape)}"
        if len(self.shape) < 2:
            return text
        first = "at" if len(self.indices) == 1 else "from"
        return f"{text} ({first} {list(unravel(self.indices[0], self.shape))} of {list(self.shape)})"


def marked_rows(marks: Tensor, layout: Layout, batch_dims: int) -> Rows | None:
    """The rows in which a bool tensor has a mark, if any."""
    indices = by_row(marks, layout.row_axes).any(1).nonzero().flatten().tolist() if layout.row_axes else []
    return Rows(tuple(indices), layout.row_shape, batch_dims) if indices else None


def by_row(tensor: Tensor, row_axes: Sequence[int]) -> Tensor:
    """[rows, everything else]."""
    moved = tensor.movedim(tuple(row_axes), tuple(range(len(row_axes))))
    return moved.reshape(math.prod(moved.shape[: len(row_axes)]), math.prod(moved.shape[len(row_axes) :]))


def across_rows(per_row: Tensor, shape: Sequence[int], row_axes: Sequence[int]) -> Tensor:
    """One value a row, shaped to broadcast against the whole tensor."""
    return per_row.reshape([size if axis in row_axes else 1 for axis, size in enumerate(shape)])


def padding_mask(layout: Layout, device: torch.device) -> Tensor:
    padded = torch.zeros(math.prod(layout.row_shape), dtype=torch.bool)
    for start, stop in layout.padding:
        padded[start:stop] = True
    return across_rows(padded, layout.shape, layout.row_axes).to(device)


def runs(indices: Sequence[int]) -> tuple[tuple[int, int], ...]:
    """Rising integers as [start, stop) pairs."""
    groups = (list(group) for _, group in itertools.groupby(enumerate(indices), lambda pair: pair[1] - pair[0]))
    return tuple((group[0][1], group[-1][1] + 1) for group in groups)


def listed(noun: str, indices: Sequence[int]) -> str:
    spans = [str(start) if stop == start + 1 else f"{start}-{stop - 1}" for start, stop in runs(indices)]
    rest = f", ... ({len(indices)} in all)" if len(spans) > _SHOWN_RUNS else ""
    return f"{noun}{'s' * (len(indices) != 1)} {', '.join(spans[:_SHOWN_RUNS])}{rest}"


def unravel(position: int, shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(position // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape))
