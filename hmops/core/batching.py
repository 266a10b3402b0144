"""The one vmap rule."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hmops.core.backends import AUTO
from hmops.core.primitive import Primitive
from hmops.core.torch_internals import OpOverload


def vmap_rule(primitive: Primitive, op: OpOverload) -> Callable[..., Any]:
    """The mapped axis joins the row axes where it can, for one kernel call. Otherwise it becomes a batch axis."""

    def joins_rows(in_dims: tuple[Any, ...], args: tuple[Any, ...]) -> bool:
        mapped = {name for name, dim in zip(primitive.names, in_dims, strict=True) if isinstance(dim, int)}
        wanted = args[-1] if primitive.cotangents else [True] * len(primitive.outputs)
        produced = {name for name, is_wanted in zip(primitive.outputs, wanted, strict=True) if is_wanted}
        return mapped <= primitive.row_inputs and produced <= primitive.row_outputs

    def rule(info: Any, in_dims: tuple[Any, ...], *args: Any, backend: str = AUTO, batch_dims: int = 0) -> Any:
        as_rows = joins_rows(in_dims, args)
        axis = batch_dims if as_rows else 0

        def place(name: str, arg: Any, dim: int | None) -> Any:
            if not isinstance(arg, Tensor) or (as_rows and name not in primitive.row_inputs):
                return arg
            if dim is not None:
                return arg.movedim(dim, axis)
            return arg.unsqueeze(axis).expand(*arg.shape[:axis], info.batch_size, *arg.shape[axis:])

        placed = list(map(place, primitive.names, args, in_dims))
        if as_rows:  # else a sample with too few axes would borrow the mapped one
            _check_sample_rank(primitive, placed, batch_dims)
        outputs = op(*placed, backend=backend, batch_dims=batch_dims + (not as_rows))
        if isinstance(outputs, tuple):
            return outputs, tuple(None if output is None else axis for output in outputs)
        return outputs, None if outputs is None else axis

    return rule


def _check_sample_rank(primitive: Primitive, placed: list[Any], batch_dims: int) -> None:
    rank = placed[primitive.names.index(primitive.anchor)].ndim - batch_dims - 1
    if rank < primitive.row_ndim:
        raise ValueError(
            f"{primitive.name}: {primitive.anchor} has {rank} axes, expected at least {primitive.row_ndim}"
        )
