"""Whether a call of a module is watched. A fused op calls no child, and must give way where that would show."""

from typing import Any

from torch import nn

from hmops.integrations.transformers.parts.base import is_dispatched


def has_registered_hooks(module: nn.Module) -> bool:
    """torch has no public way to ask."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(hooks)


def has_own_hooks(module: nn.Module) -> bool:
    """A forward set on the instance is accelerate's kind of hook."""
    return has_registered_hooks(module) or ("forward" in module.__dict__ and not _is_only_placed(module))


def _is_only_placed(module: nn.Module) -> bool:
    """`device_map` wraps every module that has weights, to move its inputs. Offloading fetches the weights too."""
    hook: Any = module.__dict__.get("_hf_hook")
    return type(hook).__name__ == "AlignDevicesHook" and not hook.offload and is_dispatched(module)


def has_hooks(module: nn.Module) -> bool:
    """Its own, or those that are set for all modules."""
    return has_own_hooks(module) or bool(nn.modules.module._has_any_global_hook())
