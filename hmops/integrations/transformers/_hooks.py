"""Whether a call of a module is watched. A fused op calls no child, and must give way where that would show."""

from torch import nn

_OUR_HOSTS = "torch.", "transformers."  # FSDP's hooks and the output recorders pass on whatever they are given


def has_own_hooks(module: nn.Module) -> bool:
    """torch has no public way to ask. A forward set on the instance is accelerate's kind of hook."""
    hooks = module._forward_pre_hooks or module._forward_hooks or module._backward_pre_hooks or module._backward_hooks
    return bool(hooks) or "forward" in module.__dict__


def has_hooks(module: nn.Module) -> bool:
    """Its own, or those that are set for all modules."""
    return has_own_hooks(module) or bool(nn.modules.module._has_any_global_hook())


def is_watched(module: nn.Module, keywords_only: bool = False) -> bool:
    """Whether a user's hook sees its calls or, with `keywords_only`, their keyword arguments."""
    hooks = [*module._forward_pre_hooks.items(), *module._forward_hooks.items()]
    if keywords_only:
        with_kwargs = [*module._forward_pre_hooks_with_kwargs, *module._forward_hooks_with_kwargs]
        hooks = [(key, hook) for key, hook in hooks if key in with_kwargs]
    else:
        hooks += [*module._backward_pre_hooks.items(), *module._backward_hooks.items()]
    return any(not (getattr(hook, "__module__", None) or "").startswith(_OUR_HOSTS) for _, hook in hooks)
