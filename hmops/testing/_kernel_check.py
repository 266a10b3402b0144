"""One call, run on a backend in guarded memory and measured against its reference."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from hmops.core.dispatch import observers
from hmops.core.dispatch.backends import BUILT_IN, REFERENCE, BackendError, backend, forced
from hmops.core.primitive import Primitive
from hmops.kernels.triton import interpreter_with_bfloat16
from hmops.testing._comparison import Comparison
from hmops.testing._deviation import Deviation, same_bits
from hmops.testing._expected import Expected, Result, source_of
from hmops.testing._flat import FlatCall, Mismatch, Tensors, gradients, normal_cotangents, random_like
from hmops.testing._memory import GuardedMemory
from hmops.testing._rounding import ops_round_inside, saves_a_narrow_output
from hmops.testing._tangents import tangent_calls
from hmops.testing._variants import AS_GIVEN, Cotangents, Variant, cotangent_variants, frozen_variants
from hmops.tolerance import Precision

MakeCotangents = Callable[[Tensors], Cotangents]


@dataclass
class _Run:
    """What happened on one backend. `gradients` are by the input's position, and absent if the backward declined."""

    outputs: Tensors = ()
    gradients: dict[int, Tensor] = field(default_factory=dict)
    calls: list[observers.KernelCall] = field(default_factory=list)
    forward_calls: list[observers.KernelCall] = field(default_factory=list)
    saves_a_narrow_output: bool = False
    declined: str | None = None


