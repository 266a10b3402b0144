"""A primitive: one `torch.ops` entry with its shape rule, its reference and its kernels."""

import functools
import itertools
import math
from collections import namedtuple
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from hmops.core.dispatch.backends import REFERENCE
from hmops.core.facts import Facts
from hmops.core.signature import REQUIRED, Parameter, Rule, as_tuple
from hmops.core.torch_glue.compile_cache import key_by_op
from hmops.core.torch_glue.torch_internals import OpOverload
from hmops.kernels.interface import Kernel, Spec

Specs = tuple[Spec | None, ...]

registry: dict[str, "Primitive"] = {}
# Names that stored programs and captures may still hold, and the ops that they now mean.
aliases: dict[str, str] = {}


def find_primitive(qualname: str) -> "Primitive | None":
    """The primitive that a stored name means, which may be an alias or the derivative of one."""
    stem, _, kind = qualname.rpartition("_")
    current = f"{aliases[stem]}_{kind}" if stem in aliases else aliases.get(qualname, qualname)
    return registry.get(current)


@dataclass(eq=False)
class Primitive:
    """A call's tensors have the axes [*batch, *rows, ...]; rules and kernels see [row, ...].

    vmap puts `batch_dims` axes in front of every tensor. The `row_inputs` and `row_outputs` then share any number of
    row axes: all of `anchor`'s but its last `row_ndim`.
    """

    qualname: str
    parameters: tuple[Parameter, ...]
    outputs: tuple[str, ...]
    shapes: Callable[[dict[str, Any]], Specs]
    reference: Callable[..., Any]
    anchor: str
    facts: Facts
    differentiable: tuple[str, ...] = ()
    row_ndim: int = 0
    row_inputs: frozenset[str] = frozenset()
    row_outputs: frozenset[str] = frozenset()
    host_inputs: frozenset[str] = frozenset()
    check_values: Callable[..., None] | None = None
    flops: Rule | None = None
    stages: str = ""
    # What a primitive without outputs adds into its first argument: this one's result for the others.
    adds: "Primitive | None" = None
    backward: "Primitive | None" = None
    jvp: "Primitive | None" = None
    hvp: "Primitive | None" = None
    kind: str = "forward"  # or which of those three it is, or "fusion"
    parts: tuple["Primitive", ...] = ()  # what a fusion's rule calls
    # A derivative's vectors are its cotangents and tangents: what each belongs to, and a call's Specs of them.
    vectors: dict[str, str] = field(default_factory=dict)
    vector_specs: Callable[[dict[str, Any]], Specs] | None = None
    # Inputs that arrive as zeros of the right shape, because the forward did not keep them.
    unsaved: frozenset[str] = frozenset()
    # Outputs that only backward kernels read, and the device types on which they are saved. Elsewhere they are None.
    saved_on: Mapping[str, Collection[str]] = field(default_factory=dict)
    kernels: dict[str, tuple[Kernel, str | None]] = field(default_factory=dict)
    # Options that a user's kernel must name, or else it gets only calls that leave them at their defaults.
    opt_in: tuple[str, ...] = ()
    # Its reference is a user's kernel, as `custom_vjp` makes it, and cannot be differentiated or run in float64.
    is_opaque: bool = False
    is_replaced: bool = False  # by a later definition of its op
    op: OpOverload = field(init=False)

    def __post_init__(self) -> None:
        self.name = self.qualname.partition("::")[2]
        self.is_built_in = self.qualname.startswith("hmops::")
        self.names = tuple(p.name for p in self.parameters)
        self.defaults = {p.name: p.default for p in self.parameters if p.default is not REQUIRED}
        self.default_args = tuple(list(p.default) if type(p.default) is tuple else p.default for p in self.parameters)
        self.Outputs: Any = namedtuple("Outputs", self.outputs)  # type: ignore[misc]
        self.rule = functools.cache(self._rule)
        self.kernels[REFERENCE] = Kernel(self.reference), None

    @property
    def is_tangent(self) -> bool:
        return self.kind in ("jvp", "hvp")

    @property
    def is_registered(self) -> bool:
        return registry.get(self.qualname) is self

    @property
    def saved_names(self) -> tuple[str, ...]:
        """A derivative's arguments from the forward: some of its outputs, and its own arguments."""
        return self.names[len(self.vectors) : -1]

    def replaced_error(self) -> RuntimeError:
        """For a derivative of an old definition, whose rules might call the new one."""
        return RuntimeError(f"{self.qualname} has been defined again since this forward ran, so run it again")

    def _rule(self, function: Callable[..., Any]) -> Rule:
        if self.is_tangent and function is self.reference:  # it hands the whole call on to other primitives
            rule = Rule(self.name, function, [*self.names, "backend"])
            rule.takes_none = frozenset(self.vectors)
            return rule
        offered = [*(name for name in self.names if name not in self.unsaved), "wanted", "out"]
        return Rule(self.name, function, [*offered, "backend"] if self.parts else offered)

    def with_defaults(self, args: Sequence[Any]) -> tuple[Any, ...]:
        """Every argument. In calling Python, the dispatcher leaves out the last ones that equal their defaults."""
        return *args, *self.default_args[len(args) :]

    def specs(self, args: Sequence[Any], batch_dims: int) -> dict[str, Any]:
        """The arguments by name, each tensor as the Spec of one sample."""
        args = self.with_defaults(args)
        specs = dict(zip(self.names, args, strict=True))
        anchor = specs[self.anchor]
        for parameter, value in zip(self.parameters, args, strict=True):
            if value is None and not parameter.is_optional:
                raise TypeError(f"{self.name}: {parameter.name} is None, expected Tensor")
        for name, value in specs.items():
            if not isinstance(value, Tensor):
                continue
            # A list on the meta device has no values, and would send the whole call to the fake rule.
            if value.device != anchor.device and (name not in self.host_inputs or value.is_meta):
                raise ValueError(
                    f"{self.name}: {name} is on {value.device}, expected {anchor.device} like {self.anchor}"
                )
            if not 0 <= batch_dims <= value.ndim or value.shape[:batch_dims] != anchor.shape[:batch_dims]:
                raise ValueError(f"{self.name}: {name} lacks the {batch_dims} batch axes of {self.anchor}")
            specs[name] = Spec(tuple(value.shape[batch_dims:]), value.dtype, value.device)
        return specs

    def infer(self, specs: dict[str, Any]) -> Specs:
        """Check a call and give the Specs of one sample's outputs."""
        try:
            return self.shapes(specs)
        except (ValueError, TypeError) as error:
            raise type(error)(f"{self.name}: {error}").with_traceback(error.__traceback__) from None

    def check(self, rule: Rule, values: dict[str, Any]) -> None:
        """Run `check_values`, given as a Rule, with the op's name on its complaint."""
        try:
            rule(values)
        except ValueError as error:
            name = self.name.removesuffix(f"_{self.kind}") if self.vectors else self.name
            raise ValueError(f"{name}: {error}") from None

    def row_axes(self, specs: dict[str, Any]) -> int | None:
        return specs[self.anchor].ndim - self.row_ndim if self.row_inputs else None

    def flat_specs(self, specs: dict[str, Any], row_axes: int | None) -> dict[str, Any]:
        """Specs of inputs as rules see them."""
        return {name: _flat(spec, row_axes) if name in self.row_inputs else spec for name, spec in specs.items()}

    def flat_values(self, values: dict[str, Any], row_axes: int | None) -> dict[str, Any]:
        """One sample's tensors as rules see them."""
        per_row = self.row_inputs | self.row_outputs
        return {
            name: value.reshape(math.prod(value.shape[:row_axes]), *value.shape[row_axes:])
            if name in per_row and value is not None
            else value
            for name, value in values.items()
        }

    def samples(self, values: dict[str, Any], batch_dims: int) -> Iterator[tuple[tuple[int, ...], dict[str, Any]]]:
        """Each sample's index, and its share of a call's values."""
        for index in itertools.product(*map(range, values[self.anchor].shape[:batch_dims])):
            yield index, {name: v[index] if isinstance(v, Tensor) else v for name, v in values.items()}

    def flat_outputs(self, outputs: Specs, row_axes: int | None) -> Specs:
        pairs = zip(self.outputs, outputs, strict=True)
        return self.Outputs(*(_flat(spec, row_axes) if name in self.row_outputs else spec for name, spec in pairs))

    def gives_zeros(self, specs: dict[str, Any], outputs: Specs) -> bool:
        """Whether each output is empty or an empty sum, as with no tokens. The reference would still do its loops."""
        if self.vector_specs is not None:
            return all(spec is None or 0 in spec.shape for spec in self.vector_specs(specs))
        return bool(outputs and all(spec is None or 0 in spec.shape for spec in outputs)) or any(
            spec is not None and (position := self.facts.position(name, axis)) and spec.shape[position] == 0
            for axis in self.facts.summed_axes(specs)
            for name, spec in specs.items()
        )

    def absent_vectors(self, rule: Rule, specs: dict[str, Any]) -> dict[str, Spec]:
        """The cotangents and tangents that are None, and that `rule` must get as zeros."""
        if self.vector_specs is None:
            return {}
        pairs = zip(self.vectors, self.vector_specs(specs), strict=True)
        return {name: spec for name, spec in pairs if spec and specs[name] is None and name not in rule.takes_none}

    def conform(self, results: Any, expected: Specs, like: Tensor, source: str) -> list[Tensor | None]:
        """A rule's results, rounded once to the dtypes that the shape rule promised. None stands for zeros."""
        results = as_tuple(results) if self.outputs else ()
        if len(results) != len(expected):
            raise RuntimeError(f"{self.name}: {source} gave {len(results)} results, expected {self.outputs}")
        conformed: list[Tensor | None] = []
        for name, result, spec in zip(self.outputs, results, expected, strict=True):
            if spec is None:
                conformed.append(None)
            elif result is None and self.vectors:
                conformed.append(like.new_zeros(spec.shape, dtype=spec.dtype))
            elif (
                not isinstance(result, Tensor)
                or result.shape != spec.shape
                or result.is_floating_point() != spec.dtype.is_floating_point
            ):
                found = f"{result.dtype} {list(result.shape)}" if isinstance(result, Tensor) else type(result).__name__
                promised = f"{spec.dtype} {list(spec.shape)}"
                raise RuntimeError(f"{self.name}: {source} gave {name} as {found}, but the shape rule says {promised}")
            else:
                conformed.append(result.to(spec.dtype))
        return conformed

    def fake(self, *args: Any, backend: str = "", batch_dims: int = 0) -> Any:
        outputs = self.infer(self.specs(args, batch_dims))
        key_by_op(self.qualname, outputs, self.is_built_in)
        anchor = args[self.names.index(self.anchor)]
        batch = anchor.shape[:batch_dims]
        return unwrap([spec and anchor.new_empty((*batch, *spec.shape), dtype=spec.dtype) for spec in outputs])


def _flat(spec: Spec | None, row_axes: int | None) -> Spec | None:
    return spec and spec._replace(shape=(math.prod(spec.shape[:row_axes]), *spec.shape[row_axes:]))


def zeros_like_spec(spec: Spec, like: Tensor, batch: Sequence[int] = ()) -> Tensor:
    """Zeros that take no memory."""
    return like.new_zeros((), dtype=spec.dtype).expand((*batch, *spec.shape))


def unwrap(outputs: Sequence[Tensor | None]) -> Any:
    """Outputs as the dispatcher wants them: None, one bare, or a tuple."""
    return tuple(outputs) if len(outputs) > 1 else outputs[0] if outputs else None


def spec_of(tensor: Tensor) -> Spec:
    return Spec(tuple(tensor.shape), tensor.dtype, tensor.device)


def is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
