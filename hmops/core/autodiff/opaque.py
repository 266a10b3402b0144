"""The derivatives of a `custom_vjp` op. Its pair gives a first gradient, and every other derivative raises."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from hmops.core.autodiff.autograd_kernel import Options, Tensors
from hmops.core.autodiff.first_order import FromBackwardPrimitive
from hmops.core.autodiff.reference import FromReference
from hmops.core.primitive import spec_of, zeros_like_spec


def _refuse(op: str, derivative: str) -> NoReturn:
    raise NotImplementedError(
        f"{op} was made by custom_vjp, whose fwd and bwd give no {derivative}. "
        "For that, use define_op with rules in plain torch, and register the two as its kernels."
    )


@dataclass(kw_only=True)
class OfOpaqueForward(FromBackwardPrimitive):
    # From a call's Specs, the arguments and results that its backward reads.
    read_by_backward: Callable[[dict[str, Any]], Collection[str]]

    def save(self, args: Sequence[Any], outputs: Tensors, needed: Sequence[bool], options: Options) -> Sequence[Any]:
        primitive = self.primitive
        values = dict(zip((*primitive.names, *primitive.outputs), (*args, *outputs), strict=True))
        if not torch.compiler.is_dynamo_compiling():  # which cannot follow a run on fake tensors, and so keeps all
            read = self.read_by_backward(primitive.specs(args, options.batch_dims))
            for name, value in values.items():
                if isinstance(value, Tensor) and name not in read:
                    values[name] = zeros_like_spec(spec_of(value), value)
        return [values[name] for name in self.saved_names]

    def jvp(self, args: Sequence[Any], outputs: Tensors, tangents: Tensors, options: Options) -> Tensors:
        _refuse(self.primitive.name, "forward-mode derivative")


class OfOpaqueBackward(FromReference):
    def vjp(self, saved: Sequence[Any], cotangents: Tensors, needed: Sequence[bool], options: Options) -> Tensors:
        _refuse(self.primitive.name.removesuffix("_backward"), "second derivative")

    def jvp(self, args: Sequence[Any], outputs: Tensors, tangents: Tensors, options: Options) -> Tensors:
        _refuse(self.primitive.name.removesuffix("_backward"), "second derivative")
