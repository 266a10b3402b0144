"""The private torch names that only the checks use."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd import forward_ad

from hmops.core.torch_glue.torch_internals import OpOverload, TorchDispatchMode, tensors_among

__all__ = ["FakeTensorMode", "call_its_kernel", "dual_level_restored", "has_memory"]


def has_memory(value: Any) -> bool:
    """Whether it is an ordinary tensor, whose storage holds its elements."""
    is_ordinary = type(value) in (torch.Tensor, torch.nn.Parameter) and value.layout == torch.strided
    return is_ordinary and not value._is_zerotensor()


def call_its_kernel(mode: TorchDispatchMode, op: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """From `mode`'s handler, in which it is off, run the op's kernel for the device with the mode on again."""
    tensors = tensors_among((*args, *kwargs.values()))
    if not tensors or not all(map(has_memory, tensors)):
        return op(*args, **kwargs)
    keys = torch._C._dispatch_keys(next((tensor for tensor in tensors if not tensor.is_cpu), tensors[0]))
    with mode:
        return op.redispatch(keys & torch._C._dispatch_keyset_full_after(torch._C.DispatchKey.Python), *args, **kwargs)


@contextmanager
def dual_level_restored() -> Iterator[None]:
    """A jvp whose compilation fails leaves its level open, and every later jvp in the process would then raise."""
    level = forward_ad._current_level
    try:
        yield
    finally:
        if forward_ad._current_level > level:
            forward_ad.exit_dual_level()
