"""Whether a call is held to a single rounding of each result, or may round on the way."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from hmops.core.dispatch import observers
from hmops.testing._flat import Tensors, named_tensors
from hmops.tolerance import NARROW_DTYPES


def ops_round_inside(calls: Sequence[observers.KernelCall]) -> bool:
    """Whether a kernel declares that it does, or one op's narrow result feeds another."""
    results, operands = _narrow_storages([call.outputs for call in calls]), _narrow_storages([c.args for c in calls])
    return any(call.kernel.rounds_inside for call in calls) or bool(results & operands)


def saves_a_narrow_output(outputs: Tensors) -> bool:
    """Whether a `custom_op` or an `autograd.Function` keeps a rounded output for its backward, as a softmax does."""
    return bool(_narrow_storages(outputs) & _narrow_storages(list(_saved_tensors(outputs))))


def _saved_tensors(outputs: Tensors) -> Iterator[Tensor]:
    seen, nodes = set(), [output.grad_fn for output in outputs]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes += [earlier for earlier, _ in node.next_functions]
            yield from getattr(node, "saved_tensors", ())


def _narrow_storages(values: Any) -> set[int]:
    tensors = (tensor for _, tensor in named_tensors(values))
    return {tensor.untyped_storage().data_ptr() for tensor in tensors if tensor.dtype in NARROW_DTYPES} - {0}
