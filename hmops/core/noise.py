"""How much rounding a call amplifies, found by running its float64 reference with noise in every operation.

A tolerance relative to the result is too tight where terms cancel or an exponential magnifies its argument's error.
Perturbing only the inputs would miss a result that cancels to zero for every input, as a softmax's gradient can.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hmops.core.dispatch.execution import executor
from hmops.core.primitive import registry
from hmops.core.torch_glue.torch_internals import OpOverload, TorchDispatchMode, tree_leaves, tree_map_only

_UNDERFLOW = torch.finfo(torch.float32).tiny
NOISY_RUNS = 4


@dataclass(frozen=True)
class Precision:
    """Typical relative errors of a correct kernel: in its wide arithmetic, and in rounding a result on the way."""

    arithmetic: float
    rounding: float

    @staticmethod
    def of(tensors: Iterable[Tensor], rounds_once: bool) -> "Precision":
        """No sum is taken to be longer than the longest axis, and its error to grow as the root of its length."""
        tensors = list(tensors)
        coarsest = max((torch.finfo(t.dtype).eps for t in tensors if t.is_floating_point()), default=0.0)
        wide = min(coarsest, torch.finfo(torch.float32).eps)
        length = max((size for tensor in tensors for size in tensor.shape), default=1)
        return Precision(wide * (2 + math.sqrt(length) / 2), 0.0 if rounds_once else coarsest / 4)


class NoisyArithmetic(TorchDispatchMode):
    def __init__(self, precision: Precision, seed: int) -> None:
        super().__init__()
        self.precision = precision
        self.generator = torch.Generator().manual_seed(seed)

    def _perturbed(self, tensor: Tensor, size: float) -> Tensor:
        if tensor.dtype != torch.float64:
            return tensor
        noise = torch.randn(tensor.shape, dtype=torch.float32, generator=self.generator, device="cpu")
        # Zeros and infinities stay, for they are masks rather than results. So do signs, which a log may rely on.
        error = (tensor * noise).mul_(size).addcmul_(tensor.sign(), noise.abs(), value=_UNDERFLOW)
        return tensor.clone().add_(error.nan_to_num_(0, 0, 0))

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if primitive := registry.get(func.name()):
            size = self.precision.arithmetic + self.precision.rounding
            args = tree_map_only(Tensor, lambda tensor: self._perturbed(tensor, size), args)
            with self:  # a mode is off inside its own handler, and the reference runs in there
                return executor(primitive)(*args, **kwargs)
        results = func(*args, **kwargs)
        if func.name() in ("aten::log_softmax.int", "aten::_log_softmax"):
            # A kernel may subtract a saved log-sum-exp, whose error then does not cancel against the score's own.
            results = results + (self._perturbed(args[0], self.precision.arithmetic) - args[0]).nan_to_num(0, 0, 0)
        if _storages((args, kwargs)) & _storages(results):
            return results  # a view, or a change in place
        return tree_map_only(Tensor, lambda tensor: self._perturbed(tensor, self.precision.arithmetic), results)


def _storages(tree: Any) -> set[int]:
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)}
