"""Any call, seen as a function from tensors to tensors."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from hmops.core.op import Op
from hmops.core.primitive import registry

Tensors = tuple[Tensor, ...]


class Mismatch(AssertionError):
    """A check's own finding, as against an exception of the code under test."""


def named_tensors(value: Any, name: str = "") -> Iterator[tuple[str, Tensor]]:
    """The tensors in nested tuples, lists and dicts."""
    if isinstance(value, Tensor):
        yield name, value
    elif isinstance(value, (tuple, list, dict)):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from named_tensors(item, f"{name}[{key!r}]")


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, (tuple, list)):
        items = [map_tensors(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def name_of(fn: Callable[..., Any]) -> str:
    if isinstance(owner := getattr(fn, "__self__", None), type):  # as an autograd.Function's `apply` has
        return f"{owner.__name__}.{fn.__name__}"
    return getattr(fn, "__name__", type(fn).__name__)


def parameter_names(fn: Callable[..., Any] | None) -> list[str]:
    """Of the positional parameters, as far as they are known."""
    if isinstance(fn, Op):
        return list(registry[fn.primitive.name()].names)
    try:
        parameters = inspect.signature(fn).parameters.values() if fn else ()
    except (TypeError, ValueError):  # torch's built-in functions have no signature
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


class FlatCall:
    """`tensors` are the call's own, and `varied` the positions of those to differentiate.

    `reference`, the same function in plain torch, lends its parameters' names if `fn` shows none.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any] | None,
        reference: Callable[..., Any] | None = None,
    ) -> None:
        if not isinstance(args, (tuple, list)):
            raise TypeError(f"args is a {type(args).__name__}, expected a tuple of arguments")
        if isinstance(fn, partial):
            args, kwargs = (*fn.args, *args), {**fn.keywords, **(kwargs or {})}
            fn = fn.func
        self.fn, self.reference, self.arguments = fn, reference, (tuple(args), dict(kwargs or {}))
        self.name = name_of(fn)
        known = parameter_names(fn) or parameter_names(reference)
        values = [(known[i] if i < len(known) else f"argument {i}", arg) for i, arg in enumerate(args)]
        values += self.arguments[1].items()
        named = [pair for name, value in values for pair in named_tensors(value, name)]
        self.names = [name for name, _ in named]
        self.tensors = tuple(tensor.detach() for _, tensor in named)
        marked = [i for i, (_, tensor) in enumerate(named) if tensor.requires_grad]
        self.varied = marked or [i for i, tensor in enumerate(self.tensors) if tensor.is_floating_point()]

    def __call__(self, *tensors: Tensor) -> Tensors:
        remaining = iter(tensors)
        args, kwargs = map_tensors(lambda _: next(remaining), self.arguments)
        return tuple(tensor for _, tensor in named_tensors(self.fn(*args, **kwargs)))

    def as_function_of_varied(self, tensors: Sequence[Tensor]) -> Callable[..., Tensors]:
        """The float outputs as a function of the varied tensors, with the others taken from `tensors`."""

        def function(*varied: Tensor) -> Tensors:
            given = dict(zip(self.varied, varied, strict=True))
            outputs = self(*(given.get(i, tensor) for i, tensor in enumerate(tensors)))
            return tuple(output for output in outputs if output.is_floating_point())

        return function

    def leaves(self, tensors: Sequence[Tensor]) -> Tensors:
        """The same memory and strides, ready to be differentiated."""
        return tuple(tensor.detach().requires_grad_(i in self.varied) for i, tensor in enumerate(tensors))


def gradients(
    outputs: Tensors, leaves: Sequence[Tensor], cotangents: Sequence[Tensor | None], create_graph: bool = False
) -> Tensors:
    """Plain reverse mode for the leaves that require grad, with zeros where there is no path."""
    inputs = [leaf for leaf in leaves if leaf.requires_grad]
    pairs = [pair for pair in zip(outputs, cotangents, strict=True) if pair[1] is not None and pair[0].requires_grad]
    if not pairs or not inputs:
        return tuple(map(torch.zeros_like, inputs))
    roots, given = zip(*pairs, strict=True)
    return torch.autograd.grad(roots, inputs, given, create_graph=create_graph, materialize_grads=True)


def in_float64(tensor: Tensor) -> Tensor:
    """A copy on the CPU, since not every accelerator has float64. Integers keep their dtype."""
    tensor = tensor.detach().cpu()
    return tensor.to(torch.float64 if tensor.is_floating_point() else tensor.dtype, copy=True)


def in_float64_on_its_device(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def random_like(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Normal numbers that do not touch, or depend on, torch's global seed."""
    return torch.randn(tensor.shape, generator=generator, device="cpu").to(tensor.dtype).to(tensor.device)


def normal_cotangents(outputs: Tensors) -> list[Tensor | None]:
    generator = torch.Generator().manual_seed(1)
    return [random_like(output, generator) if output.is_floating_point() else None for output in outputs]


@contextmanager
def failing_as(label: str) -> Iterator[None]:
    """An exception in the code under test is a failed check too."""
    try:
        yield
    except Mismatch as error:
        raise AssertionError(f"{label}: {error}") from None
    except Exception as error:
        raise AssertionError(f"{label} raised {type(error).__name__}: {error}") from error
