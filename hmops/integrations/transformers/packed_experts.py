"""How a module of routed experts holds packed weights.

In place of a weight `name` it has two frozen parameters, `name_codes` and `name_scales`. They hold the checkpoint's
bits as integers, which `to(dtype)` and FSDP's mixed precision leave alone. Their new names keep adapters off them.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from hmops.ops.grouped_matmul.packed_weight import PackedWeight

WEIGHTS = ("gate_up_proj", "down_proj")
CODES, SCALES = "_codes", "_scales"

# The integer dtype that holds each stored one.
CODE_BITS = {torch.float8_e4m3fn: torch.uint8, torch.int8: torch.int8}
SCALE_BITS = {torch.float32: torch.int32, torch.float8_e8m0fnu: torch.uint8}


def is_packed(module: nn.Module) -> bool:
    return "packed_blocks" in vars(module)


def hold_packed(experts: Any, tensors: Mapping[str, Tensor], blocks: dict[str, tuple[int, int]]) -> None:
    """Replace the module's weights by these codes and scales. `blocks` has each weight's block."""
    for name in WEIGHTS:
        delattr(experts, name)
    for name, tensor in tensors.items():
        experts.register_parameter(name, nn.Parameter(tensor, requires_grad=False))
    experts.packed_blocks = blocks
    experts._is_hf_initialized = True
    # No other implementation can run it, so it follows neither `unpatch` nor `set_experts_implementation`.
    experts.config = copy.copy(experts.config)
    experts.config._experts_implementation = "hmops"
    experts._register_load_state_dict_pre_hook(_refuse_adapter)


def expert_weight(experts: Any, name: str) -> Tensor | PackedWeight:
    """[E, K, N], as `grouped_matmul` takes it, whether or not the module is packed."""
    if not is_packed(experts):
        weight = getattr(experts, name)
        return weight if experts.is_transposed else weight.mT
    codes, scales = getattr(experts, name + CODES), getattr(experts, name + SCALES)
    return PackedWeight(as_stored(codes, CODE_BITS), as_stored(scales, SCALE_BITS), experts.packed_blocks[name])


def as_stored(bits: Tensor, table: Mapping[torch.dtype, torch.dtype]) -> Tensor:
    for stored, held in table.items():
        if bits.dtype == held:
            return bits.view(stored)
    raise TypeError(f"the bits of packed experts were converted to {bits.dtype}; cast a model with `to`, not `type`")


def _refuse_adapter(state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """PEFT would drop such weights in silence."""
    for key in state_dict:
        if key.startswith(prefix) and "lora_" in key.removeprefix(prefix):
            raise ValueError(f"{key} adapts routed experts, which are packed here and take no adapter")
