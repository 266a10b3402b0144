"""The forms that a kernel's operands must have.

Under vmap every operand has an axis of samples in front. One that all samples share has stride 0 or size 1 there.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hmops.kernels.interface import Kernel
from hmops.kernels.transfer import upload


def over_samples(run: Callable[..., None], name: str, ndim: int, declines: Any = None) -> Kernel:
    """A kernel whose `run` always sees an axis of samples. Without one, the argument `name` has `ndim` axes."""

    def one_sample(value: Any) -> Any:
        return value.unsqueeze(0) if isinstance(value, Tensor) else value

    names = tuple(inspect.signature(run).parameters)

    @functools.wraps(run)
    def with_samples(*args: Any, **call: Any) -> None:
        call.update(zip(names, args, strict=False))
        out = call.pop("out")
        if call[name].ndim == ndim:
            run(out=out._make(map(one_sample, out)), **{key: one_sample(value) for key, value in call.items()})
        elif len(call[name]):
            run(out=out, **call)

    return Kernel(with_samples, declines, takes_samples=True)


def distinct(tensor: Tensor) -> Tensor:
    """One sample if all are the same, so that a copy is made once."""
    return tensor[:1] if tensor.stride(0) == 0 else tensor


def step(tensor: Tensor, axis: int) -> int:
    """The stride, or 0 for an axis of one, whose stride would follow the token count and so choose other binaries."""
    return tensor.stride(axis) if tensor.shape[axis] > 1 else 0


def rows_of(tensor: Tensor | None) -> tuple[Tensor | None, int]:
    """A tensor and its row stride, copied only if a row is not contiguous: Ascend moves nothing else at speed."""
    if tensor is None:
        return None, 0
    if not tensor[0].is_contiguous():
        tensor = tensor.contiguous()
    return tensor, tensor.stride(0)


def samples_of(tensor: Tensor | None) -> tuple[Tensor | None, int, int]:
    """`rows_of` for [samples, rows, columns]: the tensor, its sample stride and its row stride."""
    if tensor is None:
        return None, 0, 0
    if tensor.stride(2) != 1 and tensor.shape[2] > 1:
        tensor = distinct(tensor).contiguous()
    return tensor, step(tensor, 0), tensor.stride(1)


def dense(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.contiguous()


def dense_wide(tensor: Tensor) -> Tensor:
    """For small operands, so that their dtypes do not multiply the kernels to compile."""
    return tensor.float().contiguous()


def list_on(device: torch.device, entries: Tensor | None) -> Tensor | None:
    """A group list or lengths on `device`."""
    return None if entries is None else upload(entries.contiguous(), device)
