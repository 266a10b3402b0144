"""Giving a PEFT adapter routing biases of its own, in a form that plain PEFT loads onto a stock model.

Where it can, the router joins the adapter's `modules_to_save`, and PEFT keeps a copy of it for each adapter.
A router that PEFT cannot copy is shared: see `shared_routers`.
"""

import copy
from typing import Any

import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import ModulesToSaveWrapper
from torch import nn

from hmops.core.checks import is_dtensor
from hmops.integrations.transformers.balancer.counting import counter_of
from hmops.integrations.transformers.balancer.routers import BIAS, Router, find_routers, own_bias
from hmops.integrations.transformers.balancer.shared_routers import BiasSwitch, adapter_biases, switch_of

_TORCH_WRAPPERS = ("_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod")


class RouterCopies(ModulesToSaveWrapper):
    """PEFT's wrapper, except that a copy which is there for its bias alone stays frozen.

    Such a router is listed in `modules_to_save` together with its bias. PEFT ignores the second entry, which names no
    module, and saves it with the adapter.
    """

    configs: dict[str, Any]  # the model's `peft_config`
    router_name: str
    adapter_being_loaded: str | None = None
    added_adapters: frozenset[str] = frozenset()  # those that got their copy from a balancer, and not from a config

    def freeze(self) -> None:
        for adapter, router in self.modules_to_save.items():
            listed = getattr(self.configs.get(adapter), "modules_to_save", None) or ()
            if f"{self.router_name}.{BIAS}" in listed:
                router.requires_grad_(False)

    def enable_adapters(self, enabled: bool) -> None:
        super().enable_adapters(enabled)
        self.freeze()

    def set_adapter(self, *args: Any, **kwargs: Any) -> None:
        super().set_adapter(*args, **kwargs)
        self.freeze()

    def set_requires_grad(self, *args: Any, **kwargs: Any) -> None:
        super().set_requires_grad(*args, **kwargs)
        self.freeze()

    def adapter_state_dict_load_map(self, adapter_name: str) -> dict[str, str]:
        """PEFT demands every key of this map, but an adapter that was saved without a balancer has none of them."""
        if adapter_name not in self.added_adapters:
            return super().adapter_state_dict_load_map(adapter_name)
        self.adapter_being_loaded = adapter_name
        return {}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        adapter, self.adapter_being_loaded = self.adapter_being_loaded, None
        if adapter in self.modules_to_save:
            for key in self.modules_to_save[adapter].state_dict():
                if prefix + key in state_dict:
                    state_dict[f"{prefix}modules_to_save.{adapter}.{key}"] = state_dict.pop(prefix + key)
        super()._load_from_state_dict(state_dict, prefix, *args)


def is_base_copy(router: Router) -> bool:
    """Whether this is the router that PEFT keeps for `disable_adapter`."""
    steps = zip(router.path, router.path[1:], strict=False)
    return any(isinstance(parent, ModulesToSaveWrapper) and child is parent.original_module for parent, child in steps)


def give_biases_to_active_adapter(model: nn.Module) -> None:
    """Unless it has them. Does nothing to a model without adapters."""
    for module in model.modules():
        if hasattr(type(module), "active_peft_config") and module.active_peft_config.is_prompt_learning:  # type: ignore[union-attr]
            raise ValueError("LoadBalancer: a prompt-learning adapter cannot own routing biases; use one such as LoRA")
    layer = next((module for module in model.modules() if isinstance(module, BaseTunerLayer)), None)
    if layer is None or not layer.active_adapters:
        return
    for router in find_routers(model):
        wrapper = _wrapper_around(router)
        if wrapper is not None and not is_base_copy(router):
            continue
        owners = [*adapter_biases(router.holder), *(wrapper.modules_to_save if wrapper is not None else ())]
        if not any(adapter in owners for adapter in layer.active_adapters):
            _give_bias(router, layer.active_adapters[0], layer)
        if (wrapper := _wrapper_around(router)) is not None:  # which a saved adapter's config may have made
            _keep_frozen(wrapper, router)


