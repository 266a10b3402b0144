"""Making uninitialised memory show: `torch.empty` gives NaN, or the largest integer."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor

from hmops.core.dispatch.execution import executor
from hmops.core.primitive import registry
from hmops.core.torch_glue.torch_internals import OpOverload, TorchDispatchMode


def poisoned_memory(operands: Sequence[Tensor] = ()) -> AbstractContextManager[Any]:
    """torch does this in its deterministic mode, but in that an accelerator runs other kernels than in training."""
    return _deterministic_mode() if all(tensor.is_cpu for tensor in operands) else _FillsEmptyTensors()


@contextmanager
def _deterministic_mode() -> Iterator[None]:
    settings: Any = torch.utils.deterministic
    mode, fills = torch.get_deterministic_debug_mode(), settings.fill_uninitialized_memory
    torch.set_deterministic_debug_mode(mode or "warn")
    settings.fill_uninitialized_memory = True
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)
        settings.fill_uninitialized_memory = fills


class _FillsEmptyTensors(TorchDispatchMode):
    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if primitive := registry.get(func.name()):
            with self:  # a mode is off inside its own handler, and the kernel runs in there
                return executor(primitive)(*args, **kwargs or {})
        result = func(*args, **kwargs or {})
        if func.name().startswith(("aten::empty", "aten::new_empty")) and result.dtype != torch.bool:
            result.fill_(torch.nan if result.is_floating_point() else torch.iinfo(result.dtype).max)
        return result
