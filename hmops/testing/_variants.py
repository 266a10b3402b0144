"""Other ways in which training makes the same call. A kernel can be right in one of them and wrong in the next."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

Cotangents = Sequence[Tensor | None]


def transposed(tensor: Tensor) -> Tensor:
    """The axes in reverse order in memory, as after `y.T`."""
    reverse = list(reversed(range(tensor.ndim)))
    return tensor.permute(reverse).contiguous().permute(reverse)


def padded(tensor: Tensor) -> Tensor:
    """Rows with gaps between them, at an odd address, as after `torch.cat`."""
    return tensor.new_full((*tensor.shape[:-1], tensor.shape[-1] + 3), torch.nan)[..., 1:-2].copy_(tensor)


def stepped(tensor: Tensor) -> Tensor:
    """Every other element of a larger tensor, as after `torch.stack`."""
    return tensor.new_full((*tensor.shape, 2), torch.nan)[..., 1].copy_(tensor)


def expanded(tensor: Tensor) -> Tensor:
    """One number at stride 0, as after `y.sum()`. Unlike the others, this changes the values."""
    return tensor.new_full((), -2.0).expand_as(tensor)


@dataclass(frozen=True)
class Variant:
    """`frozen` names the inputs that get no gradient. With `only_output`, the other outputs get no cotangent."""

    description: str = ""
    frozen: frozenset[str] = frozenset()
    layout: Callable[[Tensor], Tensor] | None = None
    only_output: int | None = None

    def __str__(self) -> str:
        return self.description

    @property
    def cotangent_values(self) -> tuple[bool, int | None]:
        """Variants that are equal in this have equal gradients, and so share a run of the reference."""
        return self.layout is expanded, self.only_output

    def laid_out(self, tensor: Tensor) -> Tensor:
        return self.layout(tensor) if self.layout and tensor.ndim else tensor

    def cotangents(self, given: Cotangents) -> Cotangents:
        return [
            None if cotangent is None or self.only_output not in (None, i) else self.laid_out(cotangent)
            for i, cotangent in enumerate(given)
        ]


AS_GIVEN = Variant()


def cotangent_variants(differentiable_outputs: Sequence[int]) -> Iterator[Variant]:
    for layout in (transposed, padded, stepped, expanded) if differentiable_outputs else ():
        yield Variant(f"with {layout.__name__} cotangents", layout=layout)
    for output in differentiable_outputs if len(differentiable_outputs) > 1 else ():
        yield Variant(f"with a cotangent for output {output} alone", only_output=output)


def frozen_variants(trained: Sequence[str]) -> Iterator[Variant]:
    """Each input frozen, each trained alone, and all frozen. For up to three inputs that is every combination."""
    choices: list[tuple[str, ...]] = [(name,) for name in trained]
    choices += [tuple(other for other in trained if other != name) for name in trained]
    for frozen in filter(None, dict.fromkeys([*choices, tuple(trained)])):
        yield Variant(f"with {', '.join(frozen)} frozen", frozenset(frozen))
