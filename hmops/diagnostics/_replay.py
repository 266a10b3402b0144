"""Running a captured call again on the reference, stage by stage."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hmops.core.dispatch.backends import REFERENCE
from hmops.core.dispatch.execution import Plan
from hmops.core.noise import NOISY_RUNS, NoisyArithmetic, Precision
from hmops.core.primitive import Primitive, is_float, registry
from hmops.diagnostics._choices import follow_ties
from hmops.diagnostics._difference import (
    Difference,
    check_tolerance,
    difference,
    mismatches,
    noise_allowance,
    rounding_allowance,
)
from hmops.diagnostics._format import CaptureError
from hmops.diagnostics._layouts import stage_layout
from hmops.diagnostics._pipelines import lines_of
from hmops.diagnostics._reader import Call, Tensors
from hmops.diagnostics._rows import Rows, marked_rows
from hmops.diagnostics._summary import INPUT, KERNEL, REPLAY, Summary, merge, summarize, table
from hmops.ops.pipeline import parse_pipeline
from hmops.reference.stages import listening


@dataclass(frozen=True, repr=False)
class Replay:
    """`stages` and `outputs` come from the reference. `differences` are where the kernel's outputs depart from them.

    In the rows `ties` the kernel made another choice than the replay, as rounding or a NaN leaves it free to.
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
        stages = lines_of(self.call.op)
        writers = {stages[summary.name].output: summary.name for summary in self.stages}
        lines = [f"the kernel {'agrees with' if self.agrees else 'DIFFERS from'} the replay"]
        for found in self.differences:
            lines.append(f"  {found}" + (f" (stage {writers[found.name]})" if found.name in writers else ""))
        if self.ties:
            lines.append(f"  in {self.ties} it chose otherwise, among scores that tie or are NaN")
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
        raise CaptureError(f"cannot replay {call.op}: import the module that defines it, as `--import` does")
    inputs, captured = call.tensors()
    stand_ins = {k: torch.zeros((), dtype=v.dtype).expand(v.shape) for k, v in call.inputs.items() if not v.stored}
    args = call.options | stand_ins | inputs
    stages = _Stages(call, primitive, on_stage)
    try:
        outputs = _run(primitive, args, call.batch_dims, stages)
        if {name: t.shape for name, t in outputs.items()} != {name: t.shape for name, t in captured.items()}:
            raise ValueError("its outputs are not those that were captured")
        expected, ties = follow_ties(primitive, args, call.batch_dims, captured, outputs)
    except (ValueError, TypeError, RuntimeError, KeyError, IndexError) as error:
        raise CaptureError(f"cannot replay call {call.index} of rank {call.rank}: {error!r}") from error

    def differences(noise: Tensors) -> tuple[Difference, ...]:
        found = []
        for name, layout in call.outputs.items():
            marks = mismatches(captured[name], expected[name], layout, tolerance, noise.get(name))
            sides = {KERNEL: captured[name], REPLAY: expected[name]}
            found.append(difference(name, marks, sides, layout, call.batch_dims))
        return tuple(filter(None, found))

    found = differences({})
    for noise in _allowances(primitive, args, call, outputs) if found and tolerance is None else ():
        if not (found := differences(noise)):
            break
    tied_rows = (marked_rows(marks, call.outputs[name], call.batch_dims) for name, marks in ties.items())
    return Replay(call, stages.summaries(), outputs, found, next(filter(None, tied_rows), None))


class _Stages:
    """Sums up each stage's value as it goes by, so that a long call's pieces are never all in memory."""

    def __init__(self, call: Call, primitive: Primitive, on_stage: Callable[[str, Tensor], None] | None) -> None:
        self._call, self._primitive, self._on_stage = call, primitive, on_stage
        self._lines = lines_of(call.op)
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


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _run(primitive: Primitive, args: dict[str, Any], batch_dims: int, stages: _Stages | None) -> Tensors:
    """Below the dispatcher, so that a capture that is under way does not record its own replay."""
    if not primitive.outputs:
        args = args | {primitive.anchor: args[primitive.anchor].clone(memory_format=torch.contiguous_format)}
    ordered = [args[name] for name in primitive.names]
    batch, specs = args[primitive.anchor].shape[:batch_dims], primitive.infer(primitive.specs(ordered, batch_dims))
    outputs = [None if s is None else torch.empty((*batch, *s.shape), dtype=s.dtype, device="cpu") for s in specs]
    for number, (index, values) in enumerate(primitive.samples(args, batch_dims)):
        sample = [values[name] for name in primitive.names]
        if stages:
            stages.sample = number
        with listening(stages or (lambda *_: None)):
            results = Plan(primitive, sample, REFERENCE, 0).run(sample)
        for output, result in zip(outputs, results, strict=True):
            if output is not None and result is not None:
                output[index] = result
    named = {name: output for name, output in zip(primitive.outputs, outputs, strict=True) if output is not None}
    return named if primitive.outputs else {primitive.anchor: args[primitive.anchor]}


def _allowances(primitive: Primitive, args: dict[str, Any], call: Call, outputs: Tensors) -> Iterator[Tensors]:
    """Ever fuller estimates of how far rounding alone can move each output. Each costs one more run.

    The first is the replay's own error. That is none where the reference cancels exactly and a kernel need not, so
    the others come from runs with noise in every operation.
    """
    precise = {name: value.double() if is_float(value) else value for name, value in args.items()}
    try:
        exact = _run(primitive, precise, call.batch_dims, None)
    except (ValueError, TypeError, RuntimeError):  # a user's op need not take float64
        return
    layouts = {name: call.outputs[name] for name, output in outputs.items() if is_float(output) and output.numel()}
    allowed = {name: rounding_allowance(outputs[name], exact[name], layout) for name, layout in layouts.items()}
    yield allowed
    precision = Precision.of([value for value in args.values() if isinstance(value, Tensor)], rounds_once=True)
    for seed in range(NOISY_RUNS):
        with NoisyArithmetic(precision, seed):
            shaken = {name: 1 * value if is_float(value) else value for name, value in precise.items()}
            noisy = _run(primitive, shaken, call.batch_dims, None)
        for name, layout in layouts.items():
            allowed[name] = allowed[name].maximum(noise_allowance(noisy[name], exact[name], layout))
        yield allowed
