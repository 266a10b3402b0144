"""Which part serves each module of a model, or why none can. Nothing here changes the model."""

from typing import Any, TypeGuard

from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel

from hmops.core.checks import FLOATS, is_dtensor
from hmops.integrations.transformers.model_parallel import can_redirect
from hmops.integrations.transformers.models import part_for_class
from hmops.integrations.transformers.packed_experts import is_packed
from hmops.integrations.transformers.parts.attention import InContext, SparseAttention
from hmops.integrations.transformers.parts.base import Part, contents, is_dispatched, part_of, stock_class
from hmops.integrations.transformers.parts.decoders import Decoder, DenseDecoder, UnknownDecoder, attending_layers
from hmops.integrations.transformers.parts.experts import Experts, follows_experts_interface
from hmops.integrations.transformers.parts.layers import Layer, StreamLayer
from hmops.integrations.transformers.parts.routers import router_part
from hmops.integrations.transformers.verify import DecoderTrial, Table, try_part

Verdict = type[Part] | str  # a part, or the reason against it, which reads on from the module's name
Assignment = dict[nn.Module, type[Part]]


def choose_part(module: nn.Module) -> Verdict | None:
    """The one part to try, before any check. None for a module of no interest to hmops."""
    name, listed = stock_class(module).__name__, part_for_class(stock_class(module))
    if isinstance(listed, type):
        return listed
    if name.endswith("Router"):
        return router_part(module)
    if follows_experts_interface(module):
        return Experts
    if name.endswith("Experts"):
        return "does not follow transformers' experts interface"
    if name.endswith(("Indexer", "HyperConnection")):
        return listed or "belongs to no architecture that hmops has a table for"
    return None


def is_a(verdict: Verdict | None, *parts: type[Part]) -> TypeGuard[type[Part]]:
    return isinstance(verdict, type) and issubclass(verdict, parts)


def sentence(name: str, reason: str) -> str:
    """A reason that begins with a dot is about one of the module's tensors."""
    return name + reason if reason.startswith(".") else f"{name} {reason}"


