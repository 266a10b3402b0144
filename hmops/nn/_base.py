"""What the modules share. The one private torch name that they need, `Module._apply`, is here."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from hmops.core.checks import check_range, is_dtensor

Device = torch.device | str | int | None


def check_sizes(module: str, **sizes: int) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, numbers.Integral):
            raise TypeError(f"{module}: {name} is a {type(size).__name__}, expected int")
        check_range(f"{module}: {name}", size, 1)


def whole(tensor: Any) -> Tensor:
    return tensor.full_tensor() if is_dtensor(tensor) else tensor


def assign(parameter: Any, values: Tensor) -> None:
    """`parameter.copy_(values)`, also for a DTensor, such as FSDP2 makes of it."""
    if is_dtensor(parameter):
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values, parameter.device_mesh, parameter.placements, src_data_rank=None)
    parameter.copy_(values)


class Float32Buffers(nn.Module):
    """Its buffers follow the module to any device, but stay float32 and are never rounded on the way."""

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_post_hook(_widen_assigned_buffers)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, after in list(self.named_buffers(recurse=False)):
            if after.dtype != torch.float32:
                setattr(self, name, before[name].to(after.device, torch.float32))
        return self


def _widen_assigned_buffers(module: nn.Module, _: object) -> None:
    """load_state_dict(assign=True) takes the checkpoint's dtype."""
    for name, buffer in list(module.named_buffers(recurse=False)):
        setattr(module, name, buffer.float())
