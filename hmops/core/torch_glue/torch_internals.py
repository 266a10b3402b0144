"""Every private torch name that the ops need, so that a torch without one fails here, at import."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch

try:
    from torch import _check as assert_at_run_time
    from torch._C import _after_autograd_keyset as after_autograd_keyset
    from torch._C import _any_requires_grad as any_requires_grad
    from torch._C import _are_functorch_transforms_active as under_torch_func
    from torch._C import _AutoDispatchBelowAutograd as below_autograd
    from torch._C import _current_graph_task_id as current_backward
    from torch._C import _DisableAutocast as autocast_disabled
    from torch._C import _is_fwd_grad_enabled as is_forward_ad_enabled
    from torch._C import _set_fwd_grad_enabled as set_forward_ad_mode
    from torch._C import _set_grad_enabled as set_grad_mode
    from torch._C import _will_engine_execute_node
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
    from torch._C._functorch import _add_batch_dim as add_batch_dim
    from torch._C._functorch import _unwrap_batched as unwrap_batched
    from torch._C._functorch import current_level
    from torch._functorch.utils import enable_single_level_autograd_function as single_level_functions_allowed
    from torch._guards import TracingContext
    from torch._ops import OpOverload
    from torch._subclasses.functional_tensor import FunctionalTensorMode
    from torch.autograd.forward_ad import _set_fwd_grad_enabled as set_forward_ad_enabled
    from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
    from torch.utils._python_dispatch import TorchDispatchMode
    from torch.utils._pytree import register_pytree_node, tree_leaves, tree_map_only

    compiled_autograd_key = torch.autograd.Function._compiled_autograd_key
    torch.compiler._is_exporting_flag  # noqa: B018 (read on each call, below)
    _PYTHON_KEY = torch._C.DispatchKey.Python
    without_vmap = partial(
        torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(torch._C.DispatchKey.FuncTorchBatched)
    )
    after_this_backward = torch.autograd.Variable._execution_engine.queue_callback
    is_profiling = torch._C._autograd._profiler_enabled
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"hmops relies on a private name that torch {torch.__version__} lacks ({error}). "
        "It is tested with torch 2.9 to 2.14."
    ) from error

__all__ = [
    "FunctionalTensorMode",
    "OpOverload",
    "SingleLevelFunction",
    "TorchDispatchMode",
    "add_batch_dim",
    "after_autograd_keyset",
    "after_this_backward",
    "any_requires_grad",
    "assert_at_run_time",
    "autocast_disabled",
    "below_autograd",
    "compiled_autograd_key",
    "current_backward",
    "current_level",
    "destroy",
    "disable_autograd_cache",
    "hidden_from_dynamo",
    "is_being_compiled",
    "is_exporting",
    "is_forward_ad_enabled",
    "is_plain_eager",
    "is_profiling",
    "register_pytree_node",
    "schema_of",
    "set_forward_ad_enabled",
    "set_forward_ad_mode",
    "set_grad_mode",
    "single_level_functions_allowed",
    "traced_value",
    "tree_leaves",
    "tree_map_only",
    "under_torch_func",
    "unwrap_batched",
    "view_root",
    "will_backward_reach",
    "without_vmap",
]


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Like torch.compiler.disable, but free on each call, and without the second that importing Dynamo takes."""
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP))
    return function


def is_plain_eager(keyset: Any) -> bool:
    return not (under_torch_func() or keyset.has(_PYTHON_KEY))


def view_root(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if tensor._base is None else tensor._base


def schema_of(op: OpOverload) -> str:
    return str(op._schema)


def traced_value(value: Any) -> Any:
    """What a symbolic number is in the call being traced, with no guard on it. One that depends on data counts as 1."""
    if not isinstance(value, (torch.SymInt, torch.SymFloat)):
        return value
    return 1 if value.node.hint is None else value.node.hint


def is_exporting() -> bool:
    """In torch 2.9 Dynamo takes the public `is_exporting()` to be True under torch.compile too."""
    return torch.compiler._is_exporting_flag


def is_being_compiled() -> bool:
    """Unlike `torch.compiler.is_compiling`, also inside the fake rules that Dynamo runs."""
    return TracingContext.try_get() is not None


def disable_autograd_cache() -> bool:
    """Make torch.compile trace every backward afresh. False if an environment variable overrules that."""
    from torch._functorch import config

    config.enable_autograd_cache = config.enable_remote_autograd_cache = False
    return not (config.enable_autograd_cache or config.enable_remote_autograd_cache)


def will_backward_reach(node: Any) -> bool:
    """Whether the running backward pass wants a gradient for this node."""
    try:
        return _will_engine_execute_node(node)
    except RuntimeError:  # its way of saying yes for a leaf that `autograd.grad` was asked about
        return True


def destroy(library: torch.library.Library, ops: Iterable[OpOverload]) -> None:
    """Take a library's `ops` out of the dispatcher. Whoever still holds one gets an error, and not freed memory."""
    for op in ops:

        def refuse(*args: Any, name: str = op.name(), **kwargs: Any) -> None:
            raise RuntimeError(f"{name} has been defined again since this was made, so run the forward again")

        holders: Any = op, op.overloadpacket
        for holder in holders:
            holder._op = holder._op_dk = refuse
    library._destroy()
