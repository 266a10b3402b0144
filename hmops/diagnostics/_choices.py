"""Outputs that list the best of some scores. Where scores tie within rounding, a kernel is free to choose otherwise."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from hmops.core.autodiff.tracing import run_reference
from hmops.core.primitive import Primitive
from hmops.diagnostics._reader import Tensors

_TIE = 1e-5  # of a row's largest score; about what a float32 product leaves uncertain


@torch.no_grad()
def follow_ties(
    primitive: Primitive, args: dict[str, Any], batch_dims: int, captured: Tensors, replayed: Tensors
) -> tuple[Tensors, Tensors]:
    """The replay's outputs had it broken ties as the kernel did, and by output the rows [..., 1] where that differs."""
    ties = {}
    for name in primitive.facts.selects.keys() & replayed.keys():
        ties[name] = (captured[name] != replayed[name]).any(-1, keepdim=True)
        for index, sample in primitive.samples(args | replayed, batch_dims) if ties[name].any() else ():
            flat = primitive.flat_values(sample, primitive.row_axes(sample))
            scores = primitive.facts.selects[name](flat)
            pieces = [scores] if isinstance(scores, Tensor) else scores
            ties[name][index] &= _are_as_good(captured[name][index], sample[name], pieces)
    choices = {name: captured[name].where(tied, replayed[name]) for name, tied in ties.items() if tied.any()}
    if not choices or not choices.keys() <= inspect.signature(primitive.reference).parameters.keys():
        return replayed | choices, ties
    results = run_reference(primitive, [args[name] for name in primitive.names], batch_dims, False, choices)
    return {name: result for name, result in zip(primitive.outputs, results, strict=True) if result is not None}, ties


def _are_as_good(chosen: Tensor, expected: Tensor, pieces: Iterable[Tensor]) -> Tensor:
    """The pieces hold the scores of consecutive rows."""
    rows = [choice.reshape(-1, choice.shape[-1]) for choice in (chosen, expected)]
    good, start = torch.zeros(len(rows[0]), 1, dtype=torch.bool), 0
    for piece in pieces:
        scores = piece.reshape(-1, piece.shape[-1])
        own = slice(start, start := start + len(scores))
        good[own] = _is_as_good(rows[0][own], rows[1][own], scores)
    return good.view(*chosen.shape[:-1], 1)


def _is_as_good(chosen: Tensor, expected: Tensor, scores: Tensor) -> Tensor:
    """A slot that the replay leaves out of range, as an empty one may be, must be left just so."""

    def valid(indices: Tensor) -> Tensor:
        return (indices >= 0) & (indices < scores.shape[-1])

    ours, theirs = (scores.gather(-1, indices.where(valid(indices), 0).long()) for indices in (chosen, expected))
    slack = _TIE * scores.nan_to_num(0, 0, 0).abs().amax(-1, keepdim=True)
    free = (ours == theirs) | ((ours - theirs).abs() <= slack) | scores.isnan().any(-1, keepdim=True)
    ordered = chosen.sort(-1).values
    distinct = ((ordered.diff(dim=-1) != 0) | ~valid(ordered[..., 1:])).all(-1, keepdim=True)
    return distinct & torch.where(valid(expected), valid(chosen) & free, chosen == expected).all(-1, keepdim=True)
