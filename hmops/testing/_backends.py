"""Each backend's kernels against the float64 reference, forward, backward and tangents."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.utils.deterministic
from torch import Tensor

from hmops.core.dispatch import observers
from hmops.core.dispatch.backends import AUTO, BUILT_IN, REFERENCE, BackendError, backend, forced, known_names
from hmops.core.noise import NOISY_RUNS, NoisyArithmetic, Precision
from hmops.core.primitive import Primitive
from hmops.testing._deviation import Deviation, deviation, magnitude, same_bits, slack
from hmops.testing._flat import FlatCall, Tensors, gradients, in_float64, named_tensors, normal_cotangents, random_like
from hmops.testing._poison import poisoned_memory
from hmops.testing._tangents import tangent_calls

Cotangents = Callable[[Tensors], Sequence[Tensor | None]]

_NARROW = (torch.float16, torch.bfloat16)


@dataclass(frozen=True)
class Comparison:
    """One backend on one call. `declined` is its reason for not serving the call, and `exception` what it raised."""

    backend: str
    deviations: tuple[Deviation, ...] = ()
    declined: str | None = None
    exception: Exception | None = None

    @property
    def worst(self) -> Deviation | None:
        return max(self.deviations, key=lambda found: found.ratio, default=None)

    @property
    def failed(self) -> bool:
        """Declining is no failure."""
        return self.exception is not None or any(found.ratio > 1 for found in self.deviations)

    def __str__(self) -> str:
        if self.exception is not None:
            return f"backend {self.backend} raised {type(self.exception).__name__}: {self.exception}"
        if self.failed:
            return f"backend {self.backend}: " + "; ".join(str(found) for found in self.deviations if found.ratio > 1)
        if self.declined is not None:
            return f"backend {self.backend} declined: {self.declined}"
        return f"backend {self.backend} agrees, using {self.worst.ratio if self.worst else 0:.0%} of the tolerance"


def check_backends(
    op: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: Sequence[str] | None = None,
    cotangents: Cotangents | None = None,
    rounds_once: bool = True,
) -> list[Comparison]:
    """Assert that `op(*args, **kwargs)` and its gradients agree with the float64 reference on every backend.

    So must the JVP and HVP kernels of the ops that it calls.
    A backend named in `backends` must serve the call. The rest is as in `compare_backends`, whose result it returns.
    """
    comparisons = compare_backends(op, args, kwargs, backends=backends, cotangents=cotangents, rounds_once=rounds_once)
    failures = [c for c in comparisons if c.failed or (backends is not None and c.declined is not None)]
    if failures:
        message = "\n".join(f"{FlatCall(op, args, kwargs).name}: {failure}" for failure in failures)
        raise AssertionError(message) from failures[0].exception
    return comparisons


def compare_backends(
    op: Callable[..., Any],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backends: Sequence[str] | None = None,
    cotangents: Cotangents | None = None,
    rounds_once: bool = True,
) -> list[Comparison]:
    """Measure each backend against the float64 reference, with uninitialised memory set to NaN.

    Args:
        op: A function or `Call` that uses ops made with `define_op`, and takes all of its tensors as arguments.
        args: Tensors that require grad are differentiated, or if none does, all float tensors.
        backends: By default every one. "auto" stands for the library's own choice.
        cotangents: Maps the outputs to a cotangent or None for each. By default they are normal numbers.
        rounds_once: False allows intermediate results in the narrowest dtype of the call. That is always allowed
            on `cann`, and where one op's narrow result feeds another.
    """
    if isinstance(backends, str):
        raise TypeError(f"backends is a str, expected a list such as [{backends!r}]")
    trial = Trial(FlatCall(op, args, kwargs), cotangents or normal_cotangents, rounds_once)
    names = [REFERENCE, *sorted(known_names - {AUTO, REFERENCE})] if backends is None else backends
    comparisons = [trial.compare(name) for name in names]
    added = [c for c in comparisons[1:] if c.backend not in BUILT_IN]
    if backends is None and (all(c.declined for c in comparisons[1:]) or any(c.declined for c in added)):
        # A backend may have only some of the kernels. Their mixture counts if it reaches one that has not yet run.
        measured, mixture = set(trial.kernels_run), trial.compare(AUTO)
        if mixture.failed or trial.kernels_run != measured:
            comparisons.append(mixture)
    return comparisons


def _chains_narrow_results(calls: Sequence[observers.Call]) -> bool:
    def narrow(values: Any) -> set[int]:
        return {t.untyped_storage().data_ptr() for _, t in named_tensors(values) if t.dtype in _NARROW and t.numel()}

    return bool(narrow([call.outputs for call in calls]) & narrow([call.args for call in calls]))


class Trial:
    """One call. Its cotangents and its reference results are made once, for the first backend that serves it."""

    def __init__(self, call: FlatCall, make_cotangents: Cotangents, rounds_once: bool) -> None:
        self.call, self.make_cotangents, self.rounds_once = call, make_cotangents, rounds_once
        self.originals = [tensor.clone() for tensor in call.tensors]
        self.exact_inputs = [in_float64(tensor) for tensor in call.tensors]
        self.cotangents: Sequence[Tensor | None] | None = None
        self.expected: Tensors | None = None
        self.noise = functools.cache(self._noise)
        self.kernels_run: set[tuple[str, str]] = set()

    def compare(self, name: str) -> Comparison:
        block = backend(name)
        calls: list[observers.Call] = []
        forward_calls: list[observers.Call] = []
        outputs: Tensors = ()
        grads: Tensors = ()
        declined = None
        try:
            with block, poisoned_memory(self.call.tensors), torch.enable_grad(), observers.observe(calls.append):
                try:
                    leaves = self.call.leaves(self.call.tensors)
                    outputs = self.call(*leaves)
                    forward_calls = list(calls)
                    if self.cotangents is None:
                        self.cotangents = self.make_cotangents(outputs)
                    grads = gradients(outputs, leaves, self.cotangents)
                except BackendError as error:
                    declined = str(error)
            self._check_inputs_unchanged()
            if outputs:
                self.kernels_run |= {(call.primitive.qualname, call.backend) for call in calls}
            deviations = self._measure(outputs, grads, self._is_exact(calls)) if outputs else ()
            if outputs and self._is_exact(forward_calls) and not self._is_exact(calls):
                # A backward that reads a rounded output does not excuse the forward.
                deviations = (*self._measure(outputs, (), True), *deviations[len(outputs) :])
            draw = functools.partial(random_like, generator=torch.Generator().manual_seed(2))
            for call in forward_calls if outputs or name in BUILT_IN else self._reference_calls():
                for tangent, args in tangent_calls(call, name, draw):
                    deviations += self._compare_tangent(name, tangent, args, call.batch_dims)
        except Exception as error:
            return Comparison(name, exception=error)
        if declined is None and not (calls and outputs):
            raise ValueError(f"{self.call.name} returns no result of an op made with define_op")
        return Comparison(name, deviations, declined)

    def _reference_calls(self) -> list[observers.Call]:
        """For a backend that has tangents' kernels, but none for the forward."""
        calls: list[observers.Call] = []
        with backend(REFERENCE), torch.enable_grad(), observers.observe(calls.append):
            self.call(*self.call.leaves(self.call.tensors))
        return [call for call in calls if call.primitive.jvp]

    def _compare_tangent(
        self, name: str, tangent: Primitive, args: list[Any], batch_dims: int
    ) -> tuple[Deviation, ...]:
        """The kernel is called directly, so the function under test needs no forward mode of its own."""
        call = FlatCall(lambda *args: tangent.op(*args, backend=forced.name, batch_dims=batch_dims), args, None)
        call.varied = []
        trial = Trial(call, lambda outputs: [None] * len(outputs), self.rounds_once)
        comparison = trial.compare(name)
        if comparison.exception is not None:
            raise comparison.exception
        self.kernels_run |= trial.kernels_run
        results = [result for result, is_wanted in zip(tangent.outputs, args[-1], strict=True) if is_wanted]
        return tuple(
            replace(found, name=f"{result} of {tangent.name}", is_gradient=tangent.kind == "hvp")
            for result, found in zip(results, comparison.deviations, strict=True)
        )

    def _is_exact(self, calls: Sequence[observers.Call]) -> bool:
        """Whether these calls are held to a single rounding."""
        rounds_inside = any(call.kernel.rounds_inside for call in calls) or _chains_narrow_results(calls)
        return self.rounds_once and not rounds_inside

    def _check_inputs_unchanged(self) -> None:
        for name, tensor, original in zip(self.call.names, self.call.tensors, self.originals, strict=True):
            if not same_bits(tensor, original):
                self.call.tensors = tuple(t.clone() for t in self.originals)  # the next backend is not to blame
                raise AssertionError(f"the call changed its input {name}")

    def _reference(self) -> Tensors:
        assert self.cotangents is not None
        with backend(REFERENCE), torch.enable_grad():
            leaves = self.call.leaves(self.exact_inputs)
            outputs = self.call(*leaves)
            grads = gradients(outputs, leaves, [seed if seed is None else in_float64(seed) for seed in self.cotangents])
        return tuple(result.detach() for result in (*outputs, *grads))

    def _measure(self, outputs: Tensors, grads: Tensors, rounds_once: bool) -> tuple[Deviation, ...]:
        expected = self.expected = self.expected or self._reference()
        precision = Precision.of((*self.call.tensors, *outputs), rounds_once)
        names = [f"output {i}" for i in range(len(outputs))]
        names += [f"the gradient of {self.call.names[i]}" for i in self.call.varied]
        slacks = [slack(precision, result) if result.is_floating_point() else 0.0 for result in expected]

        def measure(noise: Sequence[float]) -> tuple[Deviation, ...]:
            return tuple(
                deviation(names[i], result, expected[i], slacks[i] + 4 * noise[i], is_gradient=i >= len(outputs))
                for i, result in enumerate((*outputs, *grads))
            )

        noise = [0.0] * len(expected)
        deviations = measure(noise)
        for seed in range(NOISY_RUNS):
            if all(found.ratio <= 1 for found in deviations):
                break  # a noisy run is slow, and can only widen the tolerances
            noise = list(map(max, noise, self.noise(precision, seed)))
            deviations = measure(noise)
        return deviations

    def _noise(self, precision: Precision, seed: int) -> list[float]:
        """How far one noisy run moves each result."""
        assert self.expected is not None
        with NoisyArithmetic(precision, seed):
            pairs = list(zip(self._reference(), self.expected, strict=True))
        # A run in which the noise changed a discrete choice shows a jump, not a rounding error.
        jumped = any(not a.is_floating_point() and not torch.equal(a, b) for a, b in pairs)
        return [magnitude(a - b) if a.is_floating_point() and not jumped else 0.0 for a, b in pairs]
