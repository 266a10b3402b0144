"""Changing a model's classes: all of them or, after any doubt, none."""

from collections.abc import Iterator
from typing import Any, TypeVar

import torch
import transformers
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from transformers import DeepseekV4Config, DeepseekV4Model

from hmops.core.backends import REFERENCE, backend
from hmops.core.checks import FLOATS, is_dtensor
from hmops.integrations.transformers import _deepseek_v4 as ours
from hmops.ops.mhc.primitives import MAX_STREAMS

Model = TypeVar("Model", bound=nn.Module)
Classes = tuple[type[nn.Module], ...]

_LAYER_PARTS: dict[str, Classes] = {
    "attn_hc": (ours.DeepseekV4HyperConnection,),
    "ffn_hc": (ours.DeepseekV4HyperConnection,),
    "mlp.gate": (ours.DeepseekV4TopKRouter, ours.DeepseekV4HashRouter),
    "mlp.experts": (ours.DeepseekV4Experts,),
}


class _Unknown(Exception):
    """Something that the patch was not written for."""


def patch(model: Model) -> Model:
    """Move a DeepSeek-V4 model's routers, experts, hyper-connections and head onto hmops, in place, and return it.

    Parameters, hooks, the config and the state_dict stay as they are. Patch before sharding or wrapping layers.
    Raises TypeError for any other model, and ValueError for a layout that it does not know; neither changes anything.
    """
    try:
        parts = _parts_of("patch", model)
        for name, module, replacement in parts:
            _check_contents(name, module, replacement)
            _check_tensors(model, name, module)
        _check_against_stock()
    except _Unknown as reason:
        raise ValueError(
            f"patch: {reason}. The model is unchanged (transformers {transformers.__version__})."
        ) from None
    for _, module, replacement in parts:
        module.__class__ = replacement
    return model


def unpatch(model: Model) -> Model:
    """Undo `patch`, in place, and return the model."""
    try:
        parts = _parts_of("unpatch", model)
    except _Unknown as reason:
        raise ValueError(f"unpatch: {reason}. The model is unchanged.") from None
    for _, module, replacement in parts:
        module.__class__ = replacement.__bases__[0]
    return model


def _parts_of(caller: str, model: nn.Module) -> list[tuple[str, nn.Module, type[nn.Module]]]:
    """Every module to change, with its name and its class on hmops."""
    modules = model.named_modules() if isinstance(model, nn.Module) else ()
    bases = [(prefix, module) for prefix, module in modules if isinstance(module, DeepseekV4Model)]
    if not bases:
        raise TypeError(
            f"{caller}: model is a {type(model).__name__}, expected one with a DeepseekV4Model in it. "
            'Other mixtures of experts can use model.set_experts_implementation("hmops").'
        )
    paths = [(f"{prefix}.{path}".lstrip("."), classes) for prefix, base in bases for path, classes in _paths(base)]
    return [_part(model, name, classes) for name, classes in paths]


def _paths(base: Any) -> Iterator[tuple[str, Classes]]:
    yield "hc_head", (ours.DeepseekV4HyperHead,)
    for index in range(len(getattr(base, "layers", ())) or 1):  # with none, the first is reported missing
        yield f"layers.{index}", (ours.DeepseekV4DecoderLayer,)
        for path, classes in _LAYER_PARTS.items():
            yield f"layers.{index}.{path}", classes


def _part(model: nn.Module, name: str, classes: Classes) -> tuple[str, nn.Module, type[nn.Module]]:
    try:
        module = model.get_submodule(name)
    except AttributeError:
        raise _Unknown(f"the model has no {name}") from None
    if "forward" in vars(module):
        raise _Unknown(f"{name} has a forward of its own, which would hide its class's{_origin_of_forward(module)}")
    for replacement in classes:
        if type(module) in (replacement, *replacement.__bases__):
            return name, module, replacement
    expected = " or ".join(replacement.__name__ for replacement in classes)
    raise _Unknown(f"{name} is a {type(module).__name__}, expected {expected}, not sharded, quantised or wrapped")


