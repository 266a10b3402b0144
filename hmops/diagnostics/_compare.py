"""Comparing two captures of the same work, such as one from each of two chips."""

import os
from collections.abc import Iterator
from dataclasses import dataclass

from hmops.diagnostics._difference import Difference, check_tolerance, difference, mismatches
from hmops.diagnostics._format import Layout
from hmops.diagnostics._reader import Call, Capture, Tensors, as_capture
from hmops.diagnostics._rows import padding_mask


@dataclass(frozen=True)
class CallPair:
    """One call as captures A and B hold it, and where its inputs and its kernels' outputs differ."""

    a: Call
    b: Call
    inputs: tuple[Difference, ...]
    outputs: tuple[Difference, ...]

    @property
    def agrees(self) -> bool:
        return not (self.inputs or self.outputs)

    def __str__(self) -> str:
        lines = [*(f"  input {found}" for found in self.inputs), *(f"  kernel {found}" for found in self.outputs)]
        return "\n".join([f"{self.a} against [{self.b.backend}]: {'agrees' if self.agrees else 'DIFFERS'}", *lines])


@dataclass(frozen=True, repr=False)
class Comparison:
    """Calls are paired by rank, step, op, direction and occurrence."""

    pairs: tuple[CallPair, ...]
    only_in_a: tuple[Call, ...]
    only_in_b: tuple[Call, ...]

    @property
    def first_difference(self) -> CallPair | None:
        return next((pair for pair in self.pairs if not pair.agrees), None)

    @property
    def agrees(self) -> bool:
        return not (self.first_difference or self.only_in_a or self.only_in_b)

    def __str__(self) -> str:
        lines = [str(pair) for pair in self.pairs]
        for side, calls in (("A", self.only_in_a), ("B", self.only_in_b)):
            lines += [f"{call}: only in {side}" for call in calls]
        agreeing, unpaired = sum(pair.agrees for pair in self.pairs), len(self.only_in_a) + len(self.only_in_b)
        lines += ["", f"{agreeing} of {len(self.pairs)} pairs of calls agree; {unpaired} calls have no partner"]
        if first := self.first_difference:
            lines.append(f"first difference: {first.a}")
            cause = "Its inputs already differ: look at what ran before."
            lines.append(f"  {cause if first.inputs else 'Its inputs agree, so the two kernels disagree.'}")
        return "\n".join(lines)

    def __repr__(self) -> str:
        return f"<Comparison of {len(self.pairs)} pairs of calls: {'agrees' if self.agrees else 'differs'}>"


def compare(
    a: Capture | str | os.PathLike[str], b: Capture | str | os.PathLike[str], *, tolerance: float | None = None
) -> Comparison:
    """`tolerance` is relative to a row's largest magnitude in `b`; by default it follows from the coarser dtype."""
    check_tolerance(tolerance)
    in_a, in_b = (
        {(call.rank, call.step, call.op, call.direction, call.occurrence): call for call in as_capture(source).calls}
        for source in (a, b)
    )
    return Comparison(
        tuple(_pair(call, in_b[key], tolerance) for key, call in in_a.items() if key in in_b),
        tuple(call for key, call in in_a.items() if key not in in_b),
        tuple(call for key, call in in_b.items() if key not in in_a),
    )


def _pair(a: Call, b: Call, tolerance: float | None) -> CallPair:
    def differences(in_a: Tensors, in_b: Tensors, layouts: dict[str, Layout]) -> Iterator[Difference | None]:
        for name in in_a | in_b:
            shapes = [list(side[name].shape) if name in side else "absent" for side in (in_a, in_b)]
            if shapes[0] != shapes[1]:
                yield Difference(name, 0, None, f"A {shapes[0]}, B {shapes[1]}")
                continue
            layout, x, y = layouts[name], in_a[name], in_b[name]
            if layouts is a.inputs and layout.padding:  # which may hold anything
                x, y = (tensor.masked_fill(padding_mask(layout, tensor.device), 0) for tensor in (x, y))
            yield difference(name, mismatches(x, y, layout, tolerance), {"A": x, "B": y}, layout, a.batch_dims)

    options = [
        Difference(name, 0, None, f"A {value!r}, B {b.options[name]!r}")
        for name, value in a.options.items()
        if name in b.options and repr(value) != repr(b.options[name])  # as text, NaN equals itself
    ]
    (inputs_a, outputs_a), (inputs_b, outputs_b) = a.tensors(), b.tensors()
    inputs = *options, *filter(None, differences(inputs_a, inputs_b, a.inputs))
    return CallPair(a, b, inputs, tuple(filter(None, differences(outputs_a, outputs_b, a.outputs))))
