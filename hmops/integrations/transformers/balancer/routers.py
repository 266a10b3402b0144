"""Finding the routing biases in a model, and keeping them exact."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from hmops.core.checks import is_dtensor
from hmops.core.torch_glue.torch_internals import under_torch_func

BIAS = "e_score_correction_bias"


@dataclass
class Router:
    """A routing bias, and the module that chooses experts with it."""

    holder: nn.Module  # has the bias
    gate: nn.Module  # returns logits, weights and expert indices; in most models it is the holder
    path: list[nn.Module]  # from the model down to the holder


def find_routers(model: nn.Module) -> list[Router]:
    routers = []
    for name, module in model.named_modules():
        if has_bias(module) and not hasattr(type(module), "adapter_state_dict"):  # which is an adapter's bias alone
            path = [model]
            for child in name.split(".") if name else ():
                path.append(path[-1].get_submodule(child))
            routers.append(Router(module, _gate(path), path))
    return routers


def has_bias(module: nn.Module) -> bool:
    """Whether the module has the bias itself. Wrappers pass attribute look-ups on, so `hasattr` would not tell."""
    return BIAS in module._buffers or BIAS in module._parameters or BIAS in vars(module)


def own_bias(holder: nn.Module) -> Tensor:
    bias = holder._buffers[BIAS]
    assert bias is not None
    return bias


def _gate(path: list[nn.Module]) -> nn.Module:
    holder = path[-1]
    if "gate" in holder._modules:  # MiniMax-M2's MoE block passes the bias to its gate
        return holder.get_submodule("gate")
    if type(holder).__name__.endswith("MoeStatics"):  # ERNIE's gate has a child that adds it
        return next((module for module in reversed(path) if "moe_statics" in module._modules), holder)
    return holder


def make_buffer(holder: nn.Module) -> None:
    """Some models have the bias as a frozen parameter, which FSDP would shard and PEFT would give gradients."""
    if BIAS in holder._buffers:
        return
    bias = getattr(holder, BIAS)
    if is_dtensor(bias) or getattr(bias, "_fsdp_flattened", False) or not isinstance(bias, nn.Parameter):
        raise ValueError(f"LoadBalancer: {type(holder).__name__}.{BIAS} is sharded; make the balancer before sharding")
    delattr(holder, BIAS)
    holder.register_buffer(BIAS, bias.detach())


def keep_in_float32(holder: nn.Module) -> None:
    """Undo any cast of the bias to 16 bits before it is used, saved or loaded into. A step would be rounded away."""
    if restore_float32 not in holder._forward_pre_hooks.values():
        holder.register_forward_pre_hook(restore_float32)
        holder.register_state_dict_pre_hook(restore_float32)
        holder._register_load_state_dict_pre_hook(restore_float32, with_module=True)
    restore_float32(holder)


def restore_float32(holder: nn.Module, *_: Any) -> None:
    if torch.compiler.is_compiling() or under_torch_func():
        return
    bias, exact = own_bias(holder), vars(holder).get("_exact_bias")
    with torch.inference_mode(False):
        if bias.element_size() < 4:
            exact = bias if exact is None or exact.is_meta else exact.to(bias.device)
            # An entry that was set after the cast keeps its new value.
            bias.data = torch.where(bias == exact.to(bias.dtype), exact.float(), bias.float())
        vars(holder)["_exact_bias"] = bias.detach()  # shares its memory, so it follows updates and outlives a cast


def allow_casts(module: nn.Module) -> None:
    remove_hooks(module, lambda hook: hook is restore_float32)
    vars(module).pop("_exact_bias", None)


def remove_hooks(module: nn.Module, is_ours: Callable[[Any], bool]) -> None:
    """Handles would not reach the copies of a module that PEFT makes, which have its hooks too."""
    forward_tables = (module._forward_pre_hooks, module._forward_hooks)
    for table in (*forward_tables, module._state_dict_pre_hooks, module._load_state_dict_pre_hooks):
        for key, hook in list(table.items()):
            if is_ours(getattr(hook, "hook", hook)):  # torch wraps the hooks of loading
                del table[key]
                module._forward_pre_hooks_with_kwargs.pop(key, None)
                module._forward_hooks_always_called.pop(key, None)
