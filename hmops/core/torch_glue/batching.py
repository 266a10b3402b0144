"""The one vmap rule.

`torch.library.register_vmap` would wrap it in code for nested arguments, which takes longer than a small op.
"""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hmops.core.dispatch.backends import AUTO
from hmops.core.primitive import Primitive, unwrap
from hmops.core.signature import as_tuple
from hmops.core.torch_glue import torch_internals as internals
from hmops.core.torch_glue.torch_internals import OpOverload


def vmap_kernel(primitive: Primitive, op: OpOverload) -> Callable[..., Any]:
    """The mapped axis joins the row axes where it can, for one kernel call. Otherwise it becomes a batch axis."""

    def joins_rows(in_dims: tuple[Any, ...], args: tuple[Any, ...]) -> bool:
        mapped = {name for name, dim in zip(primitive.names, in_dims, strict=True) if isinstance(dim, int)}
        wanted = args[-1] if "wanted" in primitive.names else [True] * len(primitive.outputs)
        produced = {name for name, is_wanted in zip(primitive.outputs, wanted, strict=True) if is_wanted}
        return mapped <= primitive.row_inputs and produced <= primitive.row_outputs

    def rule(args: tuple[Any, ...], in_dims: tuple[Any, ...], backend: str, batch_dims: int) -> tuple[Any, int]:
        size = next(arg.shape[dim] for arg, dim in zip(args, in_dims, strict=True) if dim is not None)
        as_rows = joins_rows(in_dims, args)
        axis = batch_dims if as_rows else 0

        def place(name: str, arg: Any, dim: int | None) -> Any:
            if not isinstance(arg, Tensor) or (as_rows and name not in primitive.row_inputs):
                return arg
            if dim is not None:
                return arg if dim == axis else arg.movedim(dim, axis)
            return arg.unsqueeze(axis).expand(*arg.shape[:axis], size, *arg.shape[axis:])

        placed = list(map(place, primitive.names, args, in_dims))
        if as_rows:  # else a sample with too few axes would borrow the mapped one
            _check_sample_rank(primitive, placed, batch_dims)
        return op(*placed, backend=backend, batch_dims=batch_dims + (not as_rows)), axis

    def kernel(*args: Any, backend: str = AUTO, batch_dims: int = 0) -> Any:
        args += primitive.default_args[len(args) :]
        level = internals.current_level()
        pairs = [internals.unwrap_batched(arg, level) if isinstance(arg, Tensor) else (arg, None) for arg in args]
        unwrapped, in_dims = zip(*pairs, strict=True)
        with internals.without_vmap():
            if all(dim is None for dim in in_dims):
                return op(*args, backend=backend, batch_dims=batch_dims)
            outputs, axis = rule(unwrapped, in_dims, backend, batch_dims)
        return unwrap([None if out is None else internals.add_batch_dim(out, axis, level) for out in as_tuple(outputs)])

    return internals.hidden_from_dynamo(kernel)


def _check_sample_rank(primitive: Primitive, placed: list[Any], batch_dims: int) -> None:
    rank = placed[primitive.names.index(primitive.anchor)].ndim - batch_dims - 1
    if rank < primitive.row_ndim:
        raise ValueError(
            f"{primitive.name}: {primitive.anchor} has {rank} axes, expected at least {primitive.row_ndim}"
        )