def copy_biases_to_reference(model: nn.Module) -> None:
    """TRL makes its reference adapter, "ref", by copying the parameters of "default", and a bias is no parameter."""
    parameters = dict(model.named_parameters())
    twins = [(name, name.replace(".ref.", ".default.")) for name in parameters if ".ref." in name]
    if not twins or not all(
        default in parameters and torch.equal(parameters[reference], parameters[default])
        for reference, default in twins
    ):
        return
    for router in find_routers(model):
        if "default" in (biases := adapter_biases(router.holder)):
            switch_of(_adapted_model(router) or model).add(router.holder, "ref", own_bias(biases["default"]))
    buffers = dict(model.named_buffers())
    for name, bias in buffers.items():
        if name.endswith(BIAS) and (default := name.replace(".ref.", ".default.")) in buffers:
            bias.data = buffers[default].clone()


def _give_bias(router: Router, adapter: str, layer: BaseTunerLayer) -> None:
    base, wrapper = _adapted_model(router), _wrapper_around(router)
    if base is not None and _can_be_copied(router):
        if wrapper is None:
            place = router.path.index(router.gate)
            wrapper = ModulesToSaveWrapper(router.gate, adapter).train(router.gate.training)
            setattr(router.path[place - 1], _name_in(router.path[place - 1], router.gate), wrapper)
            router.path.insert(place, wrapper)
        wrapper.update(adapter)
        _keep_frozen(wrapper, router)
        assert isinstance(wrapper, RouterCopies)
        wrapper.added_adapters |= {adapter}
        config = wrapper.configs[adapter] = copy.copy(wrapper.configs[adapter])  # the caller's may serve other models
        name = wrapper.router_name
        config.modules_to_save = [*(config.modules_to_save or ()), name, f"{name}.{BIAS}"]
        follower: ModulesToSaveWrapper = wrapper
    else:
        follower = switch_of(base or router.path[0])
        assert isinstance(follower, BiasSwitch)
        follower.add(router.holder, adapter, own_bias(router.holder))
        counter, device = counter_of(router.holder), own_bias(router.holder).device
        counter.loads[adapter, device] = counter.take(None, device)  # this step's calls were made with the adapter
    follower.set_adapter(adapter)
    follower.enable_adapters(not layer.disable_adapters)


def _can_be_copied(router: Router) -> bool:
    has_adapter = any(isinstance(module, BaseTunerLayer) for module in (*router.path, *router.gate.modules()))
    is_sharded = any(
        is_dtensor(weight) or weight.is_meta or getattr(weight, "_fsdp_flattened", False)
        for weight in router.gate.parameters()
    ) or any("_fsdp_wrapped_module" in module._modules for module in router.path)
    has_the_bias = router.gate in router.path  # otherwise the whole MoE block would be copied, with its experts
    return has_the_bias and not (has_adapter or is_sharded or adapter_biases(router.holder))


def _keep_frozen(wrapper: ModulesToSaveWrapper, router: Router) -> None:
    base = _adapted_model(router)
    if base is not None and type(wrapper) is ModulesToSaveWrapper:
        name = ".".join(part for part in _name_in(base, wrapper).split(".") if part not in _TORCH_WRAPPERS)
        vars(wrapper).update(configs=base.peft_config, router_name=name)
        wrapper.__class__ = RouterCopies
    if isinstance(wrapper, RouterCopies):
        wrapper.freeze()


def _adapted_model(router: Router) -> nn.Module | None:
    """The model that PEFT was given, from which it names modules. The balancer may have got only a part of it."""
    return next((module for module in reversed(router.path) if "peft_config" in vars(module)), None)


def _wrapper_around(router: Router) -> ModulesToSaveWrapper | None:
    return next((module for module in reversed(router.path) if isinstance(module, ModulesToSaveWrapper)), None)


def _name_in(parent: nn.Module, module: nn.Module) -> str:
    return next(name for name, candidate in parent.named_modules() if candidate is module)
