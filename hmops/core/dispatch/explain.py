"""`explain`: which backend would serve a call, found without running a kernel."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from hmops.core.dispatch import backends
from hmops.core.dispatch.choice import Choice, choose, offer
from hmops.core.primitive import Primitive, Specs, registry, unwrap, zeros_like_spec
from hmops.core.torch_glue.torch_internals import OpOverload, TorchDispatchMode


@dataclass(frozen=True)
class Explanation:
    """A `Choice` for each primitive that a call binds, and for each of their derivatives."""

    forward: tuple[Choice, ...]
    backward: tuple[Choice, ...]
    jvp: tuple[Choice, ...] = ()
    hvp: tuple[Choice, ...] = ()

    @property
    def backend(self) -> str | None:
        """The backend of the first primitive."""
        return self.forward[0].backend

    def __str__(self) -> str:
        return "\n".join(map(str, (*self.forward, *self.backward, *self.jvp, *self.hvp)))


def explain(op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Explanation:
    """Tell which backend would run `op(*args, **kwargs)`, and why each of the others would not."""
    with torch.no_grad(), _DryRun() as dry_run:
        op(*args, **kwargs)
    if not dry_run.choices["forward"]:
        raise ValueError(f"explain: {getattr(op, '__name__', op)} calls no op made with define_op")
    return Explanation(*map(tuple, dry_run.choices.values()))


class _DryRun(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.choices: dict[str, list[Choice]] = {"forward": [], "backward": [], "jvp": [], "hvp": []}

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        primitive = registry.get(func.name())
        if primitive is None:
            return func(*args, **kwargs)
        forced, batch_dims = kwargs.get("backend", backends.AUTO), kwargs.get("batch_dims", 0)
        specs = primitive.specs(args, batch_dims)
        outputs = primitive.infer(specs)
        self.choices["forward"].append(_full_choice(primitive, forced, specs, batch_dims))
        anchor = args[primitive.names.index(primitive.anchor)]
        for kind in ("backward", "jvp", "hvp") if primitive.differentiable else ():
            derivative = getattr(primitive, kind)
            if derivative and derivative.is_registered:
                arguments = _derivative_specs(primitive, derivative, specs, outputs)
                self.choices[kind].append(_full_choice(derivative, forced, arguments, batch_dims))
            elif kind != "backward":  # an op without a backward primitive has rules for every order
                source = backends.RULE if derivative or not primitive.backward else backends.REFERENCE
                self.choices[kind].append(Choice(f"{primitive.qualname}_{kind}", source))
        return unwrap([spec and zeros_like_spec(spec, anchor, anchor.shape[:batch_dims]) for spec in outputs])


def _derivative_specs(
    forward: Primitive, derivative: Primitive, specs: dict[str, Any], outputs: Specs
) -> dict[str, Any]:
    assert derivative.vector_specs is not None
    results = (*derivative.vector_specs(specs), *outputs)
    device = specs[forward.anchor].device
    placed = [spec and spec._replace(device=device) for spec in results]
    known = specs | dict(zip((*derivative.vectors, *forward.outputs), placed, strict=True))
    known |= {name: None for name, device_types in derivative.saved_on.items() if device.type not in device_types}
    known["wanted"] = [True] * len(derivative.outputs)
    return {name: known[name] for name in derivative.names}


def _full_choice(primitive: Primitive, forced: str, specs: dict[str, Any], batch_dims: int) -> Choice:
    """The choice, with a reason also for the backends that were never asked."""
    row_axes = primitive.row_axes(specs)
    flat = primitive.flat_specs(specs, row_axes) | {"wanted": primitive.flat_outputs(primitive.infer(specs), row_axes)}
    choice, _ = choose(primitive, forced, flat, batch_dims > 0)
    passed_over = (
        f"could run it, but {choice.backend} comes first" if forced == backends.AUTO else f"{forced} is forced"
    )
    declined = dict(choice.declined)
    for name in dict.fromkeys((*backends.BUILT_IN, *primitive.kernels)):
        if name not in (choice.backend, *declined) and not (primitive.is_tangent and name == backends.REFERENCE):
            answer = offer(primitive, name, flat)
            declined[name] = answer if isinstance(answer, str) else passed_over
    return replace(choice, declined=declined)
