"""The indexers' loss: summing it over layers, and joining it to a model's outputs."""

from dataclasses import field, fields, make_dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import modeling_outputs

from hmops.integrations.transformers._part import Part

STAGES = "dense", "sparse"


class Tally:
    """Collects the KL divergence of one call. Each batch row's is summed over its tokens and the layers."""

    def __init__(self, stage: str) -> None:
        self.stage = stage
        self.kl: Tensor | None = None
        self.tokens: Any = None  # each row's count of real ones

    def add(self, kl: Tensor | None) -> None:
        if kl is not None:
            self.kl = kl if self.kl is None else self.kl + kl

    def ask(self, wrapper: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """A pre-forward hook, after which the layer leaves its term among the outputs."""
        return args, {name: value for name, value in kwargs.items() if name != "tally"} | {"indexer_stage": self.stage}

    def take(self, layer: Any, args: Any, outputs: Any) -> Any:
        """A forward hook, which takes that term off."""
        if not isinstance(outputs, tuple):
            raise TypeError("with indexer_loss a layer returns a tuple that ends in its KL term, and a hook must too")
        *outputs, term = outputs
        self.add(term)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)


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


class Model(Part):
    """The outermost transformers model, which reports the loss."""

    indexer_training: tuple[str, float] | None = None  # the stage and the weight

    def forward(self, **arguments: Any) -> Any:
        has_cache = arguments.get("cache") is not None or arguments.get("past_key_values") is not None
        is_generating = has_cache and arguments.get("labels") is None
        if self.indexer_training is None or is_generating or "tally" in arguments:
            return self._compute(**arguments)
        stage, weight = self.indexer_training
        tally, as_dict = Tally(stage), arguments.pop("return_dict", None)
        outputs = self._compute(**arguments, tally=tally, return_dict=True)
        values = {item.name: getattr(outputs, item.name) for item in fields(outputs)}
        loss = None if tally.kl is None else tally.kl.sum() / tally.tokens.sum().clamp(min=1)
        if loss is not None and values.get("loss") is not None:
            share = loss if arguments.get("num_items_in_batch") is None else _share_of_a_step(tally, arguments)
            values["loss"] = values["loss"] + weight * share.to(values["loss"].device)
        if type(outputs) in _OUTPUTS:
            outputs = _OUTPUTS[type(outputs)](**values, indexer_loss=loss)
        elif loss is not None:
            outputs = type(outputs)(**values)
            outputs["indexer_loss"] = loss
        return outputs if (self.config.return_dict if as_dict is None else as_dict) else outputs.to_tuple()

    def _compute(self, **arguments: Any) -> Any:
        return super().forward(**arguments)


def _share_of_a_step(tally: Any, arguments: dict[str, Any]) -> Tensor:
    """Under accumulation only the step's count of targets is known, so a row's mean counts by its share of those."""
    targets = arguments["labels"][..., 1:] if arguments.get("shift_labels") is None else arguments["shift_labels"]
    counts = (targets != arguments.get("ignore_index", -100)).reshape(tally.kl.shape[0], -1).sum(-1)
    total = (tally.kl / tally.tokens.clamp(min=1) * counts.to(tally.kl.device)).sum()
    return total / torch.as_tensor(arguments["num_items_in_batch"], device=total.device)
