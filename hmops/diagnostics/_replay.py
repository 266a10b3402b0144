"""Running a captured call again on the reference, and judging the kernel's outputs by it."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from hmops.core.primitive import Primitive
from hmops.diagnostics._difference import Difference, check_tolerance, difference
from hmops.diagnostics._format import CaptureError
from hmops.diagnostics._layouts import forward_outputs
from hmops.diagnostics._pipelines import lines_of
from hmops.diagnostics._reader import Call, Tensors
from hmops.diagnostics._rerun import arguments_of, in_float64, in_kernels_form, primitive_of, rerun
from hmops.diagnostics._rows import Rows, marked_rows
from hmops.diagnostics._stages import OnStage, rerun_by_stage
from hmops.diagnostics._summary import INPUT, KERNEL, REPLAY, Summary, summarize, table
from hmops.tolerance import (
    NARROW_DTYPES,
    NOISY_RUNS,
    NoisyArithmetic,
    Precision,
    agree_as_nan,
    errors,
    mismatches_between_runs,
    noise_between,
    tied_rows,
    tolerances,
)


@dataclass(frozen=True, repr=False)
class Replay:
    """A captured call beside its rerun on the reference. It prints as a table of the stages, and a verdict.

    Attributes:
        call: The captured call.
        stages: A summary of each value that the reference computes on the way.
        outputs: The reference's outputs, by name.
        differences: Where the kernel's outputs depart from those.
        ties: The rows in which the kernel made another choice, as rounding or a NaN leaves it free to.
    """

    call: Call
    stages: tuple[Summary, ...]
    outputs: Tensors
    differences: tuple[Difference, ...]
    ties: Rows | None

    @property
    def agrees(self) -> bool:
        """Whether every output of the kernel is within its tolerance."""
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
        """Whether the kernel agrees, and if not, in which output, rows and stage it differs."""
        stages = lines_of(primitive_of(self.call).qualname)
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


def replay(call: Call, *, tolerance: float | None = None, on_stage: OnStage | None = None) -> Replay:
    """Run a captured call on the reference, on the CPU, and compare the kernel's outputs with the result.

    Args:
        call: One of a capture's `calls`.
        tolerance: The error allowed, relative to a row's largest magnitude. By default it is that of `hmops check`.
        on_stage: Called with each stage's name and tensor, or with each piece of one that is computed in pieces.

    Raises:
        CaptureError: If the op is not defined here, or the reference refuses the call.
    """
    check_tolerance(tolerance)
    primitive = primitive_of(call)
    inputs, captured = call.tensors()
    args = arguments_of(call, primitive, inputs)
    try:
        outputs, stages = rerun_by_stage(call, primitive, args, on_stage)
        if {name: t.shape for name, t in outputs.items()} != {name: t.shape for name, t in captured.items()}:
            raise ValueError("its outputs are not those that were captured")
        ties = {
            name: tied_rows(primitive, name, captured[name], args | outputs, call.batch_dims, call.rounds_inside)
            for name in primitive.facts.selects.keys() & outputs.keys()
        }
        choices = {name: captured[name].where(tied, outputs[name]) for name, tied in ties.items()}
        has_ties = any(tied.any() for tied in ties.values())
        expected = rerun(primitive, args, call.batch_dims, choices) if has_ties else outputs
    except (ValueError, TypeError, RuntimeError, KeyError, IndexError) as error:
        raise CaptureError(f"cannot replay call {call.index} of rank {call.rank}: {error!r}") from error

    outputs, expected = in_kernels_form(call, outputs), in_kernels_form(call, expected)
    layouts = call.outputs
    # Two runs in the call's own dtype are all that there is to compare if a tolerance is given, or float64 fails.
    marks = {k: mismatches_between_runs(t, expected[k], layouts[k].row_axes, tolerance) for k, t in captured.items()}
    if tolerance is None:
        marks |= _beyond_rounding(call, primitive, args, captured, expected, choices)
    found = (
        difference(name, marks[name], {KERNEL: captured[name], REPLAY: expected[name]}, layout, call.batch_dims)
        for name, layout in layouts.items()
    )
    tied = (marked_rows(rows, layouts[name], call.batch_dims) for name, rows in ties.items())
    return Replay(call, stages, outputs, tuple(filter(None, found)), next(filter(None, tied), None))


def _beyond_rounding(
    call: Call, primitive: Primitive, args: dict[str, Any], captured: Tensors, replayed: Tensors, choices: Tensors
) -> Tensors:
    """Marks the floats that are out of tolerance both of the replay's and of the exact ones. Empty without float64."""
    reads_a_narrow_output = any(
        name in call.inputs and call.inputs[name].dtype in NARROW_DTYPES for name in forward_outputs(primitive)
    )
    tensors = [value for value in (*args.values(), *captured.values()) if isinstance(value, Tensor)]
    precision = Precision.of(tensors, call.rounds_inside or reads_a_narrow_output)
    floats = {name: tensor for name, tensor in captured.items() if tensor.is_floating_point() and tensor.numel()}

    def outside(name: str, target: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        allowed = tolerances(target, floats[name].dtype, precision, call.outputs[name].row_axes, noise)
        return errors(floats[name], target) > allowed

    def precisely(noise: NoisyArithmetic | None = None) -> Tensors:
        return in_kernels_form(call, rerun(primitive, in_float64(args), call.batch_dims, choices, noise))

    marks = {name: outside(name, replayed[name]) & ~agree_as_nan(floats[name], replayed[name]) for name in floats}
    if not any(marked.any() for marked in marks.values()):
        return marks
    try:
        exact = precisely()
    except (ValueError, TypeError, RuntimeError):  # a user's op need not take float64
        return {}
    marks = {name: marked & outside(name, exact[name]) for name, marked in marks.items()}
    noise = dict.fromkeys(floats, torch.zeros(()))
    for run in range(NOISY_RUNS):
        if not any(marked.any() for marked in marks.values()):
            break  # a noisy run is slow, and can only widen the tolerance
        noisy = precisely(NoisyArithmetic(precision, run))
        for name in floats:
            noise[name] = noise[name].maximum(noise_between(noisy[name], exact[name], call.outputs[name].row_axes))
            marks[name] &= outside(name, exact[name], noise[name])
    return marks
