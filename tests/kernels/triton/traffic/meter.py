"""Counting one call, forward and backward."""

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import hmops
from hmops.core.dispatch.execution import forget_plans
from hmops.kernels import triton as backend
from hmops.kernels.triton import chips, launch
from tests.kernels.triton.traffic.cases import Call


class Counts(NamedTuple):
    """`bytes` is a ratio: to reading each input and cotangent of a pass once, and writing each of its results once."""

    launches: int
    bytes: float


def tensors(*values: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, Tensor)]


def extent(*values: Tensor) -> int:
    """A view counts its own elements, and a broadcast axis once."""
    return sum(
        t.element_size() * math.prod(n for n, step in zip(t.shape, t.stride(), strict=True) if step) for t in values
    )


def storage_identity(storage: torch.UntypedStorage) -> int:
    return storage._cdata


def home(tensor: Tensor) -> int:
    return storage_identity(tensor.untyped_storage())


class Meter(TorchDispatchMode):
    """Counts the launches of Triton's kernels and of torch's, and the bytes of the tensors that they are given.

    Each launch of a loop over bands is given the whole operand. So a tensor counts once for each argument of a kernel,
    unless it is scratch that kernels take in turns.
    """

    def __init__(self) -> None:
        super().__init__()
        self.launches = self.moved = 0
        self.uses: dict[int, set[Any]] = {}
        self.scratch: dict[int, Any] = {}  # what was allocated empty here, and the kernel that had it last

    def submit(self, kernel: Any, grid: Any, device: Any, arguments: dict[str, Any]) -> None:
        self.launches += 1
        for name, value in arguments.items():
            for tensor in tensors(value):
                key, use = home(tensor), (kernel.fn, name, tensor.storage_offset(), tensor.shape)
                again = use in self.uses.setdefault(key, set()) and self.scratch.get(key, kernel.fn) is kernel.fn
                self.moved += 0 if again else extent(tensor)
                self.uses[key].add(use)
                self.scratch |= {key: kernel.fn} if key in self.scratch else {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.namespace == "hmops":
            with self:  # its real kernel, where a meta tensor would stop at the shape rule
                return op.redispatch(torch.DispatchKeySet(torch.DispatchKey.CPU), *args, **kwargs or {})
        result, name = op(*args, **kwargs or {}), op.overloadpacket.__name__
        fresh = [t for t in tensors(result) if home(t) not in map(home, tensors(args, kwargs))]
        for tensor in fresh:
            self.scratch |= {home(tensor): None} if "empty" in name else {}
            for table in (self.uses, self.scratch):
                weakref.finalize(tensor.untyped_storage(), table.pop, home(tensor), None)
        moves = "empty" not in name and (fresh or op._schema.is_mutable) and torch.Tag.inplace_view not in op.tags
        unread = name.startswith("new_") or name.endswith("_like") or name in ("copy_", "zero_", "fill_")
        if moves and (size := extent(*tensors(args)[unread:], *tensors(result))):
            self.launches, self.moved = self.launches + 1, self.moved + size
        return result


@contextmanager
def metered(chip: chips.Chip) -> Iterator[Meter]:
    meter, library = Meter(), torch.library.Library("hmops", "IMPL")
    fused = torch.library.get_kernel("hmops::mhc_pre_passthrough", "AutogradCUDA")  # meta would add d_residual apart
    library.impl("mhc_pre_passthrough", fused.call_boxed, "AutogradMeta", with_keyset=True, allow_override=True)
    forget_plans()  # they were made for another chip
    with (
        mock.patch.object(launch, "submit", meter.submit),
        mock.patch.object(torch.UntypedStorage, "data_ptr", storage_identity),  # else all are aliases
        mock.patch.object(backend, "unavailable", return_value=None),
        mock.patch.object(chips, "chip_of", return_value=chip),
        hmops.backend("triton"),
        meter,
    ):
        yield meter
    forget_plans()


def count(call: Call, chip: chips.Chip) -> Counts:
    """A loss may make its gradients in forward, so its two passes count as one."""
    inputs = tensors(call.args, call.keywords)
    leaves = [tensor for tensor in inputs if tensor.requires_grad]
    with metered(chip) as forward:
        outputs = tensors(call())
        gradients = torch.autograd.grad(outputs, leaves) if outputs[0].ndim == 0 else ()
    least = extent(*inputs, *gradients, *(tensor for tensor in outputs if home(tensor) not in map(home, inputs)))
    outputs = [tensor for tensor in outputs if tensor.requires_grad]
    cotangents = [torch.empty_like(tensor) for tensor in outputs]
    with metered(chip) as backward:
        if leaves and not gradients:
            least += extent(*inputs, *cotangents, *torch.autograd.grad(outputs, leaves, cotangents))
    return Counts(forward.launches + backward.launches, round((forward.moved + backward.moved) / least, 2))
