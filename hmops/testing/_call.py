"""A call that prints as the code that makes it."""

import math
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hmops
from hmops.testing._flat import name_of


class Call(partial):
    """A `functools.partial` that holds every argument. `call()` runs it, and each check takes it in place of `fn`.

    Its repr rebuilds it exactly, strides included, wherever `torch`, `hmops` and `Call` are imported.
    """

    def __repr__(self) -> str:
        name = name_of(self.func)
        homes = [module.__name__ for module in (hmops, hmops.primitives) if getattr(module, name, None) is self.func]
        parts = [next((f"{home}.{name}" for home in homes), name), *map(_source, self.args)]
        parts += [f"{key}={_source(value)}" for key, value in self.keywords.items()]
        return "Call(\n" + "".join(f"    {part},\n" for part in parts) + ")"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Hypothesis calls this. Its own line breaks keep the indentation."""
        first, *others = repr(self).splitlines()
        printer.text(first)
        for line in others:
            printer.break_()
            printer.text(line)


def _source(value: Any, dtype: torch.dtype = torch.float64) -> str:
    if isinstance(value, Tensor):
        return _tensor_source(value.detach().cpu(), value.device) + ".requires_grad_()" * value.requires_grad
    if isinstance(value, (list, tuple)):
        items = ", ".join(_source(item, dtype) for item in value)
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    return _float_source(value, dtype) if isinstance(value, float) else repr(value)


def _tensor_source(tensor: Tensor, device: torch.device) -> str:
    options = f"dtype={tensor.dtype}" + f", device='{device}'" * (device.type != "cpu")
    shape, strides, offset = list(tensor.shape), list(tensor.stride()), int(tensor.storage_offset())
    if tensor.numel() == 0:
        return f"torch.empty({shape}, {options})"
    if offset == 0 and tensor.stride() == torch.empty(shape, device="meta").stride():
        return f"torch.tensor({_source(tensor.tolist(), tensor.dtype)}, {options})"
    end = offset + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) + 1
    memory = _source(tensor.as_strided([end], [1], 0).tolist(), tensor.dtype)
    return f"torch.tensor({memory}, {options}).as_strided({shape}, {strides}, {offset})"


def _float_source(value: float, dtype: torch.dtype) -> str:
    if not math.isfinite(value):
        return "torch.nan" if math.isnan(value) else "-" * (value < 0) + "torch.inf"
    digits = {torch.bfloat16: 4, torch.float16: 5, torch.float32: 9}.get(dtype, 17)  # enough to read it back exactly
    return repr(float(f"{value:.{digits}g}"))
