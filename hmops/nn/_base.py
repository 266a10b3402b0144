"""What the modules share. The one private torch name that they need, `Module._apply`, is here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Device = torch.device | str | int | None


class Float32Buffers(nn.Module):
    """Its buffers follow the module to any device, but stay float32 and are never rounded on the way.

    FSDP1 casts a buffer without telling its module, by rebinding `buffer.data`. So each buffer keeps a second handle
    on its float32 memory, and a method that uses the buffers first calls `_restore_buffers`.
    """

    def __init__(self) -> None:
        super().__init__()
        self.register_load_state_dict_post_hook(_widen_assigned_buffers)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for buffer in self.buffers(recurse=False):
            _hold(buffer)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        super().register_buffer(name, tensor, persistent)
        if tensor is not None:
            _hold(tensor)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        self._restore_buffers()
        return super().state_dict(*args, **kwargs)

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._restore_buffers()
        super()._load_from_state_dict(*args, **kwargs)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._restore_buffers()
        before = dict(self.named_buffers(recurse=False))
        super()._apply(fn, recurse)
        for name, after in list(self.named_buffers(recurse=False)):
            setattr(self, name, after if after.dtype == torch.float32 else before[name].to(after.device, torch.float32))
        return self

    def _widen_buffers(self) -> None:
        """Also those that were assigned in another dtype. Unlike a restored buffer, they become other tensors."""
        self._restore_buffers()
        for name, buffer in list(self.named_buffers(recurse=False)):
            if buffer.dtype != torch.float32:
                setattr(self, name, buffer.float())

    def _restore_buffers(self) -> None:
        for buffer in self.buffers(recurse=False):
            if buffer.dtype != torch.float32 and hasattr(buffer, "_float32"):
                (torch.compiler.disable(_restore) if torch.compiler.is_compiling() else _restore)(buffer)


def _hold(buffer: Any) -> None:
    if type(buffer) is Tensor and buffer.dtype == torch.float32 and not torch.compiler.is_compiling():
        buffer._float32 = buffer.detach()  # type: ignore[attr-defined]


def _restore(buffer: Any) -> None:
    """A value that was written since the cast is kept."""
    held = buffer.float() if buffer._float32.is_meta else buffer._float32.to(buffer.device)
    buffer.data = torch.where(held.to(buffer.dtype) == buffer, held, buffer.float())
    _hold(buffer)


def _widen_assigned_buffers(module: Float32Buffers, _: object) -> None:
    """load_state_dict(assign=True) takes the checkpoint's dtype."""
    module._widen_buffers()
    for buffer in module.buffers(recurse=False):  # loading by swap_tensors takes a buffer's attributes away
        _hold(buffer)
