"""Workloads for a user's op: its `example` on its kernels, against its own forward in plain torch."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from hmops.bench.case import Case, Program, Workloads
from hmops.core.op import Op
from hmops.core.primitive import is_float
from hmops.core.signature import as_tuple
from hmops.testing._records import Draw


def workloads_of(op: Op) -> Workloads:
    primitive = op._forward

    def build(tokens: int = 4096) -> Case:
        call = op._example(Draw(torch.float32, torch.get_default_device(), 0), tokens)
        varied = [name for name in primitive.differentiable if is_float(call[name])] or [primitive.anchor]

        def program(function: Callable[..., Any]) -> Program:
            def first_result(*inputs: Tensor) -> Tensor:
                results = as_tuple(function(**call | dict(zip(varied, inputs, strict=True))))
                return next(filter(is_float, results), results[0])

            return first_result

        eager = program(primitive.reference)
        compiled = {"compiled": torch.compile(eager)}  # not as one graph, which a user's forward need not allow
        return Case([call[name] for name in varied], program(op), eager, compiles=False, rivals=compiled)

    build.__name__ = primitive.qualname
    return Workloads({primitive.qualname: (build, 1)} if primitive.differentiable else {}, small=[build])
