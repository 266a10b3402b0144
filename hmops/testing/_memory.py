"""Memory in which a kernel's faults show: an element that it never wrote, and a load or store out of bounds."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hmops.core.dispatch.backends import BUILT_IN, REFERENCE
from hmops.core.primitive import registry
from hmops.core.torch_glue.torch_internals import OpOverload, TorchDispatchMode, tensors_among
from hmops.testing._flat import Mismatch
from hmops.testing._torch_internals import call_its_kernel, has_memory

_MIN_BAND, _MAX_BAND, _ALIGNMENT = 16 << 10, 1 << 20, 512
_MAX_COPIED_INPUT = 256 << 20
_NAN = 0xFF  # in every byte, of every float dtype
# Tiny numbers in every float dtype, which an atomic addition changes as it would not change NaN.
_TINY = range(0x11, 0x21)
# Elsewhere a storage is more than its bytes and cannot be cut, so a tensor has a band only after it.
_CUTS_STORAGE = ("cpu", "cuda")
_UNINITIALISED = ("aten::empty", "aten::new_empty")
_FACTORIES = (*_UNINITIALISED, "aten::zeros", "aten::new_zeros", "aten::full", "aten::new_full", "aten::clone")


@dataclass(frozen=True)
class _Block:
    """The bytes of a guard band, of `tensor`'s storage, and of another band."""

    memory: Tensor
    start: int
    stop: int
    filler: int
    tensor: Tensor

    def nearest_store(self) -> str | None:
        """Where the nearest changed element of a band lies, if there is one."""
        for side, band in ("past the end", self.memory[self.stop :]), ("before the start", self.memory[: self.start]):
            band = band.cpu()
            if len(band) and not int(band.min()) == int(band.max()) == self.filler:
                outwards = band.flip(0) if side == "before the start" else band
                distance = int((outwards != self.filler).byte().argmax()) // self.tensor.element_size() + 1
                return f"{distance} element{'s' * (distance > 1)} {side}"
        return None


class GuardedMemory(TorchDispatchMode):
    """While it is active, new tensors on `devices` lie between guard bands, and `torch.empty` gives NaN.

    It reaches into custom ops. A guarded tensor has the storage offset and the alignment that it would have had.
    """

    def __init__(self, devices: Iterable[torch.device]) -> None:
        super().__init__()
        self._devices = set(devices)
        self._blocks: list[_Block] = []
        self._copies: dict[int, torch.UntypedStorage] = {}
        self._in_built_in_kernel = False

    def copy_of(self, tensor: Tensor) -> Tensor:
        """An input, with its strides and its aliases, between bands of NaN, which a stray load brings in."""
        storage = tensor.untyped_storage()
        if tensor.device.type not in _CUTS_STORAGE or not 0 < storage.nbytes() <= _MAX_COPIED_INPUT:
            return tensor
        if storage.data_ptr() not in self._copies:
            self._copies[storage.data_ptr()] = self._guarded_like(tensor, _NAN).untyped_storage().copy_(storage)
        return _laid_over(self._copies[storage.data_ptr()], tensor)

    def check(self, known: Mapping[str, Tensor]) -> None:
        """Raises Mismatch if a band has changed. `known` gives names to some of the tensors."""
        names = {tensor.untyped_storage().data_ptr(): name for name, tensor in known.items()}
        for block in self._blocks:
            if place := block.nearest_store():
                unnamed = f"a {block.tensor.dtype} tensor of shape {list(block.tensor.shape)}"
                name = names.get(block.tensor.untyped_storage().data_ptr(), unnamed)
                raise Mismatch(f"it wrote {place} of {name}")

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, name = kwargs or {}, func.name()
        if not name.startswith(("aten::", "prim")):
            return self._enter_custom_op(func, args, kwargs)
        if name == "aten::resize_" and not args[0].untyped_storage().resizable():
            args[0].set_(args[0].clone())  # it cannot grow between its bands
        results = func(*args, **kwargs)
        if self._in_built_in_kernel and not name.startswith(_FACTORIES):
            return results  # those kernels store only into what they get from a factory, and guarding takes time
        if name.startswith(_UNINITIALISED) and results.dtype != torch.bool:
            is_integer = not (results.is_floating_point() or results.is_complex())
            results.fill_(torch.iinfo(results.dtype).max if is_integer else torch.nan)
        operands = {t.untyped_storage().data_ptr() for t in tensors_among((*args, *kwargs.values())) if has_memory(t)}
        if isinstance(results, (tuple, list)):
            return type(results)([self._guarded_if_new(result, operands) for result in results])
        return self._guarded_if_new(results, operands)

    def _enter_custom_op(self, func: OpOverload, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        primitive, outer = registry.get(func.name()), self._in_built_in_kernel
        if primitive is not None and primitive.is_built_in and kwargs.get("backend") == REFERENCE:
            return func(*args, **kwargs)  # plain torch, which checks its own bounds
        if primitive is not None:
            self._in_built_in_kernel = primitive.is_built_in and kwargs.get("backend") in BUILT_IN
        try:
            return call_its_kernel(self, func, args, kwargs)
        finally:
            self._in_built_in_kernel = outer

    def _guarded_if_new(self, result: Any, operands: set[int]) -> Any:
        if not has_memory(result) or result.device not in self._devices or not result.numel():
            return result
        if result.untyped_storage().data_ptr() in operands or 0 in result.stride():
            return result
        # Neighbours differ, or a kernel that copies one band into another would change nothing.
        guarded = self._guarded_like(result, _TINY[len(self._blocks) % len(_TINY)])
        return guarded.copy_(result)

    def _guarded_like(self, tensor: Tensor, filler: int) -> Tensor:
        band = _MIN_BAND + min(tensor.nbytes, _MAX_BAND) // _ALIGNMENT * _ALIGNMENT
        start = band if tensor.device.type in _CUTS_STORAGE else 0
        stop = start + tensor.untyped_storage().nbytes()
        memory = torch.full((stop + band,), filler, dtype=torch.uint8, device=tensor.device)
        guarded = _laid_over(memory.untyped_storage()[start:stop] if start else memory.untyped_storage(), tensor)
        self._blocks.append(_Block(memory, start, stop, filler, guarded.detach()))
        return guarded


def _laid_over(storage: torch.UntypedStorage, like: Tensor) -> Tensor:
    return like.new_empty(0).set_(storage, like.storage_offset(), like.shape, like.stride())
