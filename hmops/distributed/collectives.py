"""Collectives that autograd and torch.compile can follow. Each backward is the transpose of its forward.

A group is given by its name, which is all that a compiled graph can hold.
"""

from typing import Any

import torch
from torch import Tensor

from hmops.reference.precision import wide

_functional = torch.ops._c10d_functional


def all_gather(tensor: Tensor, group: str, ranks: int) -> Tensor:
    """Every rank's tensor, along a new first axis."""
    return _AllGather.apply(tensor, group, ranks)


def all_sum(tensor: Tensor, group: str) -> Tensor:
    return _AllSum.apply(tensor, group)


def sum_gradient(tensor: Tensor, group: str) -> Tensor:
    """The same tensor, which every rank holds and uses for its own part of one result."""
    return _SumGradient.apply(tensor, group)


def _gathered(tensor: Tensor, group: str, ranks: int) -> Tensor:
    return _functional.wait_tensor(_functional.all_gather_into_tensor(tensor[None].contiguous(), ranks, group))


def _summed(tensor: Tensor, group: str) -> Tensor:
    return _functional.wait_tensor(_functional.all_reduce(wide(tensor).contiguous(), "sum", group)).to(tensor.dtype)


class _AllGather(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: str, ranks: int) -> Tensor:
        ctx.group, ctx.ranks = group, ranks
        return _gathered(tensor, group, ranks)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None, None]:
        terms = wide(cotangent).contiguous()  # in 16 bits the sum would be rounded once for each rank
        total = _functional.wait_tensor(_functional.reduce_scatter_tensor(terms, "sum", ctx.ranks, ctx.group))
        return total[0].to(cotangent.dtype), None, None


class _AllSum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: str) -> Tensor:
        ctx.group = group
        return _summed(tensor, group)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, cotangent: Tensor) -> tuple[Tensor, None]:
        return _summed(cotangent, ctx.group), None


class _SumGradient(_AllSum):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, group: str) -> Tensor:
        ctx.group = group
        return tensor.view_as(tensor)


def check_same(tensors: dict[str, Tensor | None], group: str, ranks: int, device: torch.device) -> Tensor:
    """Raise on every rank unless all hold tensors of the same shapes, and integers of the same values.

    The host waits for the answer. Returns a zero, by which a compiled graph can make other work wait too.
    """
    given = [None if tensor is None else tensor.detach() for tensor in tensors.values()]
    return torch.ops.hmops._check_same(given, " ".join(tensors), group, ranks, device)


def _fingerprint(tensor: Tensor | None, device: torch.device) -> Tensor:
    """Its first two sizes, and a checksum that is free to wrap around."""
    numbers = torch.zeros(3, dtype=torch.int32, device=device)
    if tensor is None:
        return numbers - 1
    for axis, size in enumerate(tensor.shape[:2]):
        numbers[axis].fill_(size)
    if not tensor.is_floating_point():
        places = torch.arange(1, tensor.numel() + 1, dtype=torch.int32, device=tensor.device)
        numbers[2].copy_((tensor.flatten().int() * (places * places)).sum(dtype=torch.int32))
    return numbers


def _check_same(tensors: list[Tensor | None], names: str, group: str, ranks: int, device: torch.device) -> Tensor:
    ours = torch.stack([_fingerprint(tensor, device) for tensor in tensors])
    first, *others = _gathered(ours, group, ranks).tolist()
    for rank, fingerprints in enumerate(others, 1):
        for name, expected, found in zip(names.split(), first, fingerprints, strict=True):
            if found == expected:
                continue
            shapes = ["absent" if sizes[0] < 0 else str(sizes[:2]) for sizes in (expected, found)]
            difference = f"is {shapes[0]} on the mesh's rank 0 and {shapes[1]} on its rank {rank}"
            if shapes[0] == shapes[1]:
                difference = f"has other values on the mesh's rank {rank} than on its rank 0"
            raise ValueError(f"every rank of a context-parallel mesh must pass the same batch, but {name} {difference}")
    return ours.new_zeros(())


# An op of its own, so that compiled code raises the same error.
_library = torch.library.Library("hmops", "FRAGMENT")
_library.define(
    "_check_same(Tensor?[] tensors, str names, str group, int ranks, Device device) -> Tensor",
    tags=torch.Tag.cudagraph_unsafe,
)
_library.impl("_check_same", _check_same, "CompositeExplicitAutograd")
torch.library.register_fake(
    "hmops::_check_same", lambda tensors, names, group, ranks, device: torch.empty((), dtype=torch.int32, device=device)
)
