"""A tensor in one line: its range, and where it is not finite."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hmops.diagnostics._format import Layout, dtype_name
from hmops.diagnostics._rows import Rows, marked_rows, padding_mask

INPUT, KERNEL, REPLAY = "input", "kernel", "replay"


@dataclass(frozen=True)
class Summary:
    """A tensor in one line.

    Attributes:
        origin: "input" or "kernel" for what was captured, and "replay" for what the reference has computed since.
        name: The tensor or the stage.
        kind: Its dtype and shape, as text.
        minimum: The least finite value.
        maximum: The greatest finite value.
        mean: The mean of the finite values.
        finite: How many values are finite.
        nan: How many are NaN.
        inf: How many are infinite.
        faults: How many are not finite, less those in padding and any -inf that masks.
        rows: The token rows of the faults.
    """

    origin: str
    name: str
    kind: str
    minimum: float
    maximum: float
    mean: float
    finite: int
    nan: int
    inf: int
    faults: int
    rows: Rows | None


def fault_mask(tensor: Tensor, layout: Layout, origin: str) -> Tensor:
    faults = ~tensor.isfinite()
    if layout.may_mask:
        faults &= tensor != -math.inf
    if layout.padding:  # an op may be given anything there, but writes nothing worse than -inf
        padded = padding_mask(layout, tensor.device)
        faults &= ~(padded if origin == INPUT else padded & (tensor == -math.inf))
    return faults


def summarize(origin: str, name: str, tensor: Tensor, layout: Layout, batch_dims: int) -> Summary:
    nan, inf = int(tensor.isnan().sum()), int(tensor.isinf().sum())
    finite = tensor[tensor.isfinite()] if nan + inf else tensor
    low = high = mean = math.nan
    if finite.numel():
        low, high, mean = float(finite.min()), float(finite.max()), float(finite.mean(dtype=torch.float64))
    faults, rows = 0, None
    if nan + inf:
        marks = fault_mask(tensor, layout, origin)
        faults, rows = int(marks.sum()), marked_rows(marks, layout, batch_dims)
    kind = f"{dtype_name(tensor.dtype)} {list(tensor.shape)}"
    return Summary(origin, name, kind, low, high, mean, finite.numel(), nan, inf, faults, rows)


def merge(pieces: Sequence[Summary], rows: Rows | None) -> Summary:
    """One summary for a value that was computed in pieces."""
    first, filled = pieces[0], [piece for piece in pieces if piece.finite]
    finite = sum(piece.finite for piece in filled)
    return replace(
        first,
        kind=first.kind if len(pieces) == 1 else f"{first.kind.split()[0]} in {len(pieces)} pieces",
        minimum=min((piece.minimum for piece in filled), default=math.nan),
        maximum=max((piece.maximum for piece in filled), default=math.nan),
        mean=sum(piece.mean * (piece.finite / finite) for piece in filled) if finite else math.nan,
        finite=finite,
        nan=sum(piece.nan for piece in pieces),
        inf=sum(piece.inf for piece in pieces),
        faults=sum(piece.faults for piece in pieces),
        rows=rows,
    )


def table(summaries: Iterable[Summary]) -> str:
    cells = [["from", "name", "tensor", "min", "max", "mean", "nan", "inf", ""]]
    for s in summaries:
        numbers = [f"{number:.4g}" if s.finite else "-" for number in (s.minimum, s.maximum, s.mean)]
        note = f"<- {s.rows or 'not finite'}" if s.faults else "padding or mask" if s.nan + s.inf else ""
        cells.append([s.origin, s.name, s.kind, *numbers, str(s.nan), str(s.inf), note])
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = (zip(line, "<<<>>>>><", widths, strict=True) for line in cells)
    return "\n".join("".join(f"  {cell:{side}{width}}" for cell, side, width in line).rstrip() for line in lines)
