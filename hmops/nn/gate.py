"""The mixture-of-experts gate as a module."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from hmops.core.checks import INTEGERS, check_count, check_dtype, check_shape, check_tensor, is_dtensor, reported_as
from hmops.nn._base import Device, Float32Buffers
from hmops.nn._options import as_flag, as_number, as_size
from hmops.nn._sharded import assign, draw, whole
from hmops.ops.gate import mega_gate
from hmops.ops.gate.losses import sequence_balance_loss, switch_balance_loss
from hmops.ops.gate.primitives import check_groups, check_scoring_func
from hmops.ops.slots import DROPPED, count_slots


class MegaGate(Float32Buffers):
    """`mega_gate` with its `weight` [E, H], and the biases [E] that balance the load with no auxiliary loss.

    `bias` serves text tokens, and `bias_vl`, which is None unless `vision_enabled`, image tokens. Both are float32
    buffers whatever the module's dtype, because bfloat16 would round away the steps of `update_bias`.
    """

    bias: Tensor
    bias_vl: Tensor | None
    # Private, so that no subclass's own `num_groups` changes the routing. An older pickle has only this default.
    _routing: Mapping[str, Any] = {}

    def __init__(
        self,
        *,
        hidden_size: int,
        num_experts: int,
        top_k: int,
        scoring_func: str = "sqrtsoftplus",
        routed_scaling_factor: float = 1.0,
        vision_enabled: bool = False,
        initializer_range: float = 0.02,
        normalize_top1: bool = False,
        normalize: bool = True,
        num_groups: int = 1,
        top_k_groups: int = 1,
        group_top_k: int = 2,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = as_size("MegaGate: hidden_size", hidden_size)
        self.num_experts = as_size("MegaGate: num_experts", num_experts)
        self.top_k = as_size("MegaGate: top_k", top_k, self.num_experts)
        groups = {"num_groups": num_groups, "top_k_groups": top_k_groups, "group_top_k": group_top_k}
        groups = {name: as_size(f"MegaGate: {name}", value) for name, value in groups.items()}
        if num_groups == top_k_groups == 1:
            groups = {}
        else:
            check_groups(self.num_experts, self.top_k, **groups, op="MegaGate: ")
        self._routing = groups if as_flag("MegaGate: normalize", normalize) else {**groups, "normalize": False}
        check_scoring_func("MegaGate: scoring_func", scoring_func)
        self.scoring_func = scoring_func
        self.routed_scaling_factor = float(as_number("MegaGate: routed_scaling_factor", routed_scaling_factor))
        self.vision_enabled = as_flag("MegaGate: vision_enabled", vision_enabled)
        self.normalize_top1 = as_flag("MegaGate: normalize_top1", normalize_top1)
        self.initializer_range = as_number("MegaGate: initializer_range", initializer_range, 0)
        self.weight = nn.Parameter(torch.empty(self.num_experts, self.hidden_size, device=device, dtype=dtype))
        self.register_buffer("bias", torch.empty(self.num_experts, device=device, dtype=torch.float32))
        self.register_buffer("bias_vl", torch.empty_like(self.bias) if self.vision_enabled else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        draw(nn.init.normal_, self.weight, std=self.initializer_range)
        self._restore_buffers()
        for bias in self.buffers():
            nn.init.zeros_(bias)

    def forward(
        self, hidden_states: Tensor, image_mask: Tensor | None = None, expert_indices: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Logits [T, E], routing weights [T, K] and expert indices [T, K] for `hidden_states` [..., H].

        `expert_indices` [T, K] replace the gate's own choice.
        """
        if self.bias.dtype != torch.float32:
            self._restore_buffers()
        return mega_gate(
            hidden_states,
            self.weight,
            self.bias,
            vision_bias=self.bias_vl,
            image_mask=image_mask,
            top_k=self.top_k,
            routed_scaling_factor=self.routed_scaling_factor,
            scoring_func=self.scoring_func,
            normalize_top1=self.normalize_top1,
            expert_indices=expert_indices,
            **self._routing,
        )

    def balance_loss(self, logits: Tensor, *, sequence_length: int | None = None, mask: Tensor | None = None) -> Tensor:
        """`switch_balance_loss` of `forward`'s logits, or with a `sequence_length`, `sequence_balance_loss`.

        As in Megatron, it counts each token's best experts with no bias and no groups. `mask` marks the real tokens.
        """
        op = "MegaGate.balance_loss"
        check_tensor(op, "logits", logits)
        check_shape(f"{op}: logits", logits, "T", self.num_experts)
        tokens, best = logits.shape[0], logits.detach().topk(self.top_k).indices
        if isinstance(mask, Tensor):
            check_shape(f"{op}: mask, flattened,", mask := mask.flatten(), tokens)
        if sequence_length is None:
            return switch_balance_loss(logits, best, scoring_func=self.scoring_func, mask=mask)
        if not isinstance(sequence_length, torch.SymInt):
            check_count(f"{op}: sequence_length", sequence_length, 1)
        if tokens % sequence_length:
            raise ValueError(f"{op}: sequence_length is {sequence_length}, expected it to divide {tokens} tokens")
        sequences = tokens // sequence_length, sequence_length
        mask = mask.view(sequences) if isinstance(mask, Tensor) else mask
        routing = logits.unflatten(0, sequences), best.unflatten(0, sequences)
        return sequence_balance_loss(*routing, scoring_func=self.scoring_func, mask=mask)

    @torch.no_grad()
    def update_bias(
        self,
        expert_indices: Tensor,
        rate: float = 1e-3,
        *,
        image_mask: Tensor | None = None,
        group: "dist.ProcessGroup | None" = None,
    ) -> None:
        """Lower by `rate` the bias of each expert that got more than the mean load, and raise that of each with less.

        Call it once a step with the step's `expert_indices` [T, K]. With `image_mask`, each kind of token moves its
        own bias. With `group`, the loads are summed over its ranks, so that their biases stay equal.
        """
        check_tensor("MegaGate.update_bias", "expert_indices", expert_indices)
        check_shape("MegaGate.update_bias: expert_indices", expert_indices, "T", self.top_k)
        check_dtype("MegaGate.update_bias: expert_indices", expert_indices, *INTEGERS)
        rate = as_number("MegaGate.update_bias: rate", rate, 0)
        if group is not None and is_dtensor(expert_indices):
            raise ValueError("MegaGate.update_bias: group is given, expected None for indices in a DTensor")
        expert_indices = whole(expert_indices)
        self._widen_buffers()
        biases = [self.bias] if self.bias_vl is None else [self.bias, self.bias_vl]
        if image_mask is not None and self.bias_vl is not None:
            check_tensor("MegaGate.update_bias", "image_mask", image_mask)
            image_mask = whole(image_mask)
            check_dtype("MegaGate.update_bias: image_mask", image_mask, torch.bool)
            check_shape("MegaGate.update_bias: image_mask, flattened,", image_mask.flatten(), len(expert_indices))
        if self.bias_vl is not None:
            slots = 2 * expert_indices + (0 if image_mask is None else image_mask.reshape(-1, 1))
            expert_indices = slots.masked_fill(expert_indices == DROPPED, DROPPED)
        with reported_as("MegaGate.update_bias"):
            loads = count_slots(expert_indices, len(biases) * self.num_experts)
        if group is not None:
            dist.all_reduce(loads, group=group)
        for bias, load in zip(biases, loads.view(-1, len(biases)).T, strict=True):
            shortfall = load.sum() - self.num_experts * load  # in integers, so that a tie is exact
            assign(bias, whole(bias).add(shortfall.clamp(-1, 1), alpha=rate))

    def extra_repr(self) -> str:
        names = "hidden_size", "num_experts", "top_k", "scoring_func", "routed_scaling_factor", "vision_enabled"
        options = {name: getattr(self, name) for name in names} | dict(self._routing)
        return ", ".join(f"{name}={value!r}" for name, value in options.items())
