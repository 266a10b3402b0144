"""Which part can serve each module of a model, or why none can. Nothing here changes the model."""

import itertools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from hmops.core.checks import FLOATS, is_dtensor
from hmops.integrations.transformers._compressed_attention import CompressedAttention, CompressedIndexer, Compressor
from hmops.integrations.transformers._decoder import Decoder, attending_layers
from hmops.integrations.transformers._experts import ClampedExperts, Experts
from hmops.integrations.transformers._indexers import Indexer, InterleavedIndexer, PooledIndexer, TrailingIndexer
from hmops.integrations.transformers._latent_attention import LatentAttention
from hmops.integrations.transformers._layers import HybridStreamLayer, Layer, StreamLayer
from hmops.integrations.transformers._part import Part, contents, part_of, stock_class
from hmops.integrations.transformers._routers import GroupedRouter, HashRouter, SoftmaxRouter, TopKRouter
from hmops.integrations.transformers._streams import HyperConnection, HyperHead, UnmixedHyperConnection
from hmops.integrations.transformers._trial import DecoderTrial, Plan, try_part

Verdict = type[Part] | str  # the part that passed, or the reason, which reads on from the module's name
Parts = tuple[type[Part], ...]

# The parts for each ending of a class's name, in the order in which they are tried. A new one is entered here.
_ALONE: dict[str, Parts] = {
    "Router": (TopKRouter, HashRouter, GroupedRouter, SoftmaxRouter),
    "Experts": (ClampedExperts, Experts),
    "HyperConnection": (UnmixedHyperConnection, HyperConnection),
    "HyperHead": (HyperHead,),
}
_IN_ATTENTION: dict[str, Parts] = {
    "Attention": (CompressedAttention, LatentAttention),
    "Compressor": (Compressor,),
    "Indexer": (CompressedIndexer, Indexer, InterleavedIndexer, TrailingIndexer, PooledIndexer),
}
_STREAM_LAYERS: Parts = HybridStreamLayer, StreamLayer


def _parts_for(module: nn.Module, table: dict[str, Parts]) -> Parts:
    return next((parts for ending, parts in table.items() if stock_class(module).__name__.endswith(ending)), ())


def has_known_modules(model: nn.Module) -> bool:
    endings = *_ALONE, "Indexer"
    return any(isinstance(module, Part) or type(module).__name__.endswith(endings) for module in model.modules())


def is_an_indexer(part: Verdict | None) -> bool:
    return part in _IN_ATTENTION["Indexer"]


