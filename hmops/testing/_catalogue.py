"""Every op's example calls. They drive `hmops check`, the compile checks and the shared suites."""

from collections.abc import Iterator

import torch
from torch import Tensor

from hmops.core.define import ops_with_examples
from hmops.core.op import Op
from hmops.core.primitive import is_float
from hmops.core.signature import as_tuple
from hmops.families import modules_named
from hmops.testing._records import Draw, Record

__all__ = ["MODEL_SIZED", "RECORDS", "VENDOR_SIZED", "Draw", "Record", "example_records"]


def _collected(table: str) -> tuple[Record, ...]:
    return tuple(record for cases in modules_named("cases") for record in getattr(cases, table, ()))


RECORDS = _collected("ODD")  # small sizes that fill no vector or tile
VENDOR_SIZED = _collected("VENDOR")  # within the limits of the vendor's kernels, which decline most of those
MODEL_SIZED = _collected("MODEL")  # real models' and the largest that kernels take; only ever compiled


def example_records() -> Iterator[Record]:
    """Those of the ops that `define_op` has been given an `example` for."""
    return map(_record_of, ops_with_examples())


def _record_of(op: Op) -> Record:
    """An example's options are taken from a first draw, so they must not depend on the tokens."""
    primitive, first = op._forward, op._example(Draw(torch.float32, "cpu", 0), 7)
    varied = [name for name in primitive.differentiable if is_float(first[name])]
    names = [*varied, *(name for name, value in first.items() if isinstance(value, Tensor) and name not in varied)]
    options = {name: value for name, value in first.items() if name not in names}

    def call(*tensors: Tensor) -> tuple[Tensor, ...]:
        return as_tuple(op(**options, **dict(zip(names, tensors, strict=True))))

    def operands(draw: Draw, tokens: int) -> tuple[Tensor, ...]:
        return tuple(map(op._example(draw, tokens).__getitem__, names))

    return Record(primitive.qualname, call, operands, len(varied))
