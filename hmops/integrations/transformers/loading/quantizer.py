"""The one point at which `from_pretrained` lets a model be reshaped: built, but not yet sharded, placed or filled."""

import collections
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming, rename_source_key
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from hmops.integrations.transformers.loading.checkpoint import refuse
from hmops.integrations.transformers.loading.tensors import BITS_NAMES, joined_block
from hmops.integrations.transformers.packed_experts import CODES, SCALES, WEIGHTS, hold_packed, is_packed
from hmops.reference.packed import FP4_BLOCK

_METHOD = "hmops_packed"
_NAMES = tuple(weight + suffix for weight in WEIGHTS for suffix in (CODES, SCALES))
_DTYPES = {name: dtype for dtype, name in BITS_NAMES.items()}

Header = tuple[str, tuple[int, ...]]  # safetensors' name of a dtype, and a shape


def is_of_packed_experts(name: str) -> bool:
    return name.rpartition(".")[2] in _NAMES


@register_quantization_config(_METHOD)
class PackedConfig(QuantizationConfigMixin):
    """It is the model's `quantization_config` only while it loads."""

    def __init__(
        self, headers: dict[str, Header], block: tuple[int, int], key_mapping: dict[str, str] | None, **_: Any
    ) -> None:
        self.quant_method: Any = _METHOD
        self.headers, self.block, self.key_mapping = headers, block, key_mapping


@register_quantizer(_METHOD)
class PackedQuantizer(HfQuantizer):
    quantization_config: PackedConfig
    is_trainable = True

    def is_serializable(self) -> bool:
        return True

    def _process_model_before_weight_loading(self, model: PreTrainedModel, **kwargs: Any) -> None:
        config, modules, own = self.quantization_config, dict(model.named_modules()), model.state_dict()
        transforms = get_model_conversion_mapping(model, config.key_mapping)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        layers: dict[str, dict[str, Header]] = collections.defaultdict(dict)
        for key, header in config.headers.items():
            prefix, _, name = key.rpartition(".")
            layers[prefix][name] = header
        for prefix, headers in layers.items():
            weight = rename_source_key(f"{prefix}.down_proj", renamings, [], model.base_model_prefix, own)[0]
            if weight in own:  # the model has no layer for multi-token prediction
                _pack(modules[weight.rpartition(".")[0]], prefix, headers, config.block)

    def update_parallel_plan(self, model: PreTrainedModel, plan: dict[str, str]) -> None:
        """Codes and scales are sharded as their weight would have been."""
        experts = [module for module in model.modules() if hasattr(module, "is_transposed")]
        if not any(map(is_packed, experts)):
            return
        for key in [key for key in plan if key.endswith(tuple(f".experts.{weight}" for weight in WEIGHTS))]:
            plan[key + CODES] = plan[key + SCALES] = plan[key]
            if all(map(is_packed, experts)):
                del plan[key]


def _pack(experts: Any, prefix: str, headers: dict[str, Header], fp8_block: tuple[int, int]) -> None:
    """The shapes come from the model, so a checkpoint that does not fit it is refused."""
    if getattr(experts, "is_transposed", True) or not (experts.has_gate and experts.is_concatenated):
        refuse(f"{prefix} is packed, but {type(experts).__name__} is not laid out as DeepSeek's experts are")
    if missing := [name for name in _NAMES if name not in headers]:
        refuse(f"{prefix}.{missing[0]} is missing")
    tensors, blocks = {}, {}
    for weight in WEIGHTS:
        count, rows, columns = getattr(experts, weight).shape
        is_fp4 = headers[weight + CODES][0] == "I8"
        block = FP4_BLOCK if is_fp4 else fp8_block
        block = blocks[weight] = joined_block(block, rows // 2) if weight == "gate_up_proj" else block
        shapes = {
            weight + CODES: (count, rows, columns // 2 if is_fp4 else columns),
            weight + SCALES: (count, -(-rows // block[0]), -(-columns // block[1])),
        }
        for name, expected in shapes.items():
            dtype_name, shape = headers[name]
            if shape != expected or dtype_name not in _DTYPES:
                refuse(f"{prefix}.{name} is {dtype_name} {list(shape)}, but the config needs integers {list(expected)}")
            tensors[name] = torch.empty(shape, dtype=_DTYPES[dtype_name], device="meta")
    hold_packed(experts, tensors, blocks)
