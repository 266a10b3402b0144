"""Outputs that list the best of some scores. Where scores tie within rounding, a kernel is free to choose otherwise."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hmops.core.primitive import Primitive

# Of a row's largest score: what a float32 product leaves uncertain, and what ranking in bfloat16 does.
_TIE, _TIE_IF_ROUNDED = 1e-5, torch.finfo(torch.bfloat16).eps


@torch.no_grad()
def tied_rows(
    primitive: Primitive, output: str, chosen: Tensor, values: dict[str, Any], batch_dims: int, rounds_inside: bool
) -> Tensor:
    """Marks, as [..., 1], the rows in which `chosen` is another choice than the reference's, but as good.

    `values` are the reference's arguments and outputs, by name.
    """
    tied = (chosen != values[output]).any(-1, keepdim=True)
    tie = _TIE_IF_ROUNDED if rounds_inside else _TIE
    for index, sample in primitive.samples(values, batch_dims) if tied.any() else ():
        scores = primitive.facts.selects[output](primitive.flat_values(sample, primitive.row_axes(sample)))
        tied[index] &= _are_as_good(
            chosen[index], sample[output], [scores] if isinstance(scores, Tensor) else scores, tie
        )
    return tied


def _are_as_good(chosen: Tensor, expected: Tensor, pieces: Iterable[Tensor], tie: float) -> Tensor:
    """The pieces hold the scores of consecutive rows."""
    rows = [choice.reshape(-1, choice.shape[-1]) for choice in (chosen, expected)]
    good, start = torch.zeros(len(rows[0]), 1, dtype=torch.bool), 0
    for piece in pieces:
        scores = piece.reshape(-1, piece.shape[-1])
        own = slice(start, start := start + len(scores))
        good[own] = _is_as_good(rows[0][own], rows[1][own], scores, tie)
    return good.view(*chosen.shape[:-1], 1)


def _is_as_good(chosen: Tensor, expected: Tensor, scores: Tensor, tie: float) -> Tensor:
    """A slot that the reference leaves out of range, as an empty one may be, must be left just so."""

    def valid(indices: Tensor) -> Tensor:
        return (indices >= 0) & (indices < scores.shape[-1])

    ours, theirs = (scores.gather(-1, indices.where(valid(indices), 0).long()) for indices in (chosen, expected))
    slack = tie * scores.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
    free = (ours == theirs) | ((ours - theirs).abs() <= slack) | scores.isnan().any(-1, keepdim=True)
    ordered = chosen.sort(-1).values
    distinct = ((ordered.diff(dim=-1) != 0) | ~valid(ordered[..., 1:])).all(-1, keepdim=True)
    return distinct & torch.where(valid(expected), valid(chosen) & free, chosen == expected).all(-1, keepdim=True)