def _origin_of_forward(module: nn.Module) -> str:
    if getattr(module, "_is_expert_parallel", False):
        return '. Expert parallelism gave it that: load the model with experts_implementation="hmops" instead'
    return ". device_map gave it that: patch before dispatch_model" if hasattr(module, "_hf_hook") else ""


def _check_tensors(model: nn.Module, name: str, module: nn.Module) -> None:
    for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
        if not (_is_plain(tensor) or (is_dtensor(tensor) and _is_under_fsdp(model, name))):
            raise _Unknown(
                f"{name}.{key} is a {type(tensor).__name__}, expected a plain tensor, not quantised or sharded"
            )
        if isinstance(tensor, nn.Parameter) and tensor.dtype not in FLOATS:
            raise _Unknown(f"{name}.{key} has dtype {tensor.dtype}, expected a float of 16 bits or more, not quantised")


def _is_plain(tensor: Tensor) -> bool:
    """A subclass of Parameter is too, as long as it leaves every operation alone."""
    kind = type(tensor)
    overrides = "__torch_function__", "__torch_dispatch__"
    return kind in (Tensor, FakeTensor) or all(getattr(kind, name) is getattr(nn.Parameter, name) for name in overrides)


def _is_under_fsdp(model: nn.Module, name: str) -> bool:
    """FSDP2 turns its DTensors into plain tensors for each forward."""
    from torch.distributed.fsdp import FSDPModule

    path = name.split(".")
    return any(isinstance(model.get_submodule(".".join(path[:depth])), FSDPModule) for depth in range(len(path)))


def _check_contents(name: str, module: Any, replacement: type[nn.Module]) -> None:
    held = *module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *module.named_children()
    found, expected = {key for key, _ in held}, ours.CONTENTS[replacement]
    if found != expected:
        raise _Unknown(f"{name} holds {sorted(found)}, expected {sorted(expected)}")
    if "score_fn" in found and type(module.score_fn) not in ours.SCORING_FUNCS:
        raise _Unknown(f"{name} scores by {type(module.score_fn).__name__}, expected sqrtsoftplus or sigmoid")
    if getattr(module, "hc_mult", 1) > MAX_STREAMS:
        raise _Unknown(f"{name} has {module.hc_mult} streams, expected at most {MAX_STREAMS}")


def _check_against_stock() -> None:
    """Names cannot show that a release of transformers has changed a formula, so run a tiny model both ways."""
    mkldnn: Any = torch.backends.mkldnn
    was_enabled, mkldnn.enabled = mkldnn.enabled, False  # at a lowered matmul precision it rounds to bfloat16
    try:
        with torch.random.fork_rng([]), torch.device("cpu"), torch.autocast("cpu", enabled=False), torch.no_grad():
            model, tokens = _tiny_model()
            expected = model(tokens, use_cache=False).last_hidden_state
            for _, module, replacement in _parts_of("patch", model):
                module.__class__ = replacement
            with backend(REFERENCE):
                actual = model(tokens, use_cache=False).last_hidden_state
    except Exception as error:
        raise _Unknown(f"a trial on a tiny DeepSeek-V4 failed with {error!r}") from error
    finally:
        mkldnn.enabled = was_enabled
    if not torch.allclose(actual, expected, rtol=1e-3, atol=1e-3):
        raise _Unknown("this transformers computes DeepSeek-V4 differently from hmops")


def _tiny_model() -> tuple[nn.Module, torch.Tensor]:
    torch.default_generator.manual_seed(0)
    widths = "vocab_size", "hidden_size", "moe_intermediate_size", "head_dim", "q_lora_rank", "o_lora_rank"
    settings: dict[str, Any] = dict.fromkeys(widths, 16) | {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention"] * 2,
        "mlp_layer_types": ["hash_moe", "moe"],
        "num_attention_heads": 2,
        "o_groups": 1,
        "n_routed_experts": 4,
        "num_experts_per_tok": 2,
        "swiglu_limit": 0.5,  # low enough to clamp
        "experts_implementation": "eager",
    }
    model = DeepseekV4Model(DeepseekV4Config(**settings)).float()
    for name, value in model.state_dict().items():
        value.copy_(torch.randint(4, value.shape) if name.endswith("tid2eid") else torch.randn(value.shape) / 2)
    return model, torch.arange(8).view(1, 8)
