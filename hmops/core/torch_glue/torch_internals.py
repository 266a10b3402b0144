"""Every private torch name that the ops need, so that a torch without one fails here, at import."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

try:
    from torch import _check as assert_at_run_time
    from torch import _unpack_dual as unpack_dual  # without the public function's microseconds of Python
    from torch._C import _after_autograd_keyset as after_autograd_keyset
    from torch._C import _any_requires_grad as any_requires_grad
    from torch._C import _are_functorch_transforms_active as under_torch_func
    from torch._C import _AutoDispatchBelowAutograd as below_autograd
    from torch._C import _current_graph_task_id as current_backward
    from torch._C import _DisableAutocast as autocast_disabled
    from torch._C import _is_alias_of as shares_storage  # type: ignore[attr-defined]
    from torch._C import _is_fwd_grad_enabled as is_forward_ad_enabled
    from torch._C import _set_fwd_grad_enabled as set_forward_ad_mode
    from torch._C import _set_grad_enabled as set_grad_mode
    from torch._C import _will_engine_execute_node
    from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy
    from torch._C._functorch import (
        TransformType,
        current_level,
        get_interpreter_stack,
        get_unwrapped,
        is_batchedtensor,
        is_functorch_wrapped_tensor,
    )
    from torch._C._functorch import _add_batch_dim as add_batch_dim
    from torch._C._functorch import _unwrap_batched as unwrap_batched
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
    from torch._functorch.utils import enable_single_level_autograd_function as single_level_functions_allowed
    from torch._guards import TracingContext
    from torch._ops import OpOverload, OpOverloadPacket
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch._subclasses.functional_tensor import FunctionalTensorMode
    from torch.autograd.forward_ad import _set_fwd_grad_enabled as set_forward_ad_enabled
    from torch.autograd.function import _SingleLevelFunction as SingleLevelFunction
    from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
    from torch.utils._pytree import register_pytree_node, tree_flatten, tree_leaves, tree_map_only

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
    "at_each_level",
    "autocast_disabled",
    "below_autograd",
    "compiled_autograd_key",
    "current_backward",
    "current_level",
    "decomposes",
    "disable_autograd_cache",
    "forward_mode_levels",
    "has_backward_formula",
    "has_tangent",
    "hidden_from_dynamo",
    "is_being_compiled",
    "is_exporting",
    "is_forward_ad_enabled",
    "is_plain_eager",
    "is_profiling",
    "making_fake_tensors",
    "publish_as",
    "qualname_of",
    "register_pytree_node",
    "schema_of",
    "set_forward_ad_enabled",
    "set_forward_ad_mode",
    "set_grad_mode",
    "shares_storage",
    "single_level_functions_allowed",
    "tensors_among",
    "traced_value",
    "tree_flatten",
    "tree_leaves",
    "tree_map_only",
    "under_torch_func",
    "unpack_dual",
    "unwrap_batched",
    "version_of",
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


def tensors_among(args: Iterable[Any]) -> list[torch.Tensor]:
    """An op's arguments nest only one list deep, so this needs no pytree, which is several times slower."""
    flat = [item for arg in args for item in (arg if isinstance(arg, (list, tuple)) else (arg,))]
    return [item for item in flat if isinstance(item, torch.Tensor)]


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


def is_in_dual_level() -> bool:
    """Whether the caller has entered `forward_ad.dual_level`. Unlike a search for tangents, this leaves no trace."""
    return torch.autograd.forward_ad._current_level >= 0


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


def publish_as(op: OpOverload, qualname: str) -> None:
    """Make `torch.ops` give `op` under this name, which is then also the one that graphs and exports write down."""
    namespace, name = qualname.split("::")
    setattr(getattr(torch.ops, namespace), name, op.overloadpacket)
    op.__name__ = f"{name}.default"


def qualname_of(function: Any) -> str | None:
    """That of an entry of `torch.ops`, or None for any other function."""
    packet = function.overloadpacket if isinstance(function, OpOverload) else function
    return packet._qualified_op_name if isinstance(packet, OpOverloadPacket) else None


def decomposes(op: Any) -> bool:
    """Whether an entry of `torch.ops` is made of other ops, which autograd sees."""
    overloads = [op] if isinstance(op, OpOverload) else [getattr(op, name) for name in op.overloads()]
    key = torch._C.DispatchKey.CompositeImplicitAutograd
    return all(overload.has_kernel_for_dispatch_key(key) for overload in overloads)


def has_backward_formula(result: torch.Tensor) -> bool:
    """torch gives the result of an op that has none a node which passes on no gradient."""
    nodes = [level.grad_fn for level in at_each_level(result)]
    return any(node is not None and "NotImplemented" not in node.name() for node in nodes)


def at_each_level(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensor as each transform of torch.func sees it, from the innermost one to the plain tensor."""
    return [tensor, *at_each_level(get_unwrapped(tensor))] if is_functorch_wrapped_tensor(tensor) else [tensor]


def has_tangent(tensor: torch.Tensor) -> bool:
    """Also for a sparse tensor, and under vmap, where `unpack_dual` raises."""
    if not is_batchedtensor(tensor):
        return tensor.layout is torch.strided and unpack_dual(tensor, 0)[1] is not None
    with temporarily_clear_interpreter_stack():
        return has_tangent(at_each_level(tensor)[-1])


def forward_mode_levels() -> int:
    """How many calls of `torch.func.jvp` are under way."""
    return sum(level.key() == TransformType.Jvp for level in get_interpreter_stack() or ())


def version_of(tensor: Any) -> int | None:
    """It rises with each change in place. What has no such count, as an inference tensor, gives None."""
    if not isinstance(tensor, torch.Tensor):
        return None
    while is_functorch_wrapped_tensor(tensor):
        tensor = get_unwrapped(tensor)
    return None if tensor.is_inference() else tensor._version


@contextmanager
def making_fake_tensors(numbers: Iterable[Any]) -> Iterator[None]:
    """Inside, tensors have no data, and no trace or transform sees them. Some of `numbers` may be a trace's symbols."""
    from torch._functorch import config

    symbols = [number for number in numbers if isinstance(number, (torch.SymInt, torch.SymFloat))]
    with config.patch(fake_tensor_allow_unsafe_data_ptr_access=False):  # else a kernel would be launched on address 0
        mode = FakeTensorMode(allow_non_fake_inputs=True, shape_env=symbols[0].node.shape_env if symbols else None)
    with (
        torch._C.DisableTorchFunction(),
        temporarily_clear_interpreter_stack(),
        _disable_current_modes(),
        torch.no_grad(),
        mode,
    ):
        yield
