"""Running a primitive on real tensors. All that follows from shapes alone is worked out once and cached."""

import itertools
import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import methodcaller
from typing import Any

import torch
from torch import Tensor

from hmops.core.dispatch import observers
from hmops.core.dispatch.backends import AUTO, REFERENCE, RULE, BackendError
from hmops.core.dispatch.choice import choose, warn_of_fallback, warn_once
from hmops.core.dispatch.closures import run_watched
from hmops.core.dispatch.mutation import run_without_mutation
from hmops.core.dispatch.storage import check_storage
from hmops.core.primitive import Primitive, unwrap, zeros_like_spec
from hmops.core.signature import Rule
from hmops.core.torch_glue.torch_internals import autocast_disabled, is_profiling
from hmops.kernels.graph_capture import GraphCaptureError, is_capturing
from hmops.kernels.interface import Kernel, Unusable

_CHECK_DEVICE_VALUES = os.environ.get("HMOPS_CHECK_VALUES", "0") not in ("", "0")
_MAX_PLANS = 4096  # token counts that change every step must not grow the cache for ever
_plans: dict[tuple[Any, ...], "DispatchPlan"] = {}


def forget_plans() -> None:
    """Call after anything that changes which backend would be chosen."""
    _plans.clear()


def _allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    sizes: Any = shape or [()]  # torch parses loose sizes faster than a tuple
    return partial(torch.empty, *sizes, dtype=dtype, device=device)


def _reshaper(old: tuple[int, ...], new: tuple[int, ...], samples: tuple[int, ...]) -> Callable[[Tensor], Tensor]:
    if new == (1, *old):  # quicker, which shows where a dozen inputs have no row axis
        return methodcaller("unsqueeze", len(samples))
    return methodcaller("reshape", *samples, *new)


def _fill_with_zeros(out: Any, **_: Any) -> None:
    for tensor in out:
        if tensor is not None:
            tensor.zero_()


def why_not_capturable(primitive: Primitive, specs: dict[str, Any], kernel: Kernel) -> str | None:
    """A replay repeats a call's launches and nothing else, so no list may pass through the host."""
    lists = sorted(name for name in primitive.host_inputs if specs[name] is not None)
    if not lists or specs[primitive.anchor].device.type == "cpu":
        return None
    if on_host := [name for name in lists if specs[name].device.type == "cpu"]:
        return f"{on_host[0]} is on the host, so replays would keep this step's values. Give it on the device"
    if kernel is primitive.kernels[REFERENCE][0]:
        return f"it runs on the reference, which may read {lists[0]} on the host. hmops.explain tells why"
    if kernel.reads_lists:
        return f"its kernel reads {lists[0]} on the host. Choose another with hmops.backend"
    if _CHECK_DEVICE_VALUES and primitive.check_values:
        return f"HMOPS_CHECK_VALUES reads {lists[0]} on the host"
    return None


