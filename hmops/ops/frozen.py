"""Refusing a derivative of a tensor that an op reads only as bits, where torch would silently give zero."""

from typing import Any

import torch
from torch import Tensor

from hmops.core.checks import is_dtensor, is_dual
from hmops.core.torch_glue.torch_internals import below_autograd, hidden_from_dynamo, under_torch_func


def check_frozen(name: str, tensor: Tensor) -> None:
    if under_torch_func():  # a tensor shows only its innermost transform, but an op meets each of them in turn
        torch.ops.hmops_private.check_frozen(tensor, name)
    else:
        _refuse_derivative(tensor, name)


def _refuse_derivative(tensor: Tensor, name: str) -> None:
    has_tangent = not is_dtensor(tensor) and is_dual(tensor)  # a DTensor has no forward mode, and may refuse to say
    if (tensor.requires_grad and torch.is_grad_enabled()) or has_tangent:
        raise TypeError(f"{name} is a tensor that needs a derivative, expected a frozen one")


@hidden_from_dynamo
def _at_autograd(tensor: Tensor, name: str) -> None:
    _refuse_derivative(tensor, name)
    if not is_dtensor(tensor):  # which lies below every transform, and has no rule for this op
        with below_autograd():
            torch.ops.hmops_private.check_frozen(tensor, name)


def _at_vmap(info: Any, in_dims: Any, tensor: Tensor, name: str) -> tuple[None, None]:
    return torch.ops.hmops_private.check_frozen(tensor, name), None


_library = torch.library.Library("hmops_private", "FRAGMENT")
_library.define("check_frozen(Tensor tensor, str name) -> ()")
_library.impl("check_frozen", hidden_from_dynamo(lambda tensor, name: None), "CompositeExplicitAutograd")
_library.impl("check_frozen", _at_autograd, "Autograd")
torch.library.register_vmap("hmops_private::check_frozen", _at_vmap, lib=_library)
