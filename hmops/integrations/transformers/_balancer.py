"""Auxiliary-loss-free load balancing."""

import inspect
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel, TrainerCallback

from hmops.core.torch_glue.torch_internals import under_torch_func
from hmops.integrations.transformers._routers import GroupedRouter, TopKRouter
from hmops.nn._options import as_number
from hmops.ops.slots import DROPPED, count_slots


class LoadBalancer(TrainerCallback):
    """Moves the routers' `e_score_correction_bias` towards an even load on the experts.

    It counts the real tokens of the model's forwards in training mode. Call `step` after each optimiser step, or give
    it to `Trainer` as a callback. `group` holds the ranks whose counts are summed, by default all.
    """

    def __init__(self, model: nn.Module, rate: float = 1e-3, group: "dist.ProcessGroup | None" = None) -> None:
        self.rate, self.group = as_number("LoadBalancer: rate", rate, 0), group
        self.imbalance: float | None = None
        self._counters = [_Counter(decoder, routers) for decoder, routers in _routers_by_decoder(model).items()]
        if not self._counters:
            raise ValueError("LoadBalancer: the model has no router with an e_score_correction_bias")

    @torch.no_grad()
    def step(self) -> float:
        """Lower by `rate` the bias of each expert above the mean load, raise that of each below, and count anew.

        Returns the imbalance: by what share of the mean the busiest expert exceeded it, averaged over the routers.
        Every rank must call it.
        """
        routers = [router for counter in self._counters for router in counter.routers]
        loads = [load for counter in self._counters for load in counter.take()]
        totals = torch.cat([load.to(loads[0].device) for load in loads])
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(totals, group=self.group)
        excesses, used = [], 0
        for router, load in zip(routers, totals.split([len(load) for load in loads]), strict=True):
            above_mean = load * len(load) - load.sum()  # in integers, which do not round
            if router.e_score_correction_bias.element_size() < 4:  # in which a step would be rounded away
                router.e_score_correction_bias = router.e_score_correction_bias.float()
            bias = router.e_score_correction_bias
            bias.sub_(above_mean.sign().to(bias), alpha=self.rate)
            excesses.append(above_mean.max() / load.sum().clamp(min=1))
            used += bool(load.any())  # peft keeps an idle twin of a router in modules_to_save
        self.imbalance = (torch.stack(excesses).sum() / max(used, 1)).item()
        return self.imbalance

    def remove(self) -> None:
        """Take its hooks off the model."""
        for counter in self._counters:
            for handle in counter.handles:
                handle.remove()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.step()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self.imbalance is not None and "loss" in (logs or ()):
            logs["expert_imbalance"] = state.log_history[-1]["expert_imbalance"] = self.imbalance


def _routers_by_decoder(model: nn.Module) -> dict[nn.Module, list[Any]]:
    """A router's decoder is the innermost transformers model around it."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"LoadBalancer: model is a {type(model).__name__}, expected a transformers model")
    routers = {module for module in model.modules() if GroupedRouter.fits(module) or TopKRouter.fits(module)}
    owners = [module for module in model.modules() if isinstance(module, PreTrainedModel)]
    decoders = {module: owner for owner in owners for module in owner.modules() if module in routers}
    return {owner: [router for router in decoders if decoders[router] is owner] for owner in decoders.values()}


class _Counter:
    """The load on one decoder's experts. A checkpoint's second run lies outside the decoder's call, and is not seen."""

    def __init__(self, decoder: nn.Module, routers: list[Any]) -> None:
        self.routers, self.names = routers, tuple(inspect.signature(decoder.forward).parameters)
        self.loads = [self._no_load(router) for router in routers]
        self.is_counting = False
        self.mask: Tensor | None = None
        self.handles = [
            decoder.register_forward_pre_hook(self._begin, with_kwargs=True),
            decoder.register_forward_hook(self._end, always_call=True),
            *(router.register_forward_hook(self._count) for router in routers),
        ]

    def take(self) -> list[Tensor]:
        loads = [
            load.to(router.e_score_correction_bias.device)
            for load, router in zip(self.loads, self.routers, strict=True)
        ]
        self.loads = [self._no_load(router) for router in self.routers]
        return loads

    @staticmethod
    def _no_load(router: Any) -> Tensor:
        device = router.e_score_correction_bias.device
        return torch.zeros(router.weight.shape[0], dtype=torch.int64, device="cpu" if device.type == "meta" else device)

    def _begin(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        mask = (dict(zip(self.names, args, strict=False)) | kwargs).get("attention_mask")
        self.mask = mask if isinstance(mask, Tensor) and mask.ndim == 2 else None
        self.is_counting = decoder.training and not under_torch_func()

    def _end(self, *_: Any) -> None:
        self.is_counting, self.mask = False, None

    def _count(self, router: Any, args: Any, outputs: tuple[Tensor, ...]) -> None:
        if not self.is_counting:
            return
        indices, place = outputs[2], self.routers.index(router)
        if self.mask is not None:  # which also covers what a cache holds
            real = self.mask[:, -(indices.shape[0] // self.mask.shape[0]) :]
            indices = indices.where(real.reshape(-1, 1).to(indices.device) != 0, DROPPED)
        self.loads[place] = self.loads[place].to(indices.device) + count_slots(indices, router.weight.shape[0])
