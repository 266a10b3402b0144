"""Finding the Parameters that a user's rule or kernel closes over. Autograd sees only an op's arguments."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from hmops.core.signature import Rule
from hmops.core.torch_glue.torch_internals import tree_leaves, view_root

_READ_NO_VALUES = "__get__", "size", "dim", "numel", "stride", "__len__"


def run_watched(op: str, rule: Rule, values: dict[str, Any], may_detach: bool) -> tuple[Any, bool]:
    """The rule's results, and whether it closes over a frozen Parameter, which may yet be unfrozen.

    It raises if the rule reads a tensor that requires a gradient and is no argument. `may_detach` excuses `.detach()`,
    by which a plain-torch rule says that it wants a constant.
    """
    with _Watch(may_detach) as watch:
        results = rule(values)
    own = {id(view_root(leaf)) for leaf in tree_leaves((values, results)) if isinstance(leaf, Tensor)}
    # What the rule has made for itself is gone by now.
    outside = [tensor for key, tensor in watch.trainable.items() if key not in own]
    if lost := [tensor for tensor in outside if tensor.requires_grad]:
        raise RuntimeError(
            f"{op}: a rule or kernel closes over a {type(lost[0]).__name__} of shape {list(lost[0].shape)} that "
            "requires a gradient, and would get none. Make it an argument of the op."
        )
    return results, bool(outside)


class _Watch(TorchFunctionMode):
    def __init__(self, may_detach: bool) -> None:
        super().__init__()
        self.ignored = (*_READ_NO_VALUES, "detach") if may_detach else _READ_NO_VALUES
        self.trainable: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling() and getattr(func, "__name__", "") not in self.ignored:
            for leaf in tree_leaves((args, kwargs)):
                root = view_root(leaf) if isinstance(leaf, Tensor) else None
                if root is not None and (root.requires_grad or isinstance(root, torch.nn.Parameter)):
                    self.trainable[id(root)] = root
        return func(*args, **kwargs or {})
