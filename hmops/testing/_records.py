"""Example calls. Each family lists its own in `cases.py`, and a user's op gives one as `example`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from hmops.reference.precision import wide_dtype


class Draw:
    """Seeded operands. Every dtype and device gets the same numbers, up to rounding."""

    def __init__(self, dtype: torch.dtype, device: torch.device | str, seed: int) -> None:
        self.dtype, self.device = dtype, device
        self.generator = torch.Generator().manual_seed(seed)
        self._source = "meta" if device == "meta" else "cpu"  # a model's sizes then cost nothing

    def __call__(self, *shape: int, scale: float = 1.0, wide: bool = False) -> Tensor:
        """Normal numbers in the call's dtype, or if `wide` in the dtype that its arithmetic is done in."""
        values = scale * torch.randn(shape, dtype=torch.float64, generator=self.generator, device=self._source)
        return values.to(wide_dtype(self.dtype) if wide else self.dtype).to(self.device)

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(max(high, 1), shape, generator=self.generator, device=self._source).to(self.device)

    def permutation(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self.generator, device=self._source).int().to(self.device)

    def ends(self, count: int, total: int) -> Tensor:
        """Running ends that repeat one, and stop short of `total`."""
        ends = self.integers(total - 1, count - 2).sort().values
        return torch.cat([ends[:1], ends, ends.new_full((1,), total - 1)])


@dataclass(frozen=True)
class Record:
    """`call(*args)` takes only tensors and returns a tuple. Its first `differentiable` arguments get gradients."""

    name: str
    call: Callable[..., tuple[Tensor, ...]]
    operands: Callable[[Draw, int], tuple[Tensor, ...]]
    differentiable: int
    follows_autocast: bool = False

    def args(
        self, dtype: torch.dtype = torch.float32, device: torch.device | str = "cpu", tokens: int = 7, seed: int = 0
    ) -> tuple[Tensor, ...]:
        return self.operands(Draw(dtype, device, seed), tokens)
