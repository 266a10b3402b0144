"""What the strategies of all ops share."""

from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from hmops.core.checks import FLOATS, INTEGERS
from hmops.reference.precision import wide_dtype
from hmops.testing._blocks import float_tensor, laid_out, magnitudes, random_seeds, rarely, sizes, st
from hmops.testing._call import Call

T = TypeVar("T")


class Operands:
    """Draws the parts of one call. `dtype` is that of its activations."""

    def __init__(self, draw: st.DrawFn, dtypes: Sequence[torch.dtype], max_size: int, extreme: bool) -> None:
        self.draw, self.dtypes, self.max_size = draw, dtypes, max_size
        self.dtype = self.choice(*dtypes)
        self.extreme = extreme and self.flag()

    def choice(self, *options: T) -> T:
        """It shrinks to the first."""
        return options[self.draw(st.integers(0, len(options) - 1))]

    def flag(self) -> bool:
        return self.draw(st.booleans())

    def generator(self) -> torch.Generator:
        return torch.Generator().manual_seed(self.draw(random_seeds))

    def axes(self, count: int, *, volume: int = 4, may_be_empty: bool = True) -> list[int]:
        """Sizes whose product is at most `volume`·max_size². Any of them may be the long one, and rarely one is 0."""
        first, budget = self.draw(st.integers(0, count - 1)), volume * self.max_size**2
        axes = [1] * count
        for i in range(count):
            room = budget // 3 ** (count - 1 - i)  # so that the later axes are not all 1
            size = axes[(first + i) % count] = self.draw(sizes(1, max(1, min(self.max_size, room))))
            budget //= size
        if may_be_empty and rarely(self.draw):
            axes[first] = 0
        return axes

    def leading(self, rows: int) -> tuple[int, ...]:
        """Leading axes that hold `rows` rows."""
        others = [()] if rows == 1 else [(2, rows // 2)] if rows % 2 == 0 else []
        return self.choice((rows,), (1, rows), *others)

    def parameter_dtype(self) -> torch.dtype:
        narrow = [dtype for dtype in self.dtypes if dtype != torch.float64]
        return self.choice(self.dtype, wide_dtype(self.dtype), *([] if self.dtype == torch.float64 else narrow))

    def magnitude(self, dtype: torch.dtype, at_most: float) -> float:
        return min(self.draw(magnitudes(dtype)), at_most) if self.extreme else 1.0

    def tensor(
        self,
        *shape: int,
        dtype: torch.dtype | None = None,
        scale: float = 1.0,
        at_most: float = torch.inf,
        grad: bool = True,
    ) -> Tensor:
        """`at_most` bounds the extreme factor on `scale`, for an operand whose error an exponential magnifies."""
        dtype = dtype or self.dtype
        return float_tensor(self.draw, shape, dtype, scale * self.magnitude(dtype, at_most)).requires_grad_(grad)

    def parameter(self, *shape: int, **options: Any) -> Tensor:
        return self.tensor(*shape, dtype=self.parameter_dtype(), **options)

    def indices(self, values: Tensor) -> Tensor:
        return laid_out(self.draw, values.to(self.choice(*reversed(INTEGERS))))

    def index_list(self, values: list[int]) -> list[int] | Tensor:
        return self.indices(torch.tensor(values, dtype=torch.int64)) if self.flag() else values

    def with_nan(self, tensor: Tensor, unused: Any) -> Tensor:
        """In extreme calls, what the op must never read may be NaN."""
        if not (self.extreme and self.flag()):
            return tensor
        poisoned = tensor.detach().clone(memory_format=torch.contiguous_format)
        poisoned[unused] = torch.nan
        return laid_out(self.draw, poisoned).detach().requires_grad_(tensor.requires_grad)


def inverse_root(length: int) -> float:
    """The power of two that keeps a sum of `length` products near 1."""
    return 2.0 ** -(max(length - 1, 0).bit_length() // 2)


class CallStrategy(Protocol):
    def __call__(
        self, *, dtypes: Sequence[torch.dtype] = ..., max_size: int = ..., extreme: bool = ...
    ) -> st.SearchStrategy[Call]: ...


def call_strategy(build: Callable[[Operands], Call]) -> CallStrategy:
    """Turns a function that draws one call into an op's public strategy."""

    def calls(draw: st.DrawFn, dtypes: Sequence[torch.dtype], max_size: int, extreme: bool) -> Call:
        return build(Operands(draw, dtypes, max_size, extreme))

    def strategy(
        *, dtypes: Sequence[torch.dtype] = FLOATS, max_size: int = 70, extreme: bool = False
    ) -> st.SearchStrategy[Call]:
        if not dtypes or not set(dtypes) <= set(FLOATS):
            raise ValueError(f"{build.__name__}: dtypes is {dtypes}, expected some of {FLOATS}")
        if max_size < 1:
            raise ValueError(f"{build.__name__}: max_size is {max_size}, expected at least 1")
        return st.composite(calls)(tuple(dtypes), max_size, extreme)

    strategy.__name__ = strategy.__qualname__ = calls.__name__ = build.__name__
    strategy.__doc__ = build.__doc__
    return strategy