class DispatchPlan:
    """How to serve every call with these shapes, dtypes, devices and options."""

    def __init__(
        self,
        primitive: Primitive,
        args: Sequence[Any],
        backend: str,
        batch_dims: int,
        failed: Mapping[Kernel, str] = {},
    ) -> None:
        specs = primitive.specs(args, batch_dims)
        outputs = primitive.infer(specs)
        row_axes = primitive.row_axes(specs)
        flat = primitive.flat_specs(specs, row_axes)
        self.primitive, self.forced, self.failed = primitive, backend, failed
        self.wanted = primitive.flat_outputs(outputs, row_axes)
        choice, kernel = choose(primitive, backend, {**flat, "wanted": self.wanted}, batch_dims > 0, failed)
        if choice.backend is None or kernel is None:
            raise BackendError(f"{primitive.name}: the forced backend {backend!r} {choice.declined[backend]}")
        warn_of_fallback(choice, primitive.facts.part_of)
        self.backend, self.chosen = choice.backend, kernel
        if self.backend in (REFERENCE, RULE) and primitive.gives_zeros(specs, outputs):
            kernel = Kernel(_fill_with_zeros)
        self.kernel = primitive.rule(kernel.run)
        if ignored := set(primitive.vectors) - set(self.kernel.names):
            raise TypeError(f"{primitive.name}: the {self.backend} kernel does not take {', '.join(sorted(ignored))}")
        has_derivatives = primitive.differentiable or primitive.vectors
        self.may_close_over = bool(has_derivatives) and not primitive.is_built_in
        is_users = not primitive.is_built_in or (self.backend in primitive.kernels and self.backend != REFERENCE)
        self.call_kernel: Any = self._call_users_kernel if is_users and primitive.outputs else self.kernel
        self.fills_out = "out" in self.kernel.names
        self.batch = tuple(args[primitive.names.index(primitive.anchor)].shape[:batch_dims])
        # Nested vmaps become one axis. That may copy a shared operand, as in torch's own rules, which for our CPU
        # kernels would cost more than a loop over the outer axes.
        self.merges = kernel.takes_samples and batch_dims > 1 and (self.backend != "cpu" or "cpu" in primitive.kernels)
        seen = (math.prod(self.batch),) if self.merges else self.batch[-1:]
        self.samples = seen if kernel.takes_samples else ()  # the axis that the kernel sees, if any
        self.zeros = list(primitive.flat_specs(primitive.absent_vectors(self.kernel, specs), row_axes).items())
        self.reshapes = [
            (name, _reshaper(specs[name].shape, flat[name].shape, self.samples))
            for name in primitive.row_inputs
            if flat[name] != specs[name]
        ]
        self.expected = tuple(spec and spec._replace(shape=(*self.samples, *spec.shape)) for spec in self.wanted)
        self.views = (
            [spec and (*self.samples, *spec.shape) for spec in self.wanted] if row_axes not in (None, 1) else []
        )
        self.outputs = tuple(spec and spec._replace(shape=(*self.batch, *spec.shape)) for spec in outputs)
        device = specs[primitive.anchor].device
        self.device, self.not_capturable = device, why_not_capturable(primitive, specs, kernel)
        self.allocators = [spec and _allocator(spec.shape, spec.dtype, device) for spec in self.outputs]
        on_host = all(specs[name] is None or specs[name].device.type == "cpu" for name in primitive.host_inputs)
        checks = primitive.check_values and (on_host or _CHECK_DEVICE_VALUES)
        self.check = primitive.rule(primitive.check_values) if checks else None
        if self.check and any(specs[name] is None for name in self.check.needs_tensor & primitive.host_inputs):
            self.check = None

    def run(self, args: Sequence[Any]) -> Sequence[Tensor | None]:
        if self.not_capturable and is_capturing(self.device):
            raise GraphCaptureError(f"{self.primitive.name} cannot be captured in a graph: {self.not_capturable}.")
        if not self.fills_out and self.batch == self.samples and 0 not in self.batch:
            return self._own(self._run_sample(args, ()), args)
        if not self.fills_out and self.merges and 0 not in self.batch:
            return self._own(self._run_sample(self._merged(args), ()), args)
        outputs = [allocate and allocate() for allocate in self.allocators]
        if 0 in self.batch:
            return outputs
        if self.merges:
            self._run_sample(self._merged(args), self._merged(outputs))
            return outputs
        if self.batch == self.samples:
            self._run_sample(args, outputs)
            return outputs
        # This loop is inside the op, so a compiled graph does not depend on the batch size.
        for index in itertools.product(*map(range, self.batch[:-1] if self.samples else self.batch)):
            targets = [None if output is None else output[index] for output in outputs]
            results = self._run_sample([arg[index] if isinstance(arg, Tensor) else arg for arg in args], targets)
            for target, result in zip(targets, results, strict=False):
                if target is not None and result is not None:
                    target.copy_(result.reshape(target.shape))
        return outputs

    def run_profiled(self, args: Sequence[Any]) -> Sequence[Tensor | None]:
        with torch.profiler.record_function(f"{self.primitive.qualname}[{self.backend}]"):
            return self.run(args)

    def after_failure(self, error: Unusable, args: Sequence[Any], forced: str) -> "DispatchPlan":
        """The plan of the next kernel. It allocates its own outputs, so nothing half-written is seen."""
        plan = DispatchPlan(self.primitive, args, forced, len(self.batch), {**self.failed, self.chosen: str(error)})
        if forced != AUTO and plan.backend != self.backend:
            raise BackendError(f"{self.primitive.name}: the forced backend {forced!r} {error}") from error
        if plan.backend != REFERENCE:  # else it has warned of that, with this reason
            successor = plan.chosen.name if plan.backend == self.backend else plan.backend
            message = f"{self.primitive.qualname} runs on {successor}, because {self.backend} {error}"
            warn_once(message, key=f"{self.primitive.qualname} {self.backend}")
        return plan

    def _merged(self, values: Sequence[Any]) -> list[Any]:
        return [value.flatten(0, len(self.batch) - 1) if isinstance(value, Tensor) else value for value in values]

    def _call_users_kernel(self, values: dict[str, Any]) -> Any:
        kernel = self._call_watched if self.may_close_over else self.kernel
        try:
            return run_without_mutation(self.primitive.name, kernel, values)
        except RuntimeError as error:
            if "does not have a grad_fn" not in str(error):
                raise
            raise RuntimeError(
                f"{self.primitive.name}: autograd records nothing inside a rule or kernel. Use torch.func.vjp there."
            ) from error

    def _call_watched(self, values: dict[str, Any]) -> Any:
        """A user's kernel is watched until a call shows that it closes over no Parameter."""
        is_plain_torch = self.chosen.run is self.primitive.reference and not self.primitive.is_opaque
        results, self.may_close_over = run_watched(self.primitive.name, self.kernel, values, may_detach=is_plain_torch)
        return results

    def _run_sample(self, args: Sequence[Any], targets: Sequence[Any]) -> Sequence[Tensor | None]:
        """Fill `targets`, or return the results if the kernel allocates its own."""
        primitive = self.primitive
        values = dict(zip(primitive.names, args))  # noqa: B905 (the schema fixes the count)
        for name, reshape in self.reshapes:
            values[name] = reshape(values[name])
        for name, spec in self.zeros:
            values[name] = zeros_like_spec(spec, values[primitive.anchor], self.samples)
        values["wanted"], values["backend"] = self.wanted, self.forced
        if self.check and self.samples:
            self._check_samples(self.check, values)
        elif self.check:
            primitive.check(self.check, values)
        if not self.fills_out:
            source = f"the {self.backend} kernel"
            return primitive.conform(self.call_kernel(values), self.expected, values[primitive.anchor], source)
        if self.views:
            pairs = zip(targets, self.views, strict=True)
            targets = [None if shape is None else target.view(*shape) for target, shape in pairs]
        values["out"] = tuple.__new__(primitive.Outputs, targets)
        self.call_kernel(values)
        return ()

    def _check_samples(self, check: Rule, values: dict[str, Any]) -> None:
        lists = [values[name] for name in self.primitive.host_inputs if values[name] is not None]
        # The built-in checks read no other tensor's values.
        are_shared = self.primitive.is_built_in and all(tensor.stride(0) == 0 for tensor in lists)
        for i in range(1 if are_shared else self.samples[0]):
            sample = {name: v[i] if isinstance(v := values[name], Tensor) else v for name in check.names}
            self.primitive.check(check, sample)

    def _own(self, results: Sequence[Tensor | None], args: Sequence[Any]) -> list[Tensor | None]:
        """Results as the fake rule describes them: contiguous, and sharing memory with nothing."""
        taken = {arg.untyped_storage().data_ptr() for arg in args if isinstance(arg, Tensor)}
        owned: list[Tensor | None] = []
        for result, spec in zip(results, self.outputs, strict=True):
            if result is not None and spec is not None:
                shared = result.untyped_storage().data_ptr() in taken
                if shared or result.storage_offset() or not result.is_contiguous():
                    result = result.clone(memory_format=torch.contiguous_format)
                taken.add(result.untyped_storage().data_ptr())
                # A fresh header: autograd forbids in-place changes to a view made inside an op.
                result = result.new_empty(0).set_(result.untyped_storage(), 0, spec.shape)  # type: ignore[call-overload]
            owned.append(result)
        return owned


