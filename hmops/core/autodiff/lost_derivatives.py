"""Refusing to differentiate a user's rule through a call that drops derivatives, which would give silent zeros."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hmops.core.primitive import Primitive, is_float, registry
from hmops.core.torch_glue import torch_internals as internals

_READ_MEMORY = Tensor.numpy, Tensor.__array__, Tensor.__dlpack__, Tensor.data_ptr, Tensor.untyped_storage
_READ_NUMBERS = Tensor.item, Tensor.tolist, Tensor.__float__


def refusing_lost_derivatives(primitive: Primitive, args: Iterable[Any], is_jvp: bool) -> AbstractContextManager[Any]:
    """Enter this around a rule that autograd may differentiate. `is_jvp` says that it gives a tangent itself."""
    if primitive.is_built_in or torch.compiler.is_dynamo_compiling():
        return nullcontext()
    # The tangents of an outer `torch.func.jvp` cannot be seen from here, only that there is one.
    has_outer_tangents = internals.forward_mode_levels() > is_jvp
    if has_outer_tangents or any(map(_has_derivative, args)):
        return _Watch(primitive.name, has_outer_tangents)
    return nullcontext()


def _is_recorded(value: Tensor) -> bool:
    return torch.is_grad_enabled() and any(level.requires_grad for level in internals.at_each_level(value))


def _has_derivative(value: Any) -> bool:
    return is_float(value) and (_is_recorded(value) or internals.has_tangent(value))


def _is_foreign(function: Callable[..., Any]) -> bool:
    """Whether it is an op of someone else's, which autograd cannot see into."""
    name = internals.qualname_of(function)
    is_known = name is None or name.startswith(("aten::", "prims::", "hmops::")) or name in registry
    return not is_known and not internals.decomposes(function)


class _Watch(TorchFunctionMode):
    def __init__(self, op: str, has_outer_tangents: bool) -> None:
        super().__init__()
        self.op, self.has_outer_tangents = op, has_outer_tangents
        self.stop: str | None = None  # a call that stops derivatives on purpose

    def check_results(self, results: Iterable[Any]) -> None:
        """Detaching a part, such as a softmax's maximum, is harmless. Detaching all of it gives zeros."""
        if self.stop and not any(map(_has_derivative, results)):
            raise self._refusal(self.stop, "derivative")

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if (func in _READ_MEMORY and is_float(args[0])) or (func in _READ_NUMBERS and _has_derivative(args[0])):
            raise self._refusal(f"Tensor.{func.__name__}", "derivative")
        if func is Tensor.detach and _has_derivative(args[0]):
            self.stop = "Tensor.detach"
        elif func is internals.set_grad_mode and torch.is_grad_enabled() and not args[0]:
            self.stop = "torch.no_grad"
        if not _is_foreign(func):
            return func(*args, **kwargs)
        inputs = list(filter(is_float, internals.tree_leaves((args, kwargs))))
        if self.has_outer_tangents and inputs:
            raise self._refusal(str(func), "tangent")
        try:
            results = func(*args, **kwargs)
        except RuntimeError as error:
            if "setup_context" not in str(error):  # how a `custom_op` refuses torch.func
                raise
            raise self._refusal(str(func), "gradient under torch.func") from error
        floats = list(filter(is_float, internals.tree_leaves(results)))
        if floats or results is None:  # an op that returns nothing has filled in an argument
            if any(map(internals.has_tangent, inputs)) and not any(map(internals.has_tangent, floats)):
                raise self._refusal(str(func), "tangent")
            if any(map(_is_recorded, inputs)) and not any(map(internals.has_backward_formula, floats)):
                raise self._refusal(str(func), "gradient")
        return results

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> None:
        super().__exit__(kind, error, traceback)
        if "Tensor that doesn't have storage" in str(error):  # how torch.func refuses C++ that reads memory
            raise self._refusal("compiled code", "derivative") from error

    def _refusal(self, call: str, lost: str) -> NotImplementedError:
        return NotImplementedError(
            f"{self.op}: this derivative differentiates a rule that calls {call}, which passes on no {lost}. "
            "Write the rule in plain torch and register that call as its kernel, or give `jvp` and `hvp` rules."
        )
