"""Making `save_pretrained` write packed experts as the checkpoint had them. It runs a model's conversions backwards."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.core_model_loading import Concatenate, ConversionOps, MergeModulelist, WeightConverter

from hmops.integrations.transformers.loading.checkpoint import Checkpoint
from hmops.integrations.transformers.loading.tensors import refine_scales
from hmops.integrations.transformers.packed_experts import CODE_BITS, CODES, SCALE_BITS, SCALES, as_stored, is_packed


@dataclass
class ToBits(ConversionOps):
    """From each expert's matrix on disk to the integers that the module holds, or back."""

    stored_dtype: torch.dtype
    bits_dtype: torch.dtype
    rows: int
    repeats: int = 1  # of each row of scales
    is_reversed: bool = False

    def convert(self, input_dict: dict[str, Any], *args: Any, **kwargs: Any) -> dict[str, Any]:
        if self.is_reversed:
            return {name: bits[:: self.repeats].view(self.stored_dtype) for name, bits in input_dict.items()}
        return {pattern: [self._bits(tensor) for tensor in tensors] for pattern, tensors in input_dict.items()}

    def _bits(self, tensor: Tensor) -> Tensor:
        return refine_scales(tensor.view(self.bits_dtype), self.repeats, self.rows)

    @property
    def reverse_op(self) -> ConversionOps:
        return replace(self, is_reversed=not self.is_reversed)


def save_as_stored(model: Any, checkpoint: Checkpoint) -> None:
    for name, module in model.named_modules():
        if is_packed(module):
            model._weight_conversions += _converters(name, module, checkpoint)


def _converters(prefix: str, experts: Any, checkpoint: Checkpoint) -> list[WeightConverter]:
    converters = []
    for weight, matrices in checkpoint.naming.matrices.items():
        is_fp8 = getattr(experts, weight + CODES).dtype == CODE_BITS[torch.float8_e4m3fn]
        repeats = checkpoint.block[0] // experts.packed_blocks[weight][0] if is_fp8 else 1
        kinds = (CODES, "weight", CODE_BITS, 1), (SCALES, checkpoint.naming.scale, SCALE_BITS, repeats)
        for suffix, leaf, dtypes, times in kinds:
            bits = getattr(experts, weight + suffix)
            stored_dtype = as_stored(torch.empty(0, dtype=bits.dtype), dtypes).dtype
            operations = [ToBits(stored_dtype, bits.dtype, bits.shape[1] // len(matrices), times), MergeModulelist()]
            if len(matrices) > 1:
                operations.append(Concatenate(dim=1))
            sources = [f"{prefix}.*.{matrix}.{leaf}" for matrix in matrices]
            converters.append(WeightConverter(sources, f"{prefix}.{weight}{suffix}", operations))
    return converters


def unpacked_modules(model: PreTrainedModel) -> list[str]:
    """Other loaders go by the config, and would look for a scale beside each of these."""
    return [
        name
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear) or (hasattr(module, "is_transposed") and not is_packed(module))
    ]
