"""What `Op.fwd` keeps for `Op.bwd`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hmops.core.torch_glue.torch_internals import register_pytree_node, version_of


class Origin(NamedTuple):
    """All that `bwd` must know of the forward call, but for its tensors."""

    op: str
    options: tuple[tuple[str, Any], ...]
    needed: tuple[bool, ...]
    output_count: int
    backend: str


class Saved:
    """A pytree whose leaves are all tensors, as vmap needs. It holds them uncopied, as autograd does."""

    def __init__(self, tensors: dict[str, Tensor], origin: Origin) -> None:
        self.tensors, self.origin = tensors, origin
        # A trace has no version counters.
        self._versions = {} if torch.compiler.is_compiling() else {k: version_of(v) for k, v in tensors.items()}

    def check_unchanged(self) -> None:
        for name, version in () if torch.compiler.is_compiling() else self._versions.items():
            if version_of(self.tensors[name]) != version:
                raise RuntimeError(
                    f"{self.origin.op}: {name} has been modified by an inplace operation since fwd saved it, "
                    "so its gradients would be wrong. Give fwd a clone."
                )

    def __reduce__(self) -> tuple[Any, ...]:
        self.check_unchanged()
        return Saved, (self.tensors, self.origin)

    def __repr__(self) -> str:
        shapes = ", ".join(f"{name} {list(tensor.shape)}" for name, tensor in self.tensors.items())
        return f"<saved by {self.origin.op}: {shapes or 'nothing'}>"


def _flatten(saved: Saved) -> tuple[list[Tensor], tuple[Any, ...]]:
    saved.check_unchanged()  # a Saved that is rebuilt from these leaves could no longer tell
    return list(saved.tensors.values()), (tuple(saved.tensors), *saved.origin)


def _unflatten(leaves: Sequence[Tensor], context: tuple[Any, ...]) -> Saved:
    return Saved(dict(zip(context[0], leaves, strict=True)), Origin(*context[1:]))


register_pytree_node(Saved, _flatten, _unflatten)  # type: ignore[arg-type]
