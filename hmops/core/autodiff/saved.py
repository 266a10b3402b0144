"""What `Op.fwd` keeps for `Op.bwd`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from hmops.core.torch_glue.torch_internals import register_pytree_node


class Saved:
    """A pytree whose leaves are all tensors, as vmap needs. The options, and which op made it, are its structure."""

    def __init__(
        self,
        tensors: dict[str, Tensor],
        op: str,
        options: tuple[tuple[str, Any], ...],
        needed: tuple[bool, ...],
        backend: str,
    ) -> None:
        self.tensors, self.op, self.options, self.needed, self.backend = tensors, op, options, needed, backend

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in self.tensors.items())
        return f"<saved by {self.op}: {shapes or 'nothing'}>"


def _flatten(saved: Saved) -> tuple[list[Tensor], tuple[Any, ...]]:
    return list(saved.tensors.values()), (tuple(saved.tensors), saved.op, saved.options, saved.needed, saved.backend)


def _unflatten(leaves: Sequence[Tensor], context: tuple[Any, ...]) -> Saved:
    return Saved(dict(zip(context[0], leaves, strict=True)), *context[1:])


register_pytree_node(Saved, _flatten, _unflatten)  # type: ignore[arg-type]