class KernelCheck:
    """The cotangents and the reference's results are made once, and serve every backend and variant.

    `kernels_run` gathers the primitive and the backend of each kernel whose results have been measured, and
    `declines` each backend's reason for declining.
    """

    def __init__(
        self,
        call: FlatCall,
        make_cotangents: MakeCotangents | None = None,
        rounds_once: bool = True,
    ) -> None:
        self.call, self.has_reference = call, call.reference is not None
        self.kernels_run: set[tuple[Primitive, str]] = set()
        self.declines: dict[str, str] = {}
        self._reference = copy.copy(call)
        self._reference.fn = call.reference or call.fn
        self._make_cotangents, self._rounds_once = make_cotangents, rounds_once
        self._originals = tuple(tensor.clone() for tensor in call.tensors)
        self._cotangents: Cotangents | None = None
        self._differentiable_outputs: list[int] = []
        self._expected: dict[object, Expected] = {}

    def variants(self) -> list[Variant]:
        """Known once the call has run as given. Cotangents that the caller has chosen stay as they are."""
        frozen = frozen_variants([self.call.names[i] for i in self.call.varied])
        return [*cotangent_variants([] if self._make_cotangents else self._differentiable_outputs), *frozen]

    def compare(self, backend_name: str, variant: Variant = AS_GIVEN) -> Comparison:
        block = backend(backend_name)
        try:
            with interpreter_with_bfloat16():
                run = self._run(block, variant)
                deviations = self._measure(run, variant) if run.outputs else ()
                deviations += self._measure_tangents(backend_name, run, variant)
        except Exception as error:
            return Comparison(backend_name, exception=error, variant=variant)
        if run.declined is not None:
            self.declines[backend_name] = run.declined
        elif not (run.outputs and (run.calls or self.has_reference)):
            if self.has_reference:
                raise ValueError(f"{self.call.name} returns no tensor")
            raise ValueError(f"{self.call.name} returns no result of an op made with define_op, so pass reference=")
        return Comparison(backend_name, deviations, run.declined, variant=variant)

    def _run(self, block: backend, variant: Variant) -> _Run:
        call, run = self.call, _Run()
        memory = GuardedMemory(tensor.device for tensor in call.tensors if tensor.is_floating_point())
        trained = [i for i in call.varied if call.names[i] not in variant.frozen]
        leaves = [memory.copy_of(t).detach().requires_grad_(i in trained) for i, t in enumerate(call.tensors)]
        given: Cotangents = []
        cotangents: Cotangents = []
        with block, torch.enable_grad(), observers.observe(run.calls.append):
            try:
                with memory:
                    run.outputs = call(*leaves)
                run.forward_calls = list(run.calls)
                run.saves_a_narrow_output = self.has_reference and saves_a_narrow_output(run.outputs)
                given = variant.cotangents(self._cotangents_for(run.outputs))
                cotangents = [None if tensor is None else memory.copy_of(tensor) for tensor in given]
                with memory:
                    run.gradients = dict(zip(trained, gradients(run.outputs, leaves, cotangents), strict=True))
            except BackendError as error:
                run.declined = str(error)

        operands = {f"its input {name}": leaf for name, leaf in zip(call.names, leaves, strict=True)}
        operands |= {f"the cotangent of output {i}": t for i, t in enumerate(cotangents) if t is not None}
        memory.check(operands | {result.name: result.tensor for results in self._results(run) for result in results})
        originals = [*self._originals, *(tensor for tensor in given if tensor is not None)]
        for (name, tensor), original in zip(operands.items(), originals, strict=True):
            if not same_bits(tensor, original):
                call.tensors = tuple(t.clone() for t in self._originals)  # the next backend is not to blame
                raise Mismatch(f"the call changed {name}")
        return run

    def _cotangents_for(self, outputs: Tensors) -> Cotangents:
        if self._cotangents is None:
            self._cotangents = (self._make_cotangents or normal_cotangents)(outputs)
            self._differentiable_outputs = [i for i, output in enumerate(outputs) if output.requires_grad]
        return self._cotangents

    def _results(self, run: _Run) -> tuple[list[Result], list[Result]]:
        """The outputs and the gradients."""
        outputs = [
            Result(f"output {i}", i, output, source_of(output, run.calls)) for i, output in enumerate(run.outputs)
        ]
        positions = {i: len(outputs) + n for n, i in enumerate(self.call.varied)}
        return outputs, [
            Result(f"the gradient of {self.call.names[i]}", positions[i], gradient, source_of(gradient, run.calls))
            for i, gradient in run.gradients.items()
        ]

    def _measure(self, run: _Run, variant: Variant) -> tuple[Deviation, ...]:
        self.kernels_run |= {(call.primitive, call.backend) for call in run.calls}
        if variant.cotangent_values not in self._expected:
            cotangents = variant.cotangents(self._cotangents_for(run.outputs))
            expected = Expected(self._reference, self._originals, cotangents, self.has_reference)
            self._expected[variant.cotangent_values] = expected
        expected, tensors = self._expected[variant.cotangent_values], (*self._originals, *run.outputs)
        # A backward that reads a rounded output does not excuse the forward.
        forward_rounds = not self._rounds_once or ops_round_inside(run.forward_calls)
        backward_rounds = forward_rounds or run.saves_a_narrow_output or ops_round_inside(run.calls)
        outputs, gradients = self._results(run)
        return (
            *expected.measure(outputs, Precision.of(tensors, forward_rounds)),
            *expected.measure(gradients, Precision.of(tensors, backward_rounds)),
        )

    def _measure_tangents(self, backend_name: str, run: _Run, variant: Variant) -> tuple[Deviation, ...]:
        """JVP and HVP kernels are called directly, so the function under test needs no forward mode of its own."""
        generator = torch.Generator().manual_seed(2)

        def draw(like: Tensor) -> Tensor:
            return variant.laid_out(random_like(like, generator))

        calls = run.forward_calls if run.outputs or backend_name in BUILT_IN else self._calls_on_the_reference()
        return tuple(
            found
            for call in calls
            for tangent, args in tangent_calls(call, backend_name, draw)
            for found in self._measure_tangent(backend_name, tangent, args, call.batch_dims)
        )

    def _calls_on_the_reference(self) -> list[observers.KernelCall]:
        """For a backend that has tangents' kernels, but none for the forward."""
        if self.kernels_run and not any(primitive.jvp for primitive, _ in self.kernels_run):
            return []
        return [call for call in self._run(backend(REFERENCE), AS_GIVEN).forward_calls if call.primitive.jvp]

    def _measure_tangent(
        self, backend_name: str, tangent: Primitive, args: list[Any], batch_dims: int
    ) -> list[Deviation]:
        call = FlatCall(lambda *args: tangent.op(*args, backend=forced.name, batch_dims=batch_dims), args, None)
        call.varied = []
        check = KernelCheck(call, lambda outputs: [None] * len(outputs), self._rounds_once)
        comparison = check.compare(backend_name)
        if comparison.exception is not None:
            raise comparison.exception
        self.kernels_run |= check.kernels_run
        results = [result for result, is_wanted in zip(tangent.outputs, args[-1], strict=True) if is_wanted]
        return [
            replace(found, name=f"{result} of {tangent.name}", is_gradient=tangent.kind == "hvp")
            for result, found in zip(results, comparison.deviations, strict=True)
        ]
