"""What a call should give: its reference's results in float64, and a kernel's distance from them."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmops.core.dispatch import observers
from hmops.core.dispatch.backends import REFERENCE, backend
from hmops.testing._deviation import Deviation, check_alike, deviation, has_tolerance
from hmops.testing._flat import FlatCall, Mismatch, Tensors, gradients, in_float64
from hmops.testing._variants import Cotangents
from hmops.tolerance import NOISY_RUNS, NoisyArithmetic, Precision, noise_between, tied_rows, token_axes, tolerances


class Source(NamedTuple):
    """The kernel call that made a tensor, and which of its outputs that is."""

    call: observers.KernelCall
    output: int

    @property
    def name(self) -> str:
        return self.call.primitive.outputs[self.output]

    def rows(self) -> tuple[Sequence[int], Sequence[int]]:
        """The shape that the op gave it, and the axes that count tokens in that."""
        primitive, made = self.call.primitive, self.call.outputs[self.output]
        assert made is not None
        anchor = self.call.args[primitive.names.index(primitive.anchor)]
        return made.shape, token_axes(primitive, self.name, made.ndim, anchor.ndim, self.call.batch_dims)


def source_of(tensor: Tensor, calls: Sequence[observers.KernelCall]) -> Source | None:
    """None unless the tensor comes straight from an op, at most reshaped."""
    for call in calls if tensor.is_contiguous() and tensor.numel() else ():
        for index, made in enumerate(call.outputs):
            if made is not None and (made.data_ptr(), made.numel()) == (tensor.data_ptr(), tensor.numel()):
                return Source(call, index)
    return None


class Result(NamedTuple):
    """An output or a gradient that was computed. `position` counts the outputs, and then every varied input."""

    name: str
    position: int
    tensor: Tensor
    source: Source | None


class _ReferenceRun(NamedTuple):
    results: Tensors
    calls: list[observers.KernelCall]

    def counterpart(self, result: Result) -> Tensor:
        """The result, as far as its kernel is free to give it otherwise: in its own form, or with its order of ties."""
        tensor = self.results[result.position]
        if result.source is None or (own := source_of(tensor, self.calls)) is None:
            return tensor
        kernel, call = result.source.call.kernel, own.call
        if kernel.rounds_inside and own.name in call.primitive.facts.selects:
            values: dict[str, Any] = dict(
                zip((*call.primitive.names, *call.primitive.outputs), (*call.args, *call.outputs), strict=True)
            )
            chosen = result.tensor.cpu().reshape(own.rows()[0])
            tied = tied_rows(call.primitive, own.name, chosen, values, call.batch_dims, rounds_inside=True)
            return chosen.where(tied, values[own.name]).view(tensor.shape)
        if kernel.result_form:
            return kernel.result_form(call.outputs)[own.output].detach().reshape(tensor.shape)
        return tensor


class Expected:
    """The results for one set of cotangents. `reference` is the call itself, unless the caller has given another."""

    def __init__(self, reference: FlatCall, inputs: Tensors, cotangents: Cotangents, is_plain_torch: bool) -> None:
        self._reference, self._is_plain_torch = reference, is_plain_torch
        self._inputs = [in_float64(tensor) for tensor in inputs]
        self._cotangents = [None if tensor is None else in_float64(tensor) for tensor in cotangents]
        self._exact = self._run(self._inputs, self._cotangents)
        self._noisy = functools.cache(self._noisy_run)

    def measure(self, results: Sequence[Result], precision: Precision) -> tuple[Deviation, ...]:
        for result in results:
            check_alike(result.name, result.tensor, self._exact.results[result.position])
        return tuple(self._measure(result, precision) for result in results)

    def _measure(self, result: Result, precision: Precision) -> Deviation:
        exact, is_gradient = self._exact.counterpart(result), result.position >= len(self._cotangents)
        if not has_tolerance(exact):
            return deviation(result.name, result.tensor, exact, None, is_gradient)
        shape, row_axes = result.source.rows() if result.source else (exact.shape, ())
        in_rows = exact.reshape(shape)

        def within(noise: Tensor) -> Deviation:
            allowed = tolerances(in_rows, result.tensor.dtype, precision, row_axes, noise)
            return deviation(result.name, result.tensor, exact, allowed, is_gradient)

        noise = in_rows.new_zeros(())
        found = within(noise)
        for run in range(NOISY_RUNS):
            if found.ratio <= 1:
                break  # a noisy run is slow, and can only widen the tolerance
            noisy = self._noisy(precision, run).counterpart(result).reshape(shape)
            noise = noise.maximum(noise_between(noisy, in_rows, row_axes))
            found = within(noise)
        return found

    def _run(self, inputs: Sequence[Tensor], cotangents: Cotangents) -> _ReferenceRun:
        calls: list[observers.KernelCall] = []
        with backend(REFERENCE), torch.enable_grad(), observers.observe(calls.append):
            leaves = self._reference.leaves(inputs)
            outputs = self._reference(*leaves)
            if len(outputs) != len(cotangents):
                raise Mismatch(f"it gives {len(cotangents)} tensors, but the reference gives {len(outputs)}")
            for i, (output, cotangent) in enumerate(zip(outputs, cotangents, strict=True)):
                if cotangent is not None:
                    check_alike(f"output {i}", cotangent, output)
            results = *outputs, *gradients(outputs, leaves, cotangents)
        return _ReferenceRun(tuple(result.detach() for result in results), calls)

    def _noisy_run(self, precision: Precision, run: int) -> _ReferenceRun:
        noise, operands = NoisyArithmetic(precision, run), (self._inputs, self._cotangents)
        if self._is_plain_torch:  # the mode does this itself for an op's operands
            operands = noise.as_operands(operands)
        with noise:
            noisy = self._run(*operands)
        # A run in which the noise changed a discrete choice shows a jump, not a rounding error.
        pairs = zip(noisy.results, self._exact.results, strict=True)
        return self._exact if any(not (a.is_floating_point() or torch.equal(a, b)) for a, b in pairs) else noisy
