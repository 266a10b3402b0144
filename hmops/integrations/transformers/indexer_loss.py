"""The indexers' loss: how its terms are weighed, and how it reaches a model's outputs and the backward pass."""

from dataclasses import field, fields, make_dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import modeling_outputs

from hmops.core.torch_glue.torch_internals import under_torch_func
from hmops.integrations.transformers.documents import Documents
from hmops.integrations.transformers.values import refuse

_LEFT_OUT = (
    "the model was patched with indexer_loss, but this backward pass leaves that loss out, so no indexer would learn. "
    "Add `outputs.indexer_loss` to the loss that you compute (under Trainer, in an override of `compute_loss`), or "
    "call `patch(model)` without indexer_loss"
)


class IndexerLoss:
    """One call's. A model hands it down as the keyword `hmops_loss`, and its decoder fills it in.

    Attributes:
        has_labels: Whether the call computes a loss, which this one then joins.
        is_wanted: False in generation.
        targets: [B, S], the tokens that have a label, if documents are to count by their shares of those.
        row_sums: [B], each row's KL divergence, summed over its tokens and the layers.
        row_tokens: [B], each row's count of real tokens.
        weight: The `indexer_loss_weight`.
    """

    def __init__(self, arguments: dict[str, Any], by_labels: bool) -> None:
        has_labels = any(arguments.get(name) is not None for name in ("labels", "shift_labels"))
        has_cache = any(arguments.get(name) is not None for name in ("cache", "past_key_values"))
        self.has_labels = has_labels
        self.is_wanted = has_labels or not has_cache
        self.targets = _targets(arguments) if by_labels and has_labels else None
        self.row_sums: Any = None
        self.row_tokens: Any = None
        self.weight = 0.0

    def token_weights(self, documents: Documents) -> Tensor | None:
        """Under these weights, a row's mean is that of its documents' means, each counting by its labels."""
        if self.targets is None or not documents.may_be_packed:
            return None
        whole = documents.whole
        padding = whole.queries
        targets = self.targets.to(padding.real.device).float().view_as(padding.real)
        density = whole.sum_by_document(targets) / whole.sum_by_document(padding.real.float()).clamp(min=1)
        row_targets = targets.sum(-1, keepdim=True)
        weights = (density * padding.total / row_targets.clamp(min=1)).where(row_targets > 0, 1)
        return documents.of_queries(padding.to_front(weights))

    def mean(self) -> Tensor:
        return self.row_sums.sum() / self.row_tokens.sum().clamp(min=1)

    def row_means(self) -> Tensor:
        return self.row_sums / self.row_tokens.clamp(min=1)

    def row_labels(self) -> Tensor:
        assert self.targets is not None
        return self.targets.reshape(self.row_sums.shape[0], -1).sum(-1).to(self.row_sums.device)

    def share_of_step(self, step_labels: Tensor | int | None) -> Tensor:
        """What joins the model's loss. Under accumulation only the step's count of labels is known."""
        if step_labels is None or self.targets is None:
            return self.weight * self.mean()
        total = self.weight * (self.row_means() * self.row_labels()).sum()
        return total / (step_labels.to(total.device) if isinstance(step_labels, Tensor) else step_labels)


def _targets(arguments: dict[str, Any]) -> Tensor:
    ignored = arguments.get("ignore_index", -100)
    if arguments.get("shift_labels") is not None:
        return arguments["shift_labels"] != ignored
    return F.pad(arguments["labels"][..., 1:] != ignored, (1, 0))


def _with_a_field(stock: type) -> type:
    """A key that is no field would break whoever rebuilds the output, as FSDP and DDP do."""
    extra = "indexer_loss", Tensor | None, field(default=None)
    kind = globals()[stock.__name__] = make_dataclass(stock.__name__, [extra], bases=(stock,))
    kind.__module__ = __name__
    return kind


_OUTPUTS = {
    stock: _with_a_field(stock)
    for stock in (
        modeling_outputs.MoeModelOutputWithPast,
        modeling_outputs.MoeCausalLMOutputWithPast,
        modeling_outputs.MultimodalMoeBaseModelOutputWithPast,
        modeling_outputs.MultimodalMoeCausalLMOutputWithPast,
    )
}


def reported(outputs: Any, loss: IndexerLoss, step_labels: Tensor | int | None = None) -> Any:
    """The outputs with `indexer_loss`, which also joins their `loss` if they have one."""
    values = {item.name: getattr(outputs, item.name) for item in fields(outputs)}
    mean = None if loss.row_sums is None else loss.mean()
    if mean is not None and values.get("loss") is not None:
        values["loss"] = values["loss"] + loss.share_of_step(step_labels).to(values["loss"].device)
    if type(outputs) in _OUTPUTS:
        return _OUTPUTS[type(outputs)](**values, indexer_loss=mean)
    outputs = type(outputs)(**values)
    if mean is not None:
        outputs["indexer_loss"] = mean
    return outputs


def check_learners(hidden_states: Tensor, row_sums: Tensor, is_training: bool) -> None:
    if is_training and hidden_states.requires_grad and not row_sums.requires_grad and not under_torch_func():
        raise RuntimeError(
            "the model was patched with indexer_loss, but no indexer has a parameter that requires a gradient. With "
            'LoRA, give their projections adapters or list "indexer" in modules_to_save. To watch the loss without '
            "training them, pass indexer_loss_weight=0"
        )


def guard_against_omission(hidden_states: Tensor, row_sums: Tensor, has_labels: bool) -> tuple[Tensor, Tensor]:
    """The same tensors, such that a backward pass through the first raises unless one has reached the second."""
    if under_torch_func() or not row_sums.requires_grad:
        return hidden_states, row_sums
    if has_labels and not hidden_states.requires_grad:  # a warm-up, in which a guard would cost the logits' backward
        return hidden_states, row_sums
    if torch.compiler.is_compiling():
        return _TracedGuard.apply(hidden_states, row_sums)
    was_reached = False

    def note_loss(cotangent: Tensor | None) -> None:
        nonlocal was_reached
        was_reached |= cotangent is not None

    def check() -> None:
        if not was_reached:
            raise RuntimeError(_LEFT_OUT)

    def check_when_done(cotangent: Tensor | None) -> None:
        if cotangent is not None:
            torch.autograd.Variable._execution_engine.queue_callback(check)

    row_sums.register_hook(note_loss)
    hidden_states.requires_grad_()  # a head of the caller's may learn on a frozen decoder
    hidden_states.register_hook(check_when_done)
    return hidden_states, row_sums


class _TracedGuard(torch.autograd.Function):
    """A compiled graph has no hooks, and gets zeros as the cotangent of an output that went unused."""

    @staticmethod
    def forward(ctx: Any, hidden_states: Tensor, row_sums: Tensor) -> tuple[Tensor, Tensor]:
        return hidden_states.clone(), row_sums.clone()

    @staticmethod
    def backward(ctx: Any, d_hidden: Tensor, d_sums: Tensor) -> tuple[Tensor, Tensor]:
        is_refused = refuse((d_sums == 0).all() & (d_hidden != 0).any(), _LEFT_OUT)
        return d_hidden if is_refused is None else d_hidden.masked_fill(is_refused, torch.nan), d_sums
