"""Cutting the rows of a batch into one span of columns for each rank, and putting the spans together again."""

from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from hmops.distributed.collectives import all_gather, all_sum, check_same
from hmops.reference.sizes import larger, smaller

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


def check_mesh(name: str, mesh: Any) -> None:
    from torch.distributed.device_mesh import DeviceMesh

    if not isinstance(mesh, DeviceMesh):
        raise TypeError(f"{name} is a {type(mesh).__name__}, expected a DeviceMesh")
    if mesh.ndim != 1:
        raise ValueError(f'{name} has {mesh.ndim} dimensions, expected one, such as mesh["cp"]')


def check_same_batch(mesh: "DeviceMesh", device: torch.device, **batch: Tensor | None) -> Tensor:
    """Raise on every rank unless all were given this batch. Spans of different widths would hang a collective."""
    return check_same(batch, mesh.get_group().group_name, mesh.size(), device)


class Cut:
    """This rank's columns of rows of `length`. Every span has the same width, so the last ones may end in filler."""

    def __init__(self, mesh: "DeviceMesh", length: int, agreement: Tensor | None = None) -> None:
        self.group, self.ranks, self.length = mesh.get_group().group_name, mesh.size(), length
        self.width = (length + self.ranks - 1) // self.ranks
        self.rank = mesh.get_local_rank()
        self.start = self.rank * self.width
        self._agreement = agreement

    @property
    def filler(self) -> int:
        """How many of the span's columns lie beyond the rows' end."""
        return smaller(larger(self.start + self.width - self.length, 0), self.width)

    def cut(self, whole: Tensor, fill: float = 0, dim: int = 1) -> Tensor:
        """The span of `whole` [B, S, ...], with `fill` as filler."""
        span = whole.narrow(dim, smaller(self.start, self.length), self.width - self.filler)
        return F.pad(span, (0, 0) * (whole.ndim - 1 - dim % whole.ndim) + (0, self.filler), value=fill)

    def trim(self, span: Tensor) -> Tensor:
        """`span` [B, width, ...] without its filler."""
        return span[:, : self.width - self.filler]

    def gather(self, span: Tensor) -> Tensor:
        """The whole rows [B, S, ...] of which each rank has a `span`."""
        return self._side_by_side(span)[:, : self.length]

    def sum(self, part: Tensor) -> Tensor:
        """The sum of the ranks' parts of a loss. Its gradients, averaged over the ranks, are those of one process."""
        return all_sum(part, self.group)

    def _side_by_side(self, part: Tensor) -> Tensor:
        """[B, ranks·rows, ...] from each rank's [B, rows, ...]."""
        if self._agreement is not None and torch.compiler.is_compiling():
            part = part + self._agreement  # zero, but it keeps the check in the graph, and before this
        return all_gather(part, self.group, self.ranks).transpose(0, 1).flatten(1, 2)
