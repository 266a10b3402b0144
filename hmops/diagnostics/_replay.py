"""Running a captured call again on the reference, stage by stage."""

import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hmops.core.backends import REFERENCE
from hmops.core.execution import Plan
from hmops.core.primitive import Primitive, is_float, registry
from hmops.diagnostics._difference import Difference, check_tolerance, difference, mismatches
from hmops.diagnostics._families import may_mask, piece_starts, stage_row_axes
from hmops.diagnostics._format import CaptureError, Layout
from hmops.diagnostics._pipelines import PIPELINES, output_name, stages_by_name
from hmops.diagnostics._reader import Call, Tensors
from hmops.diagnostics._rows import Rows, marked_rows
from hmops.diagnostics._summary import INPUT, KERNEL, REPLAY, Summary, merge, summarize, table
from hmops.reference.stages import listening

_TIE = 1e-5  # of a biased score; about what a float32 projection leaves uncertain


@dataclass(frozen=True, repr=False)
class Replay:
    """`stages` and `outputs` come from the reference. `differences` are where the kernel's outputs depart from them.

    In the rows `ties` a gate chose other experts than the replay, as rounding or a NaN leaves it free to.
    """

    call: Call
    stages: tuple[Summary, ...]
    outputs: Tensors
    differences: tuple[Difference, ...]
    ties: Rows | None

    @property
    def agrees(self) -> bool:
        return not self.differences

    def summaries(self) -> tuple[Summary, ...]:
        """Of the captured inputs, the replay's stages, and each output as the replay and as the kernel made it."""
        call, captured = self.call, self.call.summaries()
        lines = [*(summary for summary in captured if summary.origin == INPUT), *self.stages]
        for kernel in (summary for summary in captured if summary.origin == KERNEL):
            name = kernel.name
            lines += summarize(REPLAY, name, self.outputs[name], call.outputs[name], call.batch_dims), kernel
        return tuple(lines)

    def verdict(self) -> str:
        stages = stages_by_name(self.call.op)
        writers = {output_name(stages[summary.name].writes): summary.name for summary in self.stages}
        lines = [f"the kernel {'agrees with' if self.agrees else 'DIFFERS from'} the replay"]
        for found in self.differences:
            lines.append(f"  {found}" + (f" (stage {writers[found.name]})" if found.name in writers else ""))
        if self.ties:
            lines.append(f"  in {self.ties} it chose other experts, whose scores tie or are NaN")
        return "\n".join(lines)

    def __str__(self) -> str:
        return f"{self.call}\n{table(self.summaries())}\n{self.verdict()}"

    def __repr__(self) -> str:
        return f"<Replay of {self.call}: {'agrees' if self.agrees else 'differs'}>"


def replay(
    call: Call, *, tolerance: float | None = None, on_stage: Callable[[str, Tensor], None] | None = None
) -> Replay:
    """Run `call` on the reference, on the CPU, and compare the kernel's outputs with the result.

    `tolerance` is relative to a row's largest magnitude; by default it follows from the dtype and from how much the
    call cancels. `on_stage(name, value)` sees each stage's tensor, or each piece of one that is computed in pieces.
    """
    check_tolerance(tolerance)
    primitive = registry.get(call.op)
    if primitive is None:
        raise CaptureError(f"cannot replay {call.op}: import the module that defines it, then call replay from Python")
    inputs, captured = call.tensors()
    stand_ins = {k: torch.zeros((), dtype=v.dtype).expand(v.shape) for k, v in call.inputs.items() if not v.stored}
    args = call.options | stand_ins | inputs
    stages = _Stages(call, primitive, on_stage)
    try:
        outputs = _run(primitive, args, call.batch_dims, stages)
        if {name: t.shape for name, t in outputs.items()} != {name: t.shape for name, t in captured.items()}:
            raise ValueError("its outputs are not those that were captured")
    except (ValueError, TypeError, RuntimeError, KeyError, IndexError) as error:
        raise CaptureError(f"cannot replay call {call.index} of rank {call.rank}: {error!r}") from error

    ties = _ties(captured["indices"], outputs["indices"], stages.biased) if stages.biased else None

    def differences(exact: Tensors) -> tuple[Difference, ...]:
        found = []
        for name, layout in call.outputs.items():
            marks = mismatches(captured[name], outputs[name], layout, tolerance, exact.get(name))
            if ties is not None and name != "logits":  # but whatever it chose, a NaN row has NaN weights
                marks &= ~ties | ((name == "weights") & (captured[name].isnan() != outputs[name].isnan()))
            sides = {KERNEL: captured[name], REPLAY: outputs[name]}
            found.append(difference(name, marks, sides, layout, call.batch_dims))
        return tuple(filter(None, found))

    found = differences({})
    if found and tolerance is None:
        found = differences(_in_float64(primitive, args, call.batch_dims))
    tied_rows = None if ties is None else marked_rows(ties, call.outputs["indices"], call.batch_dims)
    return Replay(call, stages.summaries(), outputs, found, tied_rows)


