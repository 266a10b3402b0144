"""Auxiliary-loss-free load balancing."""

import sys
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import TrainerCallback

from hmops.integrations.transformers.balancer.counting import (
    LoadCounter,
    counter_of,
    start_counting,
    stop_counting,
)
from hmops.integrations.transformers.balancer.resuming import accept_saved_format, forget_saved_format
from hmops.integrations.transformers.balancer.routers import (
    BIAS,
    allow_casts,
    find_routers,
    keep_in_float32,
    make_buffer,
    own_bias,
)
from hmops.nn._options import as_number


class LoadBalancer(TrainerCallback):
    """Moves the routers' `e_score_correction_bias` towards an even load on the experts.

    It counts the real tokens of the model's forwards in training mode. Call `step` after each optimiser step, or give
    it to `Trainer` as a callback. `group` holds the ranks whose counts are summed, by default all. If the model has a
    PEFT adapter, or gets one later, the biases that move are the adapter's own.
    """

    def __init__(self, model: nn.Module, rate: float = 1e-3, group: "dist.ProcessGroup | None" = None) -> None:
        if not isinstance(model, nn.Module):
            raise TypeError(f"LoadBalancer: model is a {type(model).__name__}, expected a torch.nn.Module")
        self.rate, self.group = as_number("LoadBalancer: rate", rate, 0), group
        self.imbalance: float | None = None
        self._model: nn.Module | None = model
        if not find_routers(model):
            raise ValueError(f"LoadBalancer: the model has no router with an {BIAS}")
        accept_saved_format(model)
        self._begin()

    @torch.no_grad()
    def step(self) -> float:
        """Lower by `rate` the bias of each expert above the mean load, raise that of each below, and count anew.

        Returns the imbalance: by what share of the mean the busiest expert exceeded it, averaged over the routers.
        Every rank must call it.
        """
        biases, loads = self._take_loads()
        if not biases:
            self.imbalance = 0.0
            return self.imbalance
        totals = torch.cat([load.to(loads[0].device) for load in loads], dim=1)
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(totals, group=self.group)
        # Beside calls with gradients, those without are sampling, or score a reference.
        without_gradients, with_gradients = totals
        totals = torch.where(with_gradients.any(), with_gradients, without_gradients)

        excesses, are_used = [], []
        for bias, load in zip(biases, totals.split([bias.numel() for bias in biases]), strict=True):
            above_mean = load * len(load) - load.sum()  # in integers, which do not round
            bias.sub_(above_mean.to(bias).sign().view_as(bias), alpha=self.rate)
            excesses.append(above_mean.max() / load.sum().clamp(min=1))
            are_used.append(load.any())  # an inactive adapter's router is not
        self.imbalance = (torch.stack(excesses).sum() / torch.stack(are_used).sum().clamp(min=1)).item()
        return self.imbalance

    def remove(self) -> None:
        """Take its hooks off the model. An adapter keeps its biases."""
        for module in self._model.modules() if self._model is not None else ():
            stop_counting(module)
            allow_casts(module)
            forget_saved_format(module)
        self._model = None

    def on_init_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._begin()  # TRL adds its adapters before this, and a checkpoint is loaded after it

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._take_loads()  # a resumed run would not have the counts of earlier calls

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self.step()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if self.imbalance is not None and "loss" in (logs or ()):
            logs["expert_imbalance"] = state.log_history[-1]["expert_imbalance"] = self.imbalance

    def _begin(self) -> None:
        self._take_loads()
        if self._model is not None and "peft" in sys.modules:
            from hmops.integrations.transformers.balancer.adapters import copy_biases_to_reference

            copy_biases_to_reference(self._model)

    def _take_loads(self) -> tuple[list[Tensor], list[Tensor]]:
        """The biases that may move, and the load on each since the last time."""
        biases, loads = [], []
        for holder, counter, adapter in _attach(self._model) if self._model is not None else ():
            biases.append(own_bias(holder))
            loads.append(counter.take(adapter, biases[-1].device))
        return biases, loads


def _attach(model: nn.Module) -> list[tuple[nn.Module, LoadCounter, str | None]]:
    """Hook every router, and list the holders of the biases that may move, each with where its load is counted.

    This is repeated at every step, because adapters come and go.
    """
    for router in find_routers(model):
        make_buffer(router.holder)
        keep_in_float32(router.holder)
        start_counting(router)
    if "peft" not in sys.modules:  # which is optional, and slow to import
        return [(router.holder, counter_of(router.holder), None) for router in find_routers(model)]

    from hmops.integrations.transformers.balancer import adapters

    adapters.give_biases_to_active_adapter(model)
    movable: list[tuple[nn.Module, LoadCounter, str | None]] = []
    for router in find_routers(model):
        counter, biases = counter_of(router.holder), adapters.adapter_biases(router.holder)
        for adapter, holder in biases.items():
            keep_in_float32(holder)
            movable.append((holder, counter, adapter))
        if biases or adapters.is_base_copy(router):
            counter.take(None, own_bias(router.holder).device)  # the base's load is of no use
        else:
            movable.append((router.holder, counter, None))
    return movable
