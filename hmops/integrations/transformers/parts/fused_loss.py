"""A language model's loss with no logits.

The stock forward still runs, so each model keeps its own arguments, auxiliary losses and outputs. It runs on a view of
the model in which `lm_head` only holds on to the hidden states, and `loss_function` does the work of both.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

from hmops.integrations.transformers.model_parallel import has_parallel_forward
from hmops.integrations.transformers.parts.base import Part, is_dispatched, stock_class
from hmops.integrations.transformers.parts.decoders import in_requested_form
from hmops.integrations.transformers.parts.heads import Head
from hmops.integrations.transformers.parts.hooks import has_own_hooks
from hmops.integrations.transformers.values import to_device
from hmops.ops.autocast import as_autocast
from hmops.ops.log_probs import linear_log_probs


class Unembedding(Part):
    """`lm_head`. The loss is taken inside its call, since FSDP2 and offloading bring its weight only for that."""

    def forward(self, input: Tensor, targets: Tensor | None = None, ignore_index: int = -100) -> Tensor:
        if targets is None:
            return super().forward(input)
        targets = to_device(targets, input.device)
        return linear_log_probs(as_autocast(input), as_autocast(self.weight), targets, ignore_index=ignore_index)


class FusedLoss(Part):
    """A model with an `lm_head`. A call that has labels gives no logits."""

    def forward(self, **arguments: Any) -> Any:
        if arguments.get("labels") is None:
            return super().forward(**arguments)
        if fault := _fault(self):
            raise ValueError(f"the model was patched with fused_loss, but {fault}. Call `patch` again without it")
        if not isinstance(unembedding_of(self), Unembedding):
            raise ValueError("lm_head has been replaced since `patch`. Call `patch` again, with the same options")
        return_dict = arguments.pop("return_dict", None)
        outputs = stock_class(self).forward(_WithoutLogits(self), **arguments, return_dict=True)
        outputs = type(outputs)(**{name: value for name, value in outputs.items() if name != "logits"})
        return in_requested_form(outputs, return_dict, self.config)


class HeadWithFusedLoss(Head, FusedLoss):
    """Both at once, for a module has only one part."""


class _NoLogits:
    """It is no tensor, so a model that would scale or cap its logits fails instead of getting another loss."""

    def __init__(self, hidden_states: Tensor) -> None:
        self.hidden_states = hidden_states


class _IdleUnembedding:
    def __init__(self, lm_head: Any) -> None:
        self.weight = lm_head.weight  # some models read its dtype

    def __call__(self, hidden_states: Tensor) -> _NoLogits:
        return _NoLogits(hidden_states)


class _WithoutLogits:
    """The model, as its stock forward sees it in one call."""

    def __init__(self, model: Any) -> None:
        self._model, self.lm_head = model, _IdleUnembedding(model.lm_head)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def loss_function(
        self,
        logits: _NoLogits,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """What `ForCausalLMLoss` gives."""
        targets = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
        targets = targets.reshape(logits.hidden_states.shape[:-1])
        total = -self._model.lm_head(logits.hidden_states, targets, ignore_index).float().sum()
        count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        return total / (to_device(count, total.device) if isinstance(count, Tensor) else count)


def is_a_language_model(module: nn.Module) -> bool:
    has_head = isinstance(module, PreTrainedModel) and isinstance(getattr(module, "lm_head", None), nn.Module)
    return has_head and "labels" in inspect.signature(stock_class(module).forward).parameters


def unembedding_of(model: Any) -> nn.Module:
    """The module that computes the logits. peft's `modules_to_save` hands a call on to one of its copies."""
    head = model.lm_head
    if type(head).__name__ != "ModulesToSaveWrapper":
        return head
    is_off = head.disable_adapters or not head.active_adapters or head.active_adapters[0] not in head.modules_to_save
    return head.original_module if is_off else head.modules_to_save[head.active_adapters[0]]


def objection(model: Any) -> str | None:
    """Why a language model's loss cannot be fused."""
    if "forward" in vars(model) and not (is_dispatched(model) or isinstance(model, FusedLoss)):
        return "it has a forward of its own, which would hide its class's. Patch it before a trainer wraps it"
    return _fault(model) or _trial_fault(model)


def _fault(model: Any) -> str | None:
    head: Any = unembedding_of(model)
    if model.loss_function is not ForCausalLMLoss:
        return "its loss_function is not transformers' ForCausalLMLoss"
    if not (isinstance(head, Unembedding) or stock_class(head) is nn.Linear) or head.bias is not None:
        return f"lm_head is a {type(head).__module__}.{type(head).__name__}, expected a plain Linear with no bias"
    is_only_fetched = (isinstance(head, FSDPModule) or is_dispatched(head)) and not has_parallel_forward(head)
    if has_own_hooks(head) and not is_only_fetched:
        return "lm_head has hooks or a forward of its own, as under tensor parallelism, and those would need logits"
    return None


class _DecoderOutputs:
    def __init__(self, hidden_states: Tensor) -> None:
        self.last_hidden_state = hidden_states

    def __getitem__(self, index: int) -> Tensor:
        return self.last_hidden_state

    def __getattr__(self, name: str) -> None:
        return None


def _trial_fault(model: Any) -> str | None:
    """Run the stock forward with no decoder, to see that the logits go straight to the loss."""
    tokens, loss = torch.zeros(1, 2, dtype=torch.int64, device="cpu"), torch.zeros((), device="cpu")
    view: Any = _WithoutLogits(model)
    setattr(view, model.base_model_prefix, lambda *_, **__: _DecoderOutputs(loss.expand(1, 2, 1)))
    view.loss_function = lambda logits, *_, **__: loss if isinstance(logits, _NoLogits) else None
    try:
        outputs = stock_class(model).forward(view, input_ids=tokens, labels=tokens, return_dict=True)
    except (AttributeError, TypeError) as error:
        return f"its forward does more than hand the logits to its loss_function ({error})"
    return None if outputs.loss is loss else "its forward does not take its loss from its loss_function"