class _Stages:
    """Sums up each stage's value as it goes by, so that a long call's pieces are never all in memory."""

    def __init__(self, call: Call, primitive: Primitive, on_stage: Callable[[str, Tensor], None] | None) -> None:
        self._call, self._primitive, self._on_stage = call, primitive, on_stage
        self._known = stages_by_name(call.op)
        self._pieces: dict[str, list[Summary]] = {}
        self._faulty: dict[str, list[int]] = {}
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._sample = -1
        self.biased: list[Tensor] = []  # a gate's biased scores, for each sample

    def next_sample(self, args: dict[str, Any]) -> None:
        self._sample += 1
        self._starts = piece_starts(self._primitive, args)
        self._seen = dict.fromkeys(self._known, 0)

    def __call__(self, name: str, value: Tensor) -> None:
        if name not in self._known:  # the gate's backward recomputes scores, which its pipeline takes as given
            return
        port = self._known[name].writes
        if self._on_stage:
            self._on_stage(name, value)
        if port == "biased_scores":
            self.biased.append(value)
        axes = () if port in PIPELINES[self._call.op].replicated else stage_row_axes(self._primitive, port)
        layout = Layout(value.dtype, tuple(value.shape), (), axes, may_mask=may_mask(self._primitive, port))
        piece = summarize(REPLAY, name, value, layout, 0)
        self._pieces.setdefault(name, []).append(piece)
        if piece.rows:
            self._place(name, port, piece.rows)
        self._seen[name] += 1

    def _place(self, name: str, port: str, rows: Rows) -> None:
        """Turn the rows of a piece into rows of the whole call."""
        batch_dims, count = self._call.batch_dims, math.prod(rows.shape)
        shape = self._call.inputs[self._primitive.anchor].row_shape
        start = 0
        if self._starts is not None and not port.startswith("d_"):  # a gradient is scaled in one piece
            start = self._starts[self._seen[name]]
        elif count != math.prod(shape[batch_dims:]):  # slots, where the anchor has tokens, or the reverse
            shape = (*shape[:batch_dims], count)
        start += self._sample * math.prod(shape[batch_dims:])
        self._shapes[name] = shape
        self._faulty.setdefault(name, []).extend(start + row for row in rows.indices)

    def summaries(self) -> tuple[Summary, ...]:
        rows = {k: Rows(tuple(v), self._shapes[k], self._call.batch_dims) for k, v in self._faulty.items()}
        return tuple(merge(pieces, rows.get(name)) for name, pieces in self._pieces.items())


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _run(primitive: Primitive, args: dict[str, Any], batch_dims: int, stages: _Stages | None) -> Tensors:
    """Below the dispatcher, so that a capture that is under way does not record its own replay."""
    if not primitive.outputs:
        args = args | {primitive.anchor: args[primitive.anchor].clone(memory_format=torch.contiguous_format)}
    ordered = [args[name] for name in primitive.names]
    batch, specs = args[primitive.anchor].shape[:batch_dims], primitive.infer(primitive.specs(ordered, batch_dims))
    outputs = [None if s is None else torch.empty((*batch, *s.shape), dtype=s.dtype, device="cpu") for s in specs]
    for index in itertools.product(*map(range, batch)):
        sample = [arg[index] if isinstance(arg, Tensor) else arg for arg in ordered]
        if stages:
            stages.next_sample(dict(zip(primitive.names, sample, strict=True)))
        with listening(stages or (lambda name, value: None)):
            results = Plan(primitive, sample, REFERENCE, 0).run(sample)
        for output, result in zip(outputs, results, strict=True):
            if output is not None and result is not None:
                output[index] = result
    named = {name: output for name, output in zip(primitive.outputs, outputs, strict=True) if output is not None}
    return named if primitive.outputs else {primitive.anchor: args[primitive.anchor]}


def _in_float64(primitive: Primitive, args: dict[str, Any], batch_dims: int) -> Tensors:
    try:
        return _run(primitive, {k: v.double() if is_float(v) else v for k, v in args.items()}, batch_dims, None)
    except (ValueError, TypeError, RuntimeError):  # a user's op need not take float64
        return {}


def _ties(chosen: Tensor, expected: Tensor, biased: list[Tensor]) -> Tensor:
    """[..., 1]: the rows where the kernel chose other experts than the replay, but as good ones."""
    experts = biased[0].shape[-1]
    scores = torch.stack(biased).reshape(*chosen.shape[:-1], experts)
    valid = (chosen >= 0) & (chosen < experts)
    distinct = (chosen.sort(-1).values.diff(dim=-1) != 0).all(-1, keepdim=True)
    as_good = torch.isclose(scores.gather(-1, chosen.where(valid, 0)), scores.gather(-1, expected), _TIE, _TIE)
    free = as_good.all(-1, keepdim=True) | scores.isnan().any(-1, keepdim=True)
    return free & distinct & valid.all(-1, keepdim=True) & (chosen != expected).any(-1, keepdim=True)