class Survey:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.names = {module: name for name, module in model.named_modules()}
        self.verdicts: dict[nn.Module, Verdict] = {m: part for m in self.names if (part := part_of(m))}
        self._trials: dict[Any, str | None] = {}
        for module in self.names:
            if module in self.verdicts:
                continue
            if parts := _parts_for(module, _ALONE):
                self.verdicts[module] = self._alone(module, parts)
            elif _parts_for(module, _IN_ATTENTION):
                self.verdicts[module] = "is not a sparse attention that hmops knows"
            elif isinstance(module, PreTrainedModel) and isinstance(getattr(module, "layers", None), nn.ModuleList):
                self._decoder(module)

    def _alone(self, module: nn.Module, parts: Parts) -> Verdict:
        fitting = [part for part in parts if part.fits(module)]
        if reason := self._unfit(module, fitting):
            return reason
        settings = [item for item in vars(module).items() if isinstance(item[1], (int, float, str, type(None)))]
        shapes = [tensor.shape for tensor in module.parameters()]
        kind = stock_class(module), *settings, *shapes, *map(type, module.children())
        reasons = []
        for part in fitting:
            if (part, kind) not in self._trials:
                self._trials[part, kind] = part.objection(module) or try_part(part, module)
            if not (reason := self._trials[part, kind]):
                return part
            reasons.append(reason)
        return reasons[0]

    def _decoder(self, decoder: Any) -> None:
        trial, layers = DecoderTrial(decoder), list(decoder.layers)
        plan = _stream_layers(layers)
        if plan and (reason := trial(plan)):
            self.verdicts |= dict.fromkeys(layers, reason)
            plan = {}
        # Attention is all or nothing, since every layer is given the same stand-in for the mask.
        if members := _attention_members(decoder):
            if isinstance(outcome := self._attention(decoder, members, plan, trial), str):
                self.verdicts |= dict.fromkeys(members, outcome)
            else:
                plan = outcome
        for module in (decoder, *layers, *members):
            if part := plan.get(stock_class(module)):
                self.verdicts[module] = self._unfit(module, [part]) or part

    def _attention(self, decoder: Any, members: list[nn.Module], streams: Plan, trial: DecoderTrial) -> Plan | str:
        choices: dict[type[nn.Module], list[type[Part]]] = {}
        for module in members:
            choices[stock_class(module)] = [part for part in _parts_for(module, _IN_ATTENTION) if part.fits(module)]
            if reason := self._unfit(module, choices[stock_class(module)]):
                return f"stays, because {sentence(self.names[module], reason)}"
        if reason := self._unfit(decoder, [Decoder]):
            return f"stays, because {sentence(self.names[decoder], reason)}"
        frame: Plan = {stock_class(decoder): Decoder}
        for layer in decoder.layers:
            frame |= {stock_class(layer): Layer} if Layer.fits(layer) else {}
        for parts in itertools.product(*choices.values()):
            if not (reason := trial(plan := frame | streams | dict(zip(choices, parts, strict=True)))):
                return plan
        return str(reason)

    def _unfit(self, module: nn.Module, fitting: list[type[Part]]) -> str | None:
        return next(self._faults(module, fitting), None)

    def _faults(self, module: nn.Module, fitting: list[type[Part]]) -> Iterator[str]:
        if "forward" in vars(module):
            yield f"has a forward of its own, which would hide its class's{_origin_of_forward(module)}"
        if not fitting:
            yield f"holds {sorted(contents(module))}, which matches no part that hmops knows"
        for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if not (_is_plain(tensor) or (is_dtensor(tensor) and self._is_under_fsdp(module))):
                yield f".{key} is a {type(tensor).__name__}, expected a plain tensor, not quantised or sharded"
            if isinstance(tensor, nn.Parameter) and tensor.dtype not in FLOATS:
                yield f".{key} has dtype {tensor.dtype}, expected a float of 16 bits or more, not quantised"

    def _is_under_fsdp(self, module: nn.Module) -> bool:
        """FSDP2 turns its DTensors into plain tensors for each forward."""
        path = self.names[module].split(".")
        owners = (self.model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1))
        return any(isinstance(owner, FSDPModule) for owner in owners)


def _stream_layers(layers: list[Any]) -> Plan:
    for part in _STREAM_LAYERS:
        if layers and all(part.fits(layer) and hasattr(layer.attn_hc, "hc_sinkhorn_iters") for layer in layers):
            return {stock_class(layer): part for layer in layers}
    return {}


def _attention_members(decoder: Any) -> list[nn.Module]:
    """The attention modules with their compressors and indexers, or none if the attention is dense."""
    layers = attending_layers(decoder) if getattr(decoder.config, "layer_types", None) else []
    members = [module for layer in layers for module in layer.modules() if _parts_for(module, _IN_ATTENTION)]
    is_sparse = any(CompressedAttention.fits(module) or "indexer" in contents(module) for module in members)
    return members if is_sparse else []


def sentence(name: str, reason: str) -> str:
    """A reason that begins with a dot is about one of the module's tensors."""
    return name + reason if reason.startswith(".") else f"{name} {reason}"


def _origin_of_forward(module: nn.Module) -> str:
    if getattr(module, "_is_expert_parallel", False):
        return '. Expert parallelism gave it that: load the model with experts_implementation="hmops" instead'
    return ". device_map gave it that: patch before dispatch_model" if hasattr(module, "_hf_hook") else ""


def _is_plain(tensor: Tensor) -> bool:
    """A subclass of Parameter is too, as long as it leaves every operation alone."""
    kind = type(tensor)
    overrides = "__torch_function__", "__torch_dispatch__"
    return kind in (Tensor, FakeTensor) or all(getattr(kind, name) is getattr(nn.Parameter, name) for name in overrides)
