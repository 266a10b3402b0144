"""Routers. Each returns logits [T, E], and weights and expert indices [T, K]."""

from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SqrtSoftplusActivation

from hmops.integrations.transformers.parts.base import Part
from hmops.integrations.transformers.parts.hooks import has_own_hooks
from hmops.ops.gate import mega_gate, mega_gate_route

Routing = tuple[Tensor, Tensor, Tensor]

_SCORING_FUNCS = {SqrtSoftplusActivation: "sqrtsoftplus", nn.Sigmoid: "sigmoid"}
_TRIAL_TOKENS = 16


def _by_expert(logits: Tensor, weights: Tensor, indices: Tensor) -> list[Tensor]:
    """transformers leaves the order of a token's slots open."""
    return [logits, torch.zeros_like(logits).scatter_add(-1, indices, weights)]


class _Router(Part):
    @classmethod
    def objection(cls, module: Any) -> str | None:
        if "score_fn" in cls.holds and type(module.score_fn) not in _SCORING_FUNCS:
            return f"scores by {type(module.score_fn).__name__}, expected sqrtsoftplus or sigmoid"
        return None

    @classmethod
    def run_trial(cls, module: Any, draw: Callable[..., Tensor]) -> list[Tensor]:
        return _by_expert(*module(draw(1, _TRIAL_TOKENS, module.weight.shape[1])))

    def _route(self, hidden_states: Tensor, bias: Tensor, **options: Any) -> Routing:
        scale = self.routed_scaling_factor
        return mega_gate(hidden_states, self.weight, bias, top_k=self.top_k, routed_scaling_factor=scale, **options)


class SoftmaxRouter(_Router):
    """DeepSeek-V2's: no bias, no normalisation, and perhaps groups that are as good as their best expert."""

    holds: ClassVar = {"weight"}

    @classmethod
    def objection(cls, module: Any) -> str | None:
        return None if hasattr(module, "topk_method") else "has no topk_method, as DeepSeek-V2's router has"

    def forward(self, hidden_states: Tensor) -> Routing:
        groups = {} if self.topk_method == "greedy" else {"num_groups": self.num_group, "top_k_groups": self.topk_group}
        no_bias = torch.zeros(self.weight.shape[0], device=self.weight.device)
        return self._route(hidden_states, no_bias, scoring_func="softmax", normalize=False, group_top_k=1, **groups)


class GroupedRouter(_Router):
    """DeepSeek-V3's and GLM's: biased sigmoid scores, within the best groups."""

    holds: ClassVar = {"weight", "e_score_correction_bias"}

    def forward(self, hidden_states: Tensor) -> Routing:
        return self._route(
            hidden_states,
            self.e_score_correction_bias,
            scoring_func="sigmoid",
            normalize=bool(self.norm_topk_prob),
            normalize_top1=True,
            num_groups=self.num_group,
            top_k_groups=self.topk_group,
        )


class TopKRouter(_Router):
    """DeepSeek-V4's: biased scores from a child, over all experts."""

    holds: ClassVar = {"weight", "e_score_correction_bias", "score_fn"}

    def forward(self, hidden_states: Tensor) -> Routing:
        if has_own_hooks(self.score_fn):
            return super().forward(hidden_states)
        scoring_func = _SCORING_FUNCS[type(self.score_fn)]
        return self._route(hidden_states, self.e_score_correction_bias, scoring_func=scoring_func, normalize_top1=True)


class HashRouter(_Router):
    """DeepSeek-V4's first layers': a table gives each token's experts."""

    holds: ClassVar = {"weight", "tid2eid", "score_fn"}

    @classmethod
    def shrink(cls, stand_in: Any) -> None:
        stand_in.tid2eid = torch.randint(stand_in.weight.shape[0], (_TRIAL_TOKENS, stand_in.top_k))

    @classmethod
    def run_trial(cls, module: Any, draw: Callable[..., Tensor]) -> list[Tensor]:
        return _by_expert(*module(draw(1, _TRIAL_TOKENS, module.weight.shape[1]), torch.arange(_TRIAL_TOKENS)))

    def forward(self, hidden_states: Tensor, input_ids: Tensor) -> Routing:
        if has_own_hooks(self.score_fn):
            return super().forward(hidden_states, input_ids)
        logits = F.linear(hidden_states.flatten(0, -2), self.weight)
        indices = self.tid2eid[input_ids.flatten()].long()
        # The table has chosen, so the gate is offered those K experts alone, and its ranking of them is undone.
        chosen = logits.gather(-1, indices)
        weights, order = mega_gate_route(
            chosen,
            chosen.new_zeros(self.top_k),
            top_k=self.top_k,
            routed_scaling_factor=self.routed_scaling_factor,
            scoring_func=_SCORING_FUNCS[type(self.score_fn)],
            normalize_top1=True,
        )
        return logits, weights.scatter(-1, order, weights), indices


def router_part(module: nn.Module) -> type[Part]:
    """Routers differ in what they hold, so they need no table. One that fits none is refused as the commonest."""
    return next((part for part in (TopKRouter, HashRouter, SoftmaxRouter) if part.fits(module)), GroupedRouter)
