"""Comparing two captures of the same work, such as one from each of two chips."""

import os
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from hmops.core.primitive import find_primitive
from hmops.diagnostics._difference import Difference, check_tolerance, difference
from hmops.diagnostics._format import Layout, printable
from hmops.diagnostics._reader import Call, Capture, Tensors, as_capture
from hmops.diagnostics._rerun import in_kernels_form
from hmops.diagnostics._rows import padding_mask
from hmops.tolerance import mismatches_between_runs


@dataclass(frozen=True)
class CallPair:
    """One call as two captures hold it.

    Attributes:
        a: The call in the first capture.
        b: Its partner in the second.
        inputs: Where their options and inputs differ.
        outputs: Where their kernels' outputs differ.
    """

    a: Call
    b: Call
    inputs: tuple[Difference, ...]
    outputs: tuple[Difference, ...]

    @property
    def agrees(self) -> bool:
        """Whether neither inputs nor outputs differ."""
        return not (self.inputs or self.outputs)

    def __str__(self) -> str:
        lines = [*(f"  input {found}" for found in self.inputs), *(f"  kernel {found}" for found in self.outputs)]
        return "\n".join(
            [f"{self.a} against [{printable(self.b.backend)}]: {'agrees' if self.agrees else 'DIFFERS'}", *lines]
        )


@dataclass(frozen=True, repr=False)
class Comparison:
    """Two captures, with their calls paired by rank, step, op, direction and occurrence.

    Attributes:
        pairs: The calls that both have, in the order of the first.
        only_in_a: The first capture's calls that have no partner.
        only_in_b: The second's.
    """

    pairs: tuple[CallPair, ...]
    only_in_a: tuple[Call, ...]
    only_in_b: tuple[Call, ...]

    @property
    def first_difference(self) -> CallPair | None:
        """The earliest pair that differs."""
        return next((pair for pair in self.pairs if not pair.agrees), None)

    @property
    def agrees(self) -> bool:
        """Whether every call has a partner, and every pair agrees."""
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
    """Compare two captures of the same work, such as one from each of two chips. Nothing is replayed.

    Args:
        a: A capture, or its folder.
        b: The other.
        tolerance: The difference allowed, relative to a row's largest magnitude in `b`. By default it follows from
            the coarser dtype.
    """
    check_tolerance(tolerance)
    in_a, in_b = ({_place(call): call for call in as_capture(source).calls} for source in (a, b))
    return Comparison(
        tuple(_pair(call, in_b[key], tolerance) for key, call in in_a.items() if key in in_b),
        tuple(call for key, call in in_a.items() if key not in in_b),
        tuple(call for key, call in in_b.items() if key not in in_a),
    )


def _place(call: Call) -> tuple[object, ...]:
    """An op may have had another name when one of the captures was made."""
    return call.rank, call.step, find_primitive(call.op) or call.op, call.direction, call.occurrence


def _options(call: Call) -> dict[str, Any]:
    """With the defaults of those that the op has gained since the capture was made."""
    defaults = primitive.defaults if (primitive := find_primitive(call.op)) else {}
    added = {name: list(v) if isinstance(v, tuple) else v for name, v in defaults.items() if name not in call.inputs}
    return added | call.options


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
            marks = mismatches_between_runs(x, y, layout.row_axes, tolerance)
            yield difference(name, marks, {"A": x, "B": y}, layout, a.batch_dims)

    options_a, options_b = _options(a), _options(b)
    options = [
        Difference(name, 0, None, f"A {value!r}, B {options_b[name]!r}")
        for name, value in options_a.items()
        if name in options_b and repr(value) != repr(options_b[name])  # as text, NaN equals itself
    ]
    (inputs_a, outputs_a), (inputs_b, outputs_b) = a.tensors(), b.tensors()
    outputs_a, outputs_b = in_kernels_form(b, outputs_a), in_kernels_form(a, outputs_b)
    inputs = *options, *filter(None, differences(inputs_a, inputs_b, a.inputs))
    return CallPair(a, b, inputs, tuple(filter(None, differences(outputs_a, outputs_b, a.outputs))))
