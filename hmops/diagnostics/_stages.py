"""A replay's stages, summed up as they go by, so that a long call's pieces are never all in memory."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hmops.core.primitive import Primitive
from hmops.diagnostics._layouts import stage_layout
from hmops.diagnostics._pipelines import lines_of
from hmops.diagnostics._reader import Call, Tensors
from hmops.diagnostics._rerun import rerun
from hmops.diagnostics._rows import Rows
from hmops.diagnostics._summary import REPLAY, Summary, merge, summarize
from hmops.ops.pipeline import parse_pipeline
from hmops.reference.stages import listening

OnStage = Callable[[str, Tensor], None]


def rerun_by_stage(
    call: Call, primitive: Primitive, args: dict[str, Any], on_stage: OnStage | None
) -> tuple[Tensors, tuple[Summary, ...]]:
    """The reference's outputs, and a summary of each stage. vmap's samples run one by one, to number their rows."""
    listener = _Listener(call, primitive, on_stage)
    samples: list[Tensors] = []
    for _, sample in primitive.samples(args, call.batch_dims):
        listener.sample = len(samples)
        with listening(listener):
            samples.append(rerun(primitive, sample, 0))
    if not samples:
        return rerun(primitive, args, call.batch_dims), ()
    batch = args[primitive.anchor].shape[: call.batch_dims]
    outputs = {
        name: torch.stack([sample[name] for sample in samples]).view((*batch, *first.shape))
        for name, first in samples[0].items()
    }
    return outputs, listener.summaries()


class _Listener:
    def __init__(self, call: Call, primitive: Primitive, on_stage: OnStage | None) -> None:
        self._call, self._primitive, self._on_stage = call, primitive, on_stage
        self._lines = lines_of(primitive.qualname)
        self._replicated = parse_pipeline(call.op, primitive.stages).replicated
        self._pieces: dict[str, list[Summary]] = {}
        self._faulty: dict[str, list[int]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self.sample = 0

    def __call__(self, name: str, value: Tensor, first_row: int | None) -> None:
        if name not in self._lines:  # a backward may recompute what its pipeline takes as given
            return
        port = self._lines[name].stage.writes
        if self._on_stage:
            self._on_stage(name, value)
        piece = summarize(
            REPLAY, name, value, stage_layout(self._primitive, port, value, port not in self._replicated), 0
        )
        self._pieces.setdefault(name, []).append(piece)
        if piece.rows:
            self._place(name, piece.rows, first_row)

    def _place(self, name: str, rows: Rows, first_row: int | None) -> None:
        """Turn the rows of a piece into rows of the whole call."""
        batch_dims, count = self._call.batch_dims, math.prod(rows.shape)
        shape = self._call.inputs[self._primitive.anchor].row_shape
        if first_row is None and count != math.prod(shape[batch_dims:]):  # another kind of token than the anchor's
            shape = (*shape[:batch_dims], count)
        start = (first_row or 0) + self.sample * math.prod(shape[batch_dims:])
        self._shapes[name] = shape
        self._faulty.setdefault(name, []).extend(start + row for row in rows.indices)

    def summaries(self) -> tuple[Summary, ...]:
        rows = {k: Rows(tuple(v), self._shapes[k], self._call.batch_dims) for k, v in self._faulty.items()}
        return tuple(merge(pieces, rows.get(name)) for name, pieces in self._pieces.items())
