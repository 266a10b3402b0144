"""Calls of the JVP and HVP kernels that go with a forward call."""

from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor

from hmops.core.dispatch import observers
from hmops.core.dispatch.backends import RULE
from hmops.core.dispatch.execution import DispatchPlan
from hmops.core.primitive import Primitive, is_float


def tangent_calls(
    call: observers.KernelCall, backend: str, draw: Callable[[Tensor], Tensor]
) -> Iterator[tuple[Primitive, list[Any]]]:
    """Each that `backend` has a kernel for, with its arguments. The inputs that require grad get drawn tangents."""
    forward = call.primitive
    values: dict[str, Any] = dict(zip((*forward.names, *forward.outputs), (*call.args, *call.outputs), strict=True))
    moved = {name for name in forward.differentiable if values[name] is not None and values[name].requires_grad}
    if not moved or forward.backward is None:
        return
    moved |= {name for name in forward.outputs if f"d_{name}" in forward.backward.vectors}
    values = {name: value.detach() if is_float(value) else value for name, value in values.items()}
    for tangent in (forward.jvp, forward.hvp):
        if tangent is not None and tangent.is_registered:
            drawn = {name: draw(values[like]) if like in moved else None for name, like in tangent.vectors.items()}
            wanted = [name.removeprefix("t_").removeprefix("d_") in moved - tangent.unsaved for name in tangent.outputs]
            rest = [*(values[name] for name in tangent.saved_names), wanted]
            plan = DispatchPlan(tangent, [*drawn.values(), *rest], backend, call.batch_dims)
            if plan.backend != RULE:
                yield tangent, [*drawn.values(), *rest]
                optional = [name for name in drawn if name in plan.kernel.takes_none and drawn[name] is not None]
                for absent in optional[::2], optional[1::2]:  # so that each is None once
                    if absent:
                        yield tangent, [*(drawn | dict.fromkeys(absent)).values(), *rest]
