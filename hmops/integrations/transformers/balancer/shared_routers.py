"""A bias for each adapter on a router that the adapters share.

PEFT cannot copy a router that has an adapter on its weight, that is sharded, or whose bias is in the MoE block.
Each adapter's bias is then a child of the holder, named after the adapter, and the active one hides the base's.
PEFT drops an adapter's name from the keys that it saves, which leaves the stock key.
"""

from typing import Any

from peft.utils.other import ModulesToSaveWrapper
from torch import Tensor, nn

from hmops.integrations.transformers.balancer.counting import counter_of
from hmops.integrations.transformers.balancer.routers import (
    BIAS,
    keep_in_float32,
    own_bias,
    remove_hooks,
    restore_float32,
)

_SWITCH_BOX = "adapter_biases"  # unloading puts a module in each wrapper's place, so the switch has a box to throw away


class AdapterBias(ModulesToSaveWrapper):
    """One adapter's bias. It wraps nothing, but PEFT asks only wrappers what else to save."""

    def __init__(self, adapter: str, bias: Tensor) -> None:
        super().__init__(nn.Identity(), adapter)
        self.register_buffer(BIAS, bias.clone())
        keep_in_float32(self)

    def adapter_state_dict(self, adapter_name: str, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:  # type: ignore[override]
        restore_float32(self)
        return {BIAS: state_dict.get(BIAS, own_bias(self))} if adapter_name in self.modules_to_save else {}

    def unload_and_optionally_merge_module(self, *_: Any, **__: Any) -> nn.Module:
        return self  # the switch removes it, since PEFT does not visit what lies inside a LoRA layer


class BiasSwitch(ModulesToSaveWrapper):
    """Follows PEFT's choice of adapter for all of a model's shared routers. Only wrappers are told of it."""

    def __init__(self, model: nn.Module) -> None:
        vars(self)["model"] = model  # which is no child
        self.holders: list[nn.Module] = []
        self.chosen: list[str] = []  # the active adapters, with those that have no bias yet
        super().__init__(nn.Identity(), "default")
        super().delete_adapter("default", None)

    def add(self, holder: nn.Module, adapter: str, bias: Tensor) -> None:
        if holder not in self.holders:
            self.holders.append(holder)
            holder.register_forward_pre_hook(_show_active_bias)
            holder._register_load_state_dict_pre_hook(self._load_into_adapter, with_module=True)
        if adapter not in adapter_biases(holder):
            holder.add_module(adapter, AdapterBias(adapter, bias))
        self.update(adapter)
        if adapter in self.chosen:
            self.set_adapter(adapter)

    def check_set_adapter(self, adapter_name: str | list[str]) -> str | None:
        self.chosen = [adapter_name] if isinstance(adapter_name, str) else list(adapter_name)
        return super().check_set_adapter(adapter_name)

    def set_adapter(self, *args: Any, **kwargs: Any) -> None:
        super().set_adapter(*args, **kwargs)
        self._switch()

    def enable_adapters(self, enabled: bool) -> None:
        super().enable_adapters(enabled)
        self._switch()

    def delete_adapter(self, adapter_name: str, new_active_adapters: list[str] | None) -> None:
        super().delete_adapter(adapter_name, new_active_adapters)
        for holder in self.holders:
            if adapter_name in adapter_biases(holder):
                delattr(holder, adapter_name)
        self._switch()

    def adapter_state_dict_load_map(self, adapter_name: str) -> dict[str, str]:
        """PEFT demands every key of this map, and an adapter may have been saved without biases."""
        for holder in self.holders:
            vars(holder)["_adapter_being_loaded"] = adapter_name
        return {}

    def _load_into_adapter(self, holder: nn.Module, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
        adapter = vars(holder).pop("_adapter_being_loaded", None)
        if adapter is not None and prefix + BIAS in state_dict:
            self.add(holder, adapter, own_bias(holder))
            state_dict[f"{prefix}{adapter}.{BIAS}"] = state_dict.pop(prefix + BIAS)

    def unload_and_optionally_merge_module(self, merge: bool, safe_merge: bool, adapter_names: list[str] | None) -> Any:
        merged = (self.active_adapters if adapter_names is None else adapter_names) if merge else []
        for holder in self.holders:
            for adapter, child in adapter_biases(holder).items():
                if adapter in merged:
                    restore_float32(child)
                    setattr(holder, BIAS, own_bias(child))
                delattr(holder, adapter)
            counter_of(holder).adapter = None
            _show_active_bias(holder)
            remove_hooks(holder, lambda hook: hook in (_show_active_bias, self._load_into_adapter))
        delattr(self.model, _SWITCH_BOX)
        return self.original_module

    def _switch(self) -> None:
        active = [] if self.disable_adapters else self.active_adapters
        for holder in self.holders:
            owners = [adapter for adapter in active if adapter in adapter_biases(holder)]
            counter_of(holder).adapter = owners[0] if owners else None
            _show_active_bias(holder)


def switch_of(model: nn.Module) -> BiasSwitch:
    if _SWITCH_BOX not in model._modules:
        model.add_module(_SWITCH_BOX, nn.ModuleDict({"switch": BiasSwitch(model)}))
    switch = model.get_submodule(f"{_SWITCH_BOX}.switch")
    assert isinstance(switch, BiasSwitch)
    return switch


def adapter_biases(holder: nn.Module) -> dict[str, nn.Module]:
    return {name: child for name, child in holder.named_children() if isinstance(child, AdapterBias)}


def _show_active_bias(holder: nn.Module, *_: Any) -> None:
    """An attribute hides the buffer of its name. This runs before each forward too, since `to` replaces buffers."""
    adapter = counter_of(holder).adapter
    if adapter is None:
        vars(holder).pop(BIAS, None)
    else:
        child = holder.get_submodule(adapter)
        restore_float32(child)
        if vars(holder).get(BIAS) is not own_bias(child):
            vars(holder)[BIAS] = own_bias(child)
