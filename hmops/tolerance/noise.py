"""How much rounding a call amplifies, found by running its float64 reference with noise in every operation.

A tolerance relative to the result is too tight where terms cancel or an exponential magnifies its argument's error.
Perturbing only the inputs would miss a result that cancels to zero for every input, as a softmax's gradient can.
"""

import zlib
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from hmops.core.dispatch.execution import executor
from hmops.core.primitive import Primitive, registry
from hmops.core.torch_glue.torch_internals import OpOverload, TorchDispatchMode, tensors_among, tree_map_only
from hmops.tolerance.precision import Precision

T = TypeVar("T")

NOISY_RUNS = 4
_UNDERFLOW = torch.finfo(torch.float32).tiny


class NoisyArithmetic(TorchDispatchMode):
    """Perturbs every float64 result. Each `run` up to `NOISY_RUNS` has other noise, and always the same."""

    def __init__(self, precision: Precision, run: int) -> None:
        super().__init__()
        self._precision, self._run = precision, run
        self._generator = torch.Generator().manual_seed(run)
        self._occurrences: Counter[str] = Counter()

    def as_operands(self, tree: T) -> T:
        """The tensors with the error that a kernel may make as it reads them."""
        return tree_map_only(Tensor, lambda tensor: self._perturbed(tensor, self._precision.total), tree)

    def call(self, primitive: Primitive, execute: Callable[[Sequence[Any]], T], args: Sequence[Any]) -> T:
        """A primitive's noise does not depend on what ran before it, so its replay meets the same as its check."""
        name, outer = primitive.qualname, self._generator
        self._occurrences[name] += 1
        self._generator = torch.Generator().manual_seed(
            zlib.crc32(f"{name} {self._occurrences[name]} {self._run}".encode())
        )
        try:
            operands = self.as_operands(args)
            with self:
                return execute(operands)
        finally:
            self._generator = outer

    def _perturbed(self, tensor: Tensor, size: float) -> Tensor:
        if tensor.dtype != torch.float64:
            return tensor
        noise = torch.randn(tensor.shape, dtype=torch.float32, generator=self._generator, device="cpu")
        # Zeros and infinities stay, for they are masks rather than results. So do signs, which a log may rely on.
        error = (tensor * noise).mul_(size).addcmul_(tensor.sign(), noise.abs(), value=_UNDERFLOW)
        return tensor.clone().add_(error.nan_to_num_(0, 0, 0))

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs, size = kwargs or {}, self._precision.arithmetic
        if primitive := registry.get(func.name()):  # a mode is off in its own handler, where the reference would run
            return self.call(primitive, lambda operands: executor(primitive)(*operands, **kwargs), args)
        results = func(*args, **kwargs)
        if func.name() in ("aten::log_softmax.int", "aten::_log_softmax"):
            # A kernel may subtract a saved log-sum-exp, whose error then does not cancel against the score's own.
            results = results + (self._perturbed(args[0], size) - args[0]).nan_to_num(0, 0, 0)
        if _storages((*args, *kwargs.values())) & _storages([results]):
            return results  # a view, or a change in place
        if isinstance(results, Tensor):
            return self._perturbed(results, size)
        return tree_map_only(Tensor, lambda tensor: self._perturbed(tensor, size), results)


def _storages(values: Sequence[Any]) -> set[int]:
    return {tensor.untyped_storage().data_ptr() for tensor in tensors_among(values)}
