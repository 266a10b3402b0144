"""Letting `Trainer` load the checkpoints that it saves of a whole model.

It saves with `save_pretrained`, which writes the names and layouts of the original release, and resumes with
`load_state_dict`, which skips them. That loses the experts of most models, and the biases of some.
"""

import copy
from collections import defaultdict
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

from hmops.integrations.transformers.balancer.routers import remove_hooks


def accept_saved_format(model: nn.Module) -> None:
    if isinstance(model, PreTrainedModel):
        forget_saved_format(model)
        model._register_load_state_dict_pre_hook(_convert_saved_format, with_module=True)


def forget_saved_format(model: nn.Module) -> None:
    remove_hooks(model, lambda hook: hook is _convert_saved_format)


def _convert_saved_format(model: PreTrainedModel, state_dict: dict[str, Tensor], prefix: str, *_: Any) -> None:
    if prefix:  # the keys are those of a wrapper, which `save_pretrained` did not write
        return
    own = dict(model.named_parameters(remove_duplicate=False)) | dict(model.named_buffers(remove_duplicate=False))
    transforms = getattr(model, "_weight_conversions", None) or get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]

    def rename(key: str) -> tuple[str, str | None]:
        """The model's name for a saved tensor, and the converter's pattern if it is only a part, as one expert is."""
        return rename_source_key(key, renamings, converters, model.base_model_prefix, own)

    parts_by_name: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for key in [key for key in state_dict if key not in own]:
        name, pattern = rename(key)
        if name in own and pattern is None:
            state_dict[name] = state_dict.pop(key)
        elif name in own:
            parts_by_name[name][key] = state_dict.pop(key).to(own[name].device)

    for name, parts in parts_by_name.items():
        pattern = rename(next(iter(parts)))[1]
        converter = copy.deepcopy(next(each for each in converters if pattern in each.source_patterns))
        if len(converter.target_patterns) == 1:  # a sharded checkpoint may have the other parts in another file
            parts = revert_weight_conversion(model, {name: own[name].detach()}) | parts
        for key in sorted(parts, key=dot_natural_key):
            converter.add_tensor(name, key, rename(key)[1], parts[key])  # type: ignore[arg-type]
        for target, value in converter.convert(name, model=model, config=model.config).items():
            state_dict[target] = value[0] if isinstance(value, list) else value
