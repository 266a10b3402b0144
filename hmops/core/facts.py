"""What an op declares about itself beyond its mathematics. The generic layers know nothing else about it."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from hmops.core.signature import Rule
from hmops.kernels.interface import Spec

UNNAMED = "_"


@dataclass(frozen=True)
class Facts:
    """`define_op` describes each field. A forward and its backward share them, and `d_<name>` lies as `name` does."""

    part_of: str
    axes: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    tokens: tuple[str, ...] = ()
    independent: tuple[str, ...] = ()
    summed: tuple[str, ...] | Rule = ()
    gathered: tuple[str, ...] = ()
    on_shard: Rule | None = None
    constants: Collection[str] = ()
    padding: Rule | None = None
    masks: Collection[str] = ()
    selects: Mapping[str, Rule] = field(default_factory=dict)
    example: Callable[..., Any] | None = None

    def axes_of(self, name: str) -> tuple[str, ...]:
        """A tensor's named axes. They are its last: vmap's and the row axes come before them."""
        return self.axes.get(name) or self.axes.get(name.removeprefix("d_"), ())

    def position(self, name: str, *candidates: str) -> int | None:
        """Where the tensor first has one of these axes, counted from the end."""
        axes = self.axes_of(name)
        return next((i - len(axes) for i, axis in enumerate(axes) if axis in candidates), None)

    def summed_axes(self, call: dict[str, Any]) -> tuple[str, ...]:
        return tuple(self.summed(call).split()) if isinstance(self.summed, Rule) else self.summed

    def check(self, call: dict[str, Any], outputs: Mapping[str, Spec | None], leading: Mapping[str, int]) -> None:
        """A false declaration would make a sharded call silently wrong. `leading` counts each tensor's row axes."""
        sizes: dict[str, tuple[str, int]] = {}
        for name, spec in (call | dict(outputs)).items():
            if name not in self.axes or spec is None:
                continue
            shape = spec.shape[leading.get(name, 0) :]
            if len(shape) != len(self.axes[name]):
                raise ValueError(f"{name} has shape {list(spec.shape)}, expected the axes {' '.join(self.axes[name])}")
            for axis, size in zip(self.axes[name], shape, strict=True):
                if axis != UNNAMED and isinstance(size, int) and sizes.setdefault(axis, (name, size))[1] != size:
                    other, expected = sizes[axis]
                    raise ValueError(f"{name} has {size} along {axis}, expected {expected} like {other}")
        for name, spec in outputs.items():
            is_float = spec is not None and spec.dtype.is_floating_point
            for axis in () if spec is None else self.independent if is_float else self.summed_axes(call):
                if axis not in self.axes_of(name):
                    kind = "independent, so a float" if is_float else "summed, so an integer"
                    raise ValueError(f"the axis {axis} is {kind} output must have it, but {name} lacks it")


def parse_axes(op: str, axes: Mapping[str, str], **uses: str) -> dict[str, tuple[str, ...]]:
    """Keys and values are names with spaces between them. `uses` are the options that list some of the axes."""
    for option, text in [*(("axes", value) for value in axes.values()), *uses.items()]:
        if not isinstance(text, str):
            raise TypeError(f"{op}: {option} holds a {type(text).__name__}, expected names with spaces between them")
    parsed = {name: tuple(value.split()) for names, value in axes.items() for name in names.split()}
    for option, text in uses.items():
        for axis in text.split():
            if axis == UNNAMED or not any(axis in names for names in parsed.values()):
                raise ValueError(f"{op}: {option} holds {axis}, expected an axis that `axes` names")
            if option != "tokens" and any(names.count(axis) > 1 for names in parsed.values()):
                raise ValueError(f"{op}: {option} holds {axis}, which one tensor has twice")
    return parsed
