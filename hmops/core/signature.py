"""Op schemas read from annotations, and rules that ask for their arguments by name."""

import inspect
import json
import numbers
import operator
import sys
import types
import typing
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

_SCHEMA_TYPES: dict[Any, str] = {
    Tensor: "Tensor",
    int: "int",
    typing.Annotated[int, "size"]: "SymInt",  # a graph is not tied to its value
    float: "float",
    bool: "bool",
    str: "str",
    torch.dtype: "ScalarType",
    list[int]: "int[]",
    Sequence[int]: "int[]",
    tuple[int, ...]: "int[]",
}
_PYTHON_TYPES: dict[str, type | tuple[type, ...]] = {
    "Tensor": Tensor,
    "int": (numbers.Integral, torch.SymInt),
    "SymInt": (numbers.Integral, torch.SymInt),
    "float": (numbers.Real, torch.SymFloat, torch.SymInt),
    "bool": bool,
    "str": str,
    "ScalarType": torch.dtype,
    "int[]": (list, tuple),
}


REQUIRED: Any = inspect.Parameter.empty


class Parameter(NamedTuple):
    name: str
    type: str  # as a schema spells it
    default: Any = REQUIRED

    @property
    def spelled_default(self) -> str | None:
        """The default as a schema spells it. A schema has no word for some, such as an infinity."""
        value, kind = self.default, self.type.rstrip("?")
        if value is None:
            return "None" if self.is_optional else None
        if kind == "str":
            return json.dumps(value) if isinstance(value, str) and value.isascii() and value.isprintable() else None
        if kind == "int[]":
            return str(list(map(int, value))) if isinstance(value, (list, tuple)) else None
        if kind not in ("int", "SymInt", "float", "bool") or not isinstance(value, numbers.Real):
            return None
        number = (self.number_type or bool)(value) if abs(float(value)) < 2**63 else None
        return repr(number) if number == value else None

    @property
    def is_tensor(self) -> bool:
        return self.type.startswith("Tensor")

    @property
    def is_optional(self) -> bool:
        return self.type.endswith("?")

    @property
    def number_type(self) -> Any:
        return {"int": int, "SymInt": int, "float": float, "int[]": int}.get(self.type.rstrip("?"))

    def check_type(self, op: str, value: object) -> None:
        expected = "Tensor" if self.is_tensor else self.type.rstrip("?")
        if not isinstance(value, _PYTHON_TYPES[expected]) and not (value is None and self.is_optional):
            alternative = " or None" if self.is_optional else ""
            raise TypeError(f"{op}: {self.name} is a {type(value).__name__}, expected {expected}{alternative}")
        for number in value if isinstance(value, (list, tuple)) else [value]:
            limit = 2**63 if self.number_type is int else sys.float_info.max
            if self.number_type and isinstance(number, numbers.Integral) and not -limit <= int(number) < limit:
                raise ValueError(f"{op}: {self.name} is {value}, expected what fits in 64 bits")


def _annotations(function: Callable[..., Any]) -> dict[str, Any]:
    return {name: p.annotation for name, p in inspect.signature(function, eval_str=True).parameters.items()}


def _without_none(annotation: Any) -> tuple[Any, bool]:
    members = typing.get_args(annotation)
    if typing.get_origin(annotation) in (typing.Union, types.UnionType) and type(None) in members:
        others = [member for member in members if member is not type(None)]
        return others[0] if len(others) == 1 else annotation, True
    return annotation, False


def parameters_of(op: str, function: Callable[..., Any], skip: Collection[str] = ()) -> tuple[Parameter, ...]:
    parameters = []
    for name, declared in inspect.signature(function, eval_str=True).parameters.items():
        if name in skip:
            continue
        if declared.kind not in (declared.POSITIONAL_OR_KEYWORD, declared.KEYWORD_ONLY):
            raise TypeError(f"{op}: arguments are passed by name, so {name} cannot be starred or come before a /")
        base, optional = _without_none(declared.annotation)
        if origin := typing.get_origin(base):  # typing.List[int] is list[int]
            base = origin[typing.get_args(base)] if origin in (list, tuple, Sequence) else base
        if base not in _SCHEMA_TYPES:
            raise TypeError(
                f"{op}: annotate {name} as Tensor, int, float, bool, str, torch.dtype or Sequence[int], "
                "or one of them | None"
            )
        parameters.append(Parameter(name, _SCHEMA_TYPES[base] + "?" * optional, declared.default))
    return tuple(parameters)


def schema(parameters: Sequence[Parameter], returns: Sequence[str]) -> str:
    """Every primitive ends in the forced backend and the count of leading axes that vmap has added.

    The last parameters keep their defaults, so a program that was stored before they were added still calls the op.
    """
    declared = [f"{p.type} {p.name}" for p in parameters]
    for i in reversed(range(len(parameters))):
        if (default := parameters[i].spelled_default) is None:
            break
        declared[i] += f"={default}"
    arguments = ", ".join(declared)
    return f'({arguments}, *, str backend="auto", int batch_dims=0) -> ({", ".join(returns)})'


class Rule:
    """A function that receives, out of a call's values, those that its parameters name. `**rest` takes the others."""

    def __init__(self, op: str, function: Callable[..., Any], offered: Collection[str]) -> None:
        self.function = function
        parameters = inspect.signature(function).parameters.values()
        declared = [p for p in parameters if p.kind is not p.VAR_KEYWORD]
        unknown = [p.name for p in declared if p.name not in offered and p.default is p.empty]
        if unknown:
            label = getattr(function, "__name__", "a rule")
            raise TypeError(f"{op}: {label} asks for {', '.join(unknown)}; it may ask for {', '.join(offered)}")
        self.names = tuple(p.name for p in declared if p.name in offered)
        if len(declared) < len(parameters):
            self.names += tuple(name for name in offered if name not in (*self.names, "wanted", "out"))
        annotations = _annotations(function)
        self.takes_none = frozenset(name for name, hint in annotations.items() if _without_none(hint)[1])
        self.needs_tensor = frozenset(name for name, hint in annotations.items() if hint is Tensor)
        by_position = [p.name for p in declared if p.kind is p.POSITIONAL_OR_KEYWORD]
        is_positional = len(self.names) > 1 and list(self.names) == by_position
        self._pick = operator.itemgetter(*self.names) if is_positional else None

    def __call__(self, values: dict[str, Any]) -> Any:
        if self._pick:  # a microsecond quicker than keywords, which shows in a one-token call
            return self.function(*self._pick(values))
        return self.by_keyword(values)

    def by_keyword(self, values: dict[str, Any]) -> Any:
        """The form of a call that Dynamo can trace."""
        return self.function(**{name: values[name] for name in self.names})


def as_tuple(results: Any) -> tuple[Any, ...]:
    """A rule may return its one result bare. A Spec is a tuple too, hence the test for `dtype`."""
    return (results,) if results is None or hasattr(results, "dtype") else tuple(results)
