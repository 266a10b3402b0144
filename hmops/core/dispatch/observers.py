"""A tap on every kernel call, below all transforms and inside compiled code."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, NamedTuple

from torch import Tensor

if TYPE_CHECKING:
    from hmops.core.primitive import Primitive
    from hmops.kernels.interface import Kernel


class KernelCall(NamedTuple):
    primitive: Primitive
    backend: str
    args: tuple[Any, ...]
    outputs: tuple[Tensor | None, ...]
    batch_dims: int
    kernel: Kernel


# Shared by all threads, because autograd runs an accelerator's backward in a thread of its own.
active: list[Callable[[KernelCall], None]] = []
# Shown a mutating op's first argument while it is still unchanged.
before_mutation: list[Callable[[Primitive, Tensor], None]] = []


@contextmanager
def observe(
    observer: Callable[[KernelCall], None], before: Callable[[Primitive, Tensor], None] | None = None
) -> Iterator[None]:
    active.append(observer)
    if before:
        before_mutation.append(before)
    try:
        yield
    finally:
        active.remove(observer)
        if before:
            before_mutation.remove(before)