def executor(primitive: Primitive) -> Callable[..., Any]:
    """The primitive's kernel for every device."""
    name, names, defaults = primitive.name, primitive.names, primitive.default_args
    tensors = [i for i, parameter in enumerate(primitive.parameters) if parameter.is_tensor]
    lists = [i for i, parameter in enumerate(primitive.parameters) if "[]" in parameter.type]

    def execute(*args: Any, backend: str = AUTO, batch_dims: int = 0) -> Any:
        args += defaults[len(args) :]
        check_storage(name, names, args, tensors)
        parts: list[Any] = [*args, primitive, backend, batch_dims]
        for i in tensors:
            if (tensor := parts[i]) is not None:
                parts[i] = tensor.shape, tensor.dtype, tensor.device
        for i in lists:
            parts[i] = parts[i] if parts[i] is None else tuple(parts[i])
        key = tuple(parts)
        plan = _plans.get(key)
        if plan is None:
            if len(_plans) >= _MAX_PLANS:
                forget_plans()
            plan = _plans[key] = DispatchPlan(primitive, args, backend, batch_dims)
        with autocast_disabled():
            if not primitive.outputs:
                for hook in observers.before_mutation:
                    hook(primitive, args[0])
            while True:
                try:
                    outputs = plan.run_profiled(args) if is_profiling() else plan.run(args)
                    break
                except Unusable as error:
                    plan = _plans[key] = plan.after_failure(error, args, backend)
            for observer in observers.active:
                observer(observers.KernelCall(primitive, plan.backend, args, tuple(outputs), batch_dims, plan.chosen))
        return unwrap(outputs)

    return execute