class Survey:
    """A module that has its part already is not tried again, and may since have been wrapped or sharded.

    Attributes:
        verdicts: For each module of interest, the part that passed, or why it stays stock.
        fallbacks: For some that stay stock, a part that runs the stock forward and only looks after a call's context.
    """

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.names = {module: name for name, module in model.named_modules()}
        self.choices = {module: choice for module in self.names if (choice := choose_part(module))}
        self.verdicts: dict[nn.Module, Verdict] = {}
        self.fallbacks: Assignment = {}
        self._trials: dict[Any, str | None] = {}
        for module in self.names:  # a decoder comes before what it holds
            choice = self.choices.get(module)
            if module in self.verdicts:
                continue
            if is_a(choice, Decoder):
                self._judge_sparse_decoder(module, choice)
            elif is_a(choice, Layer, InContext):
                self.verdicts[module] = part_of(module) or "is patched only as part of its decoder"
            elif choice is not None:
                self.verdicts[module] = choice if isinstance(choice, str) else self._judge_alone(module, choice)
            elif _is_a_decoder(module) and any(inner in self.choices for inner in module.modules()):
                self.verdicts[module] = self._judge_dense_decoder(module)
                if isinstance(self.verdicts[module], str) and not self._fault(module, UnknownDecoder):
                    self.fallbacks[module] = UnknownDecoder

    def _judge_alone(self, module: nn.Module, part: type[Part]) -> Verdict:
        if part_of(module) is part:
            return part
        if is_packed(module):  # whose stock forward is hmops' already
            return Experts
        if fault := self._fault(module, part):
            return fault
        settings = [item for item in vars(module).items() if isinstance(item[1], (int, float, str, type(None)))]
        shapes = [tensor.shape for tensor in module.parameters()]
        kind = stock_class(module), *settings, *shapes, *map(type, module.children())
        if kind not in self._trials:
            self._trials[kind] = try_part(part, module)
        return self._trials[kind] or part

    def _judge_dense_decoder(self, decoder: nn.Module) -> Verdict:
        if not DenseDecoder.fits(decoder):
            return "has a kind of layer in which hmops cannot keep packed documents apart"
        fault = self._fault(decoder, DenseDecoder) or _try(DecoderTrial(decoder), {decoder: DenseDecoder})
        return fault or DenseDecoder

    def _judge_sparse_decoder(self, decoder: Any, part: type[Part]) -> None:
        """The layers' streams are judged first. Attention is then all or nothing, since no layer gets a mask."""
        trial, layers = DecoderTrial(decoder), self._chosen_within(decoder, Layer)
        faults = {layer: fault for layer, kind in layers.items() if (fault := self._fault(layer, kind))}
        streams = {layer: kind for layer, kind in layers.items() if is_a(kind, StreamLayer) and layer not in faults}
        if fault := _try(trial, streams):
            faults |= dict.fromkeys(streams, fault)
        passed = {layer: kind for layer, kind in layers.items() if layer not in faults}
        self.verdicts |= faults | passed

        attention = {decoder: part} | self._chosen_within(decoder, InContext)
        fault = self._attention_fault(decoder, attention) or _try(trial, passed | attention)
        self.verdicts |= dict.fromkeys(attention, fault) if fault else attention
        fallbacks: Assignment = dict.fromkeys(faults, Layer) | ({decoder: Decoder} if fault else {})
        self.fallbacks |= {module: kind for module, kind in fallbacks.items() if not self._fault(module, kind)}

    def _chosen_within(self, decoder: nn.Module, part: type[Part]) -> Assignment:
        return {inner: choice for inner in decoder.modules() if is_a(choice := self.choices.get(inner), part)}

    def _attention_fault(self, decoder: nn.Module, assignment: Assignment) -> str | None:
        for module, part in assignment.items():
            if fault := self._fault(module, part):
                return f"stays, because {sentence(self.names[module], fault)}"
        for layer in attending_layers(decoder):
            if not self._chosen_within(layer, SparseAttention):
                return f"stays, because {self.names[layer]} has no attention that hmops knows"
        return None

    def _fault(self, module: nn.Module, part: type[Part]) -> str | None:
        """What rules the part out without a trial."""
        if part_of(module) is part:
            return None
        is_split = can_redirect(module)
        if "forward" in vars(module) and part_of(module) is None and not (is_split or is_dispatched(module)):
            return "has a forward of its own, which would hide its class's"
        if not part.fits(module):
            return f"holds {sorted(contents(module))}, which matches no part that hmops knows"
        for key, tensor in (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)):
            if not (_is_plain(tensor) or (is_dtensor(tensor) and (is_split or self._is_under_fsdp(module)))):
                return f".{key} is a {type(tensor).__name__}, expected a plain tensor, not quantised or sharded"
            if isinstance(tensor, nn.Parameter) and tensor.dtype not in FLOATS:
                return f".{key} has dtype {tensor.dtype}, expected a float of 16 bits or more, not quantised"
        return part.objection(module)

    def _is_under_fsdp(self, module: nn.Module) -> bool:
        """FSDP2 turns its DTensors into plain tensors for each forward."""
        path = self.names[module].split(".")
        owners = (self.model.get_submodule(".".join(path[:depth])) for depth in range(len(path) + 1))
        return any(isinstance(owner, FSDPModule) for owner in owners)


def _is_a_decoder(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel) and isinstance(getattr(module, "layers", None), nn.ModuleList)


def _try(trial: DecoderTrial, assignment: Assignment) -> str | None:
    if all(part_of(module) is part for module, part in assignment.items()):
        return None
    table: Table = {stock_class(module): part for module, part in assignment.items()}
    return trial(table)


def _is_plain(tensor: Tensor) -> bool:
    """A subclass of Parameter is too, as long as it leaves every operation alone."""
    kind = type(tensor)
    overrides = "__torch_function__", "__torch_dispatch__"
    return kind in (Tensor, FakeTensor) or all(getattr(kind, name) is getattr(nn.Parameter, name) for name in overrides)
