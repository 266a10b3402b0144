"""Whether a call of a module is watched. A fused op calls no child, and must give way where that would show."""

from torch import nn


def has_own_hooks(module: nn.Module) -> bool:
    """torch has no public way to ask. A forward set on the instance is accelerate's kind of hook."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(hooks) or "forward" in module.__dict__


def has_hooks(module: nn.Module) -> bool:
    """Its own, or those that are set for all modules."""
    return has_own_hooks(module) or bool(nn.modules.module._has_any_global_hook())
