"""Every private torch name that hmops uses, so that a torch without one fails here, at import."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

try:
    from torch._C import _after_autograd_keyset as after_autograd_keyset
    from torch._C import _any_requires_grad as any_requires_grad
    from torch._C import _are_functorch_transforms_active as under_torch_func
    from torch._C import _AutoDispatchBelowAutograd as below_autograd
    from torch._C import _current_graph_task_id as current_backward
    from torch._C import _DisableAutocast as autocast_disabled
    from torch._C import _is_fwd_grad_enabled as is_forward_ad_enabled
    from torch._C import _set_fwd_grad_enabled as set_forward_ad_mode
    from torch._C import _set_grad_enabled as set_grad_mode
    from torch._C import _will_engine_execute_node as will_backward_reach
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
    from torch._C._functorch import _add_batch_dim as add_batch_dim
    from torch._C._functorch import _unwrap_batched as unwrap_batched
    from torch._C._functorch import current_level
    from torch._functorch.utils import enable_single_level_autograd_function as single_level_functions_allowed
    from torch._ops import OpOverload
    from torch.autograd.forward_ad import _set_fwd_grad_enabled as set_forward_ad_enabled
    from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
    from torch.utils._python_dispatch import TorchDispatchMode

    compiled_autograd_key = torch.autograd.Function._compiled_autograd_key
    torch.compiler._is_exporting_flag  # noqa: B018 (read on each call, below)
    _PYTHON_KEY = torch._C.DispatchKey.Python
    without_vmap = partial(
        torch._C._ExcludeDispatchKeyGuard, torch._C.DispatchKeySet(torch._C.DispatchKey.FuncTorchBatched)
    )
    is_profiling = torch._C._autograd._profiler_enabled
except (ImportError, AttributeError) as error:
    raise ImportError(
        f"hmops relies on a private name that torch {torch.__version__} lacks ({error}). "
        "It is tested with torch 2.9 to 2.14."
    ) from error

__all__ = [
    "OpOverload",
    "SingleLevelFunction",
    "TorchDispatchMode",
    "add_batch_dim",
    "after_autograd_keyset",
    "any_requires_grad",
    "autocast_disabled",
    "below_autograd",
    "compiled_autograd_key",
    "current_backward",
    "current_level",
    "hidden_from_dynamo",
    "is_exporting",
    "is_forward_ad_enabled",
    "is_plain_eager",
    "is_profiling",
    "set_forward_ad_enabled",
    "set_forward_ad_mode",
    "set_grad_mode",
    "single_level_functions_allowed",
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


def is_exporting() -> bool:
    """In torch 2.9 Dynamo takes the public `is_exporting()` to be True under torch.compile too."""
    return torch.compiler._is_exporting_flag
