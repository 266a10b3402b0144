"""Which kernel serves a call, and why the others do not."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

from hmops.core.dispatch import backends
from hmops.core.dispatch.backends import AUTO, REFERENCE, RULE
from hmops.kernels.interface import Kernel, Spec

if TYPE_CHECKING:
    from hmops.core.primitive import Primitive

NO_KERNEL = "has no kernel for this op"
_NO_FLOAT64 = "has no float64 kernels"
_warned: set[str] = set()


@dataclass(frozen=True)
class Choice:
    """`backend` would run `primitive`, or is None if the forced one cannot. `declined` has the others' reasons."""

    primitive: str
    backend: str | None
    declined: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        reasons = "".join(f"\n  {name}: {reason}" for name, reason in self.declined.items())
        return f"{self.primitive} runs on {self.backend or 'no backend'}{reasons}"


def warn_once(message: str, key: str | None = None) -> None:
    if (key or message) not in _warned:
        _warned.add(key or message)
        warnings.warn(message, stacklevel=3)


def _listed(primitive: Primitive, name: str, specs: dict[str, Any]) -> list[Kernel] | str:
    """One backend's kernels for this op and device, best first, or why it has none."""
    device = specs[primitive.anchor].device
    has_float64 = any(isinstance(spec, Spec) and spec.dtype == torch.float64 for spec in specs.values())
    if name in primitive.kernels:
        kernel, device_type = primitive.kernels[name]
        if device_type not in (None, device.type):
            return f"runs on {device_type} tensors, not {device.type}"
        return _NO_FLOAT64 if has_float64 and name != REFERENCE else [kernel]
    if name not in backends.BUILT_IN or not primitive.is_built_in:
        return NO_KERNEL
    if has_float64:
        return _NO_FLOAT64
    package = backends.load(name)
    if reason := package.unavailable(device):
        return reason
    if not (kernels := package.kernels().get(primitive.name)):
        return NO_KERNEL
    for_this_chip = [kernel for kernel in kernels if not kernel.chips or package.chip() in kernel.chips]
    return for_this_chip or f"{NO_KERNEL} on the {package.chip()}"


def offer(primitive: Primitive, name: str, specs: dict[str, Any], failed: Mapping[Kernel, str] = {}) -> Kernel | str:
    """One backend's best kernel for this call, or its reasons for declining."""
    if isinstance(kernels := _listed(primitive, name, specs), str):
        return kernels
    reasons: dict[str, str] = {}
    for kernel in kernels:
        if not (reason := failed.get(kernel) or (kernel.declines and primitive.rule(kernel.declines)(specs))):
            return kernel
        reasons.setdefault(reason, f"{reason} (for {kernel.name})")
    return next(iter(reasons)) if len(reasons) == 1 else ", or ".join(reasons.values())


def _has_a_users_kernel(primitive: Primitive, device_type: str) -> bool:
    return any(name != REFERENCE and serves in (None, device_type) for name, (_, serves) in primitive.kernels.items())


def choose(
    primitive: Primitive, forced: str, specs: dict[str, Any], mapped: bool = False, failed: Mapping[Kernel, str] = {}
) -> tuple[Choice, Kernel | None]:
    """`mapped` tells that the call has batch axes, and `failed` has the kernels that proved unusable for it."""
    if forced not in backends.known_names:
        raise ValueError(f"{primitive.name}: {backends.unknown_backend(forced)}")
    device_type = specs[primitive.anchor].device.type
    built_in = backends.ORDER.get(device_type, ())
    if primitive.is_opaque:
        names = [REFERENCE]  # its pair is all that it has, so there is no choice to force
    elif any(isinstance(spec, Spec) and 0 in spec.shape for spec in specs.values()):
        names = [REFERENCE]  # there is no work to launch, so no kernel has to cope with empty operands
    elif primitive.parts and forced != REFERENCE:
        fused = built_in if forced == AUTO else (forced,)
        passes_over_a_user = any(_has_a_users_kernel(part, device_type) for part in primitive.parts)
        names = [*(() if passes_over_a_user else fused), RULE, REFERENCE]
    elif forced != AUTO:
        names = [forced, REFERENCE] if primitive.is_tangent else [forced]  # a rule's ops stay on the forced backend
    else:
        names = [*(name for name in primitive.kernels if name not in (REFERENCE, *built_in)), *built_in, REFERENCE]

    def cheaper_later(kernel: Kernel, later: Sequence[str]) -> str | None:
        reason = kernel.defers and primitive.rule(kernel.defers)(specs)
        loops = mapped and not kernel.takes_samples
        for name in later if reason or loops else ():
            other = offer(primitive, name, specs, failed)
            if isinstance(other, Kernel) and (reason or other.takes_samples):
                return f"defers to {name}: {reason or 'it would take the samples one by one'}"
        return None

    declined: dict[str, str] = {}
    for position, name in enumerate(names):
        answer = offer(primitive, name, specs, failed)
        if isinstance(answer, Kernel) and name in built_in and name not in primitive.kernels:
            answer = cheaper_later(answer, names[position + 1 : -1]) or answer
        if isinstance(answer, Kernel):
            backend = RULE if primitive.is_tangent and name == REFERENCE else name
            return Choice(primitive.qualname, backend, declined), answer
        declined[name] = answer
    return Choice(primitive.qualname, None, declined), None


def warn_of_fallback(choice: Choice, op: str) -> None:
    """The reference is expected for float64, and where nobody wrote a kernel."""
    expected = NO_KERNEL, _NO_FLOAT64
    surprises = [f"{name} {why}" for name, why in choice.declined.items() if not why.startswith(expected)]
    if choice.backend == REFERENCE and surprises:
        message = f"{choice.primitive} falls back to the slow reference: {'; '.join(surprises)}"
        warn_once(message, key=op)
