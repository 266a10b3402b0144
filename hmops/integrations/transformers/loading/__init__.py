"""Loading a checkpoint whose routed experts stay packed."""

import copy
import glob
import os
from typing import Any

import torch
import transformers
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, PreTrainedConfig
from transformers.distributed.checkpoint import get_distributed_checkpoint_dir
from transformers.modeling_utils import _get_resolved_checkpoint_files

from hmops.integrations.transformers.balancer.resuming import accept_saved_format
from hmops.integrations.transformers.loading.checkpoint import Checkpoint, is_fp8, refuse, unpack_headers
from hmops.integrations.transformers.loading.quantizer import PackedConfig, is_of_packed_experts
from hmops.integrations.transformers.loading.saving import save_as_stored, unpacked_modules
from hmops.integrations.transformers.loading.tensors import Stored, read_headers, read_sharded_headers
from hmops.integrations.transformers.packed_experts import is_packed
from hmops.integrations.transformers.patching import patch

_HUB_DEFAULTS: dict[str, Any] = dict.fromkeys(["cache_dir", "proxies", "token", "revision"])
_HUB_DEFAULTS |= {"force_download": False, "local_files_only": False, "subfolder": ""}


def load(path: str | os.PathLike[str], **options: Any) -> Any:
    """Load a checkpoint as a patched model. Routed experts in FP8 or FP4 stay packed and frozen.

    Its other packed weights are decoded to the model's dtype. A checkpoint that packs nothing loads as usual.

    Args:
        path: A folder, or a model's name on the Hub.
        **options: Those of `from_pretrained`, such as `dtype`, `device_map` or `distributed_config`. The model is
            always transformers' own class, so `trust_remote_code` has no effect.

    Returns:
        The patched model, and with `output_loading_info` also that. Call `patch` on it to choose an indexer loss.

    Raises:
        ValueError: A packed tensor or its scale is missing, or does not fit. The message names it.
    """
    if not isinstance(path, (str, os.PathLike)):
        raise TypeError(f"load: path is a {type(path).__name__}, expected a folder or a model's name")
    path = os.fspath(path)
    options.pop("trust_remote_code", None)
    wants_info = options.pop("output_loading_info", False)
    hub = {name: options.pop(name, default) for name, default in _HUB_DEFAULTS.items()}
    config, options = _read_config(path, hub, options)

    quantization = _quantization_of(config)
    stored = _read_headers(path, config, hub, options) if quantization.get("quant_method", "fp8") == "fp8" else {}
    if stored and (quantization or any(map(is_fp8, stored.values()))):
        checkpoint = unpack_headers(stored, _fp8_block(quantization, stored))
        model, info = _load_packed(checkpoint, config, quantization, options)
        model.name_or_path = model.config.name_or_path = path
        if model.can_generate():
            model.adjust_generation_fn(
                options.get("generation_config"), False, None, path, **hub, trust_remote_code=False
            )
    else:
        model, info = _model_class(config).from_pretrained(
            path, config=config, output_loading_info=True, **hub, **options
        )
    patch(model)
    return (model, info) if wants_info else model


def _read_config(path: str, hub: dict[str, Any], options: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The config with the options that name its settings, and the other options."""
    given = options.pop("config", None)
    if isinstance(given, PreTrainedConfig):
        return copy.deepcopy(given), options
    if not os.path.isfile(os.path.join(given or path, "config.json")) and os.path.isfile(
        os.path.join(path, "adapter_config.json")
    ):
        refuse(f"{path} holds an adapter: load its base model, and give that to PeftModel.from_pretrained")
    kept = {name: options.pop(name) for name in ("dtype", "torch_dtype", "quantization_config") if name in options}
    config, unused = AutoConfig.from_pretrained(
        given or path, return_unused_kwargs=True, trust_remote_code=False, **hub, **options
    )
    return config, unused | kept


def _quantization_of(config: Any) -> dict[str, Any]:
    found = getattr(config, "quantization_config", None) or getattr(
        config.get_text_config(), "quantization_config", None
    )
    return dict(found or {})


def _model_class(config: Any) -> Any:
    named = getattr(transformers, (config.architectures or [""])[0], None)
    return named or MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def _read_headers(path: str, config: Any, hub: dict[str, Any], options: dict[str, Any]) -> dict[str, Stored]:
    """Empty for a checkpoint in another format than safetensors, which must then pack nothing."""
    if folder := get_distributed_checkpoint_dir(path, hub["subfolder"], options.get("gguf_file"), None):
        shards = sorted(glob.glob(os.path.join(glob.escape(os.fspath(folder)), "shard-*.safetensors")))
        return read_sharded_headers(shards) if _quantization_of(config) else {}
    if not options.get("gguf_file"):
        files, _ = _get_resolved_checkpoint_files(
            path,
            variant=options.get("variant"),
            gguf_file=None,
            use_safetensors=options.get("use_safetensors"),
            user_agent=None,
            is_remote_code=False,
            transformers_explicit_filename=getattr(config, "transformers_weights", None),
            download_kwargs=hub,  # type: ignore[arg-type]
        )
        if files and files[0].endswith(".safetensors"):
            return read_headers(files)
    if _quantization_of(config):
        refuse(f"{path} is packed, but is not in safetensors files")
    return {}


def _fp8_block(quantization: dict[str, Any], stored: dict[str, Stored]) -> tuple[int, int]:
    """The shapes cannot tell it, since the last block may be short."""
    match quantization.get("weight_block_size"):
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
        case block:
            name = next((name for name, tensor in stored.items() if is_fp8(tensor)), "the checkpoint")
            refuse(f"{name} is FP8, but quantization_config's weight_block_size is {block}, expected two sizes")


def _load_packed(
    checkpoint: Checkpoint, config: Any, quantization: dict[str, Any], options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    if options.get("quantization_config") is not None:
        refuse("the checkpoint is packed already, so it takes no quantization_config")
    headers = {
        name: (tensor.dtype_name, tensor.shape)
        for name, tensor in checkpoint.tensors.items()
        if is_of_packed_experts(name)
    }
    vars(config.get_text_config()).pop("quantization_config", None)
    config.quantization_config = PackedConfig(headers, checkpoint.block, options.get("key_mapping")).to_dict()
    config.dtype = config.dtype or torch.bfloat16
    model, info = _model_class(config).from_pretrained(
        None, config=config, state_dict=checkpoint.tensors, output_loading_info=True, **options
    )

    # With a quantizer, transformers would refuse casts, and training without adapters, and ignore a state dict to save.
    conversions = model._weight_conversions
    model.hf_quantizer.remove_quantization_config(model)
    model._weight_conversions = conversions
    for module in model.modules():
        for name in ("quantization_config", "_is_quantized"):
            vars(getattr(module, "config", module)).pop(name, None)
    if any(map(is_packed, model.modules())):
        model.config.quantization_config = quantization | {"modules_to_not_convert": unpacked_modules(model)}
        save_as_stored(model, checkpoint)
        accept_saved_format(model)
    return model, info
