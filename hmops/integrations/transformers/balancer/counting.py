"""Hooks that count the tokens that each expert gets, with no host sync."""

import inspect
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from hmops.core.torch_glue.torch_internals import current_backward, under_torch_func
from hmops.distributed.cut import Cut
from hmops.integrations.transformers.balancer.routers import Router, own_bias, remove_hooks
from hmops.ops.slots import DROPPED, count_slots

_INPUTS = ("input_ids", "inputs_embeds", "hidden_states")


class Call(NamedTuple):
    """What a router needs to know of the call that it is part of."""

    has_gradients: bool  # a router cannot tell, since a reentrant checkpoint first runs it without
    is_real: Tensor | None  # [tokens], False at padding
    outer: "Call | None"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.call: Call | None = None  # as a class's default, it would fail torch.compile's guard in a first call


_thread = _Thread()
_adding = threading.Lock()


class CallWatcher:
    """The hooks of a decoder, or of the outermost module, that describe its call to the routers in it."""

    def __init__(self, module: nn.Module) -> None:
        # A subclass or a wrapper may take its arguments as `*args`.
        forwards = [vars(cls)["forward"] for cls in type(module).__mro__ if "forward" in vars(cls)]
        signatures = [tuple(inspect.signature(forward).parameters)[1:] for forward in forwards]
        self.positional_names = next((names for names in signatures if "attention_mask" in names), ())
        module.register_forward_pre_hook(self, with_kwargs=True)
        module.register_forward_hook(end_call, always_call=True)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        arguments = dict(zip(self.positional_names, args, strict=False)) | kwargs
        mesh = getattr(module, "context_parallel", None)
        is_real = _real_tokens(arguments) if mesh is None else _real_tokens_of_span(mesh, arguments)
        _thread.call = Call(torch.is_grad_enabled(), is_real, _thread.call)


def end_call(*_: Any) -> None:
    if _thread.call is not None:
        _thread.call = _thread.call.outer


def _real_tokens(arguments: dict[str, Any]) -> Tensor | None:
    mask = arguments.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        return None
    inputs = [arguments[name] for name in _INPUTS if isinstance(arguments.get(name), Tensor)]
    length = (inputs[0] if inputs else mask).shape[1]
    return mask[:, -length:].flatten() != 0  # the mask also covers what a cache holds


def _real_tokens_of_span(mesh: DeviceMesh, arguments: dict[str, Any]) -> Tensor | None:
    """Under context parallelism the routers see one span of each row, which may end in filler."""
    mask = arguments.get("attention_mask")
    if not isinstance(mask, Tensor) or mask.ndim != 2:
        inputs = [arguments[name] for name in _INPUTS if isinstance(arguments.get(name), Tensor)]
        if not inputs:
            return None
        mask = inputs[0].new_ones(inputs[0].shape[:2])
    return Cut(mesh, mask.shape[1]).cut(mask != 0).flatten()


class LoadCounter:
    """The forward hook of a gate."""

    def __init__(self, experts: int) -> None:
        self.experts = experts
        # [2, experts]: the load of the calls without gradients, and of those with. Where adapters share one gate,
        # each has its own. So has each device, since a copy to it would be a sync.
        self.loads: dict[tuple[str | None, torch.device], Tensor] = {}
        self.adapter: str | None = None

    def __call__(self, gate: nn.Module, args: Any, outputs: tuple[Tensor, ...]) -> None:
        if not gate.training or under_torch_func():
            return
        if torch.compiler.is_compiling():
            if _thread.call is not None:  # a checkpoint's second run lies outside the decoder's call
                self._add(outputs[2], _thread.call)
        elif current_backward() == -1:  # and inside the backward
            call = _thread.call or Call(torch.is_grad_enabled(), None, None)  # a layer may be called alone
            with _adding, torch.inference_mode(False):
                self._add(outputs[2], call)

    def _add(self, expert_indices: Tensor, call: Call) -> None:
        indices = expert_indices.flatten(0, -2)
        if call.is_real is not None and len(call.is_real) == len(indices):
            indices = indices.where(call.is_real.to(indices.device)[:, None], DROPPED)
        self._load(self.adapter, indices.device)[int(call.has_gradients)].add_(count_slots(indices, self.experts))

    def take(self, adapter: str | None, device: torch.device) -> Tensor:
        """The load so far, which starts again at zero."""
        with _adding, torch.inference_mode(False):
            self._load(adapter, device)
            total = self.loads.pop((adapter, device))
            others = [self.loads.pop(key) for key in list(self.loads) if key[0] == adapter]
            self._load(adapter, device)  # now, since compiled code cannot make it inside a checkpoint
        return sum((load.to(device) for load in others if not load.is_meta), total)

    def _load(self, adapter: str | None, device: torch.device) -> Tensor:
        if (adapter, device) not in self.loads:
            self.loads[adapter, device] = torch.zeros(2, self.experts, dtype=torch.int64, device=device)
        return self.loads[adapter, device]


def counter_of(holder: nn.Module) -> LoadCounter:
    """It is kept on the module, so that a copy of the module, such as an adapter's, has a counter of its own."""
    if "_load_counter" not in vars(holder):
        vars(holder)["_load_counter"] = LoadCounter(own_bias(holder).numel())
    return vars(holder)["_load_counter"]


def start_counting(router: Router) -> None:
    """Add whichever hooks are missing."""
    counter = counter_of(router.holder)
    if counter not in router.gate._forward_hooks.values():
        router.gate.register_forward_hook(counter)
    outermost = [module for module in router.path if type(module).forward is not nn.Module.forward][:1]
    decoder = [module for module in router.path if isinstance(module, PreTrainedModel)][-1:]
    for module in outermost + decoder:
        if end_call not in module._forward_hooks.values():
            CallWatcher(module)


def stop_counting(module: nn.Module) -> None:
    remove_hooks(module, lambda hook: hook is end_call or isinstance(hook, CallWatcher | LoadCounter))
    counter = vars(module).get("_load_counter")
    if counter is not None and counter.adapter is None:
        del vars(module)["_load_counter"]
