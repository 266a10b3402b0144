"""The transformers models around a decoder, such as the one with the language-model head."""

import functools
import inspect
from collections.abc import Callable
from types import MethodType
from typing import Any

from hmops.integrations.transformers.context_parallel import cut_labels, mean_over_ranks
from hmops.integrations.transformers.indexer_loss import IndexerLoss, reported
from hmops.integrations.transformers.parts.base import Part, set_part
from hmops.integrations.transformers.parts.decoders import Decoder, context_mesh, in_requested_form
from hmops.integrations.transformers.trl import with_indexer_loss


class Head(Part):
    """Reports its decoder's indexer loss, which the stock forward would drop, and joins it to its own loss."""

    def forward(self, **arguments: Any) -> Any:
        return self._run(super().forward, arguments)

    def _run(self, stock: Callable[..., Any], arguments: dict[str, Any]) -> Any:
        if "hmops_loss" in arguments:  # a model around this one reports it
            return stock(**arguments)
        step_labels, return_dict = arguments.get("num_items_in_batch"), arguments.pop("return_dict", None)
        loss = IndexerLoss(arguments, by_labels=step_labels is not None)
        mesh = context_mesh(self)
        arguments = arguments if mesh is None else cut_labels(self, mesh, arguments)
        outputs = stock(**arguments, hmops_loss=loss, return_dict=True)
        if mesh is not None and outputs.get("loss") is not None:
            outputs.loss = mean_over_ranks(mesh, outputs.loss)
        if loss.is_wanted:
            outputs = reported(outputs, loss, step_labels)
        return in_requested_form(outputs, return_dict, self.config)

    def __setattr__(self, name: str, value: Any) -> None:
        """TRL sets its forward on the instance, and peft calls that directly, past `__call__` and every hook."""
        if name == "forward" and isinstance(value, MethodType) and value.__self__ is self:
            value = MethodType(with_indexer_loss(value.__func__, is_on=lambda model: isinstance(model, Head)), self)
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Released pickles hold the stage here, and not on the decoder."""
        training = state.pop("indexer_training", None)
        super().__setstate__(state)
        for module in self.modules() if training else ():
            if isinstance(module, Decoder):
                module.indexer_training = training


def make_head(model: Any, part: type[Head]) -> None:
    """A trainer may have set a forward on the model already. That calls the stock one, whatever the class becomes."""
    kept = None if isinstance(model, Head) else vars(model).get("forward")
    set_part(model, part)
    if not isinstance(kept, MethodType):
        return
    names = tuple(inspect.signature(type(model).forward).parameters)[1:]

    @functools.wraps(kept.__func__)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        inner = MethodType(kept.__func__, self)
        if not isinstance(self, Head):
            return inner(*args, **kwargs)
        return self._run(inner, dict(zip(names[: len(args)], args, strict=True)) | kwargs)

    model.forward = MethodType(forward, model)
