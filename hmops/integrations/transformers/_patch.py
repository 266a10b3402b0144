"""Changing a model's classes, once every check has been made."""

import collections
from typing import Any, Literal, NoReturn, TypeVar

import transformers
from torch import nn
from transformers import PreTrainedModel

from hmops.integrations.transformers._decoder import Decoder, attending_layers
from hmops.integrations.transformers._deepseek_v4 import refusals
from hmops.integrations.transformers._indexer_loss import STAGES, Model
from hmops.integrations.transformers._layers import Layer
from hmops.integrations.transformers._part import part_of, set_part, stock_class
from hmops.integrations.transformers._survey import Survey, has_known_modules, is_an_indexer, sentence
from hmops.nn._options import as_number

AnyModel = TypeVar("AnyModel", bound=nn.Module)


def patch(
    model: AnyModel, *, indexer_loss: Literal["dense", "sparse"] | None = None, indexer_loss_weight: float = 1.0
) -> AnyModel:
    """Move a model's routers, experts, hyper-connections and sparse attention onto hmops, in place, and return it.

    Each part is first tried against the stock module, and `patch_report` says why any was left. Parameters, hooks, the
    config and the state_dict stay as they are.

    `indexer_loss` trains the indexers: their KL divergence is `outputs.indexer_loss`, and joins `outputs.loss` times
    `indexer_loss_weight`. "dense" is the warm-up, in which attention sees every entry. Call again to change the stage.

    Raises TypeError for a model with no such module, and ValueError for one that it cannot serve as asked. Neither
    changes anything.
    """
    if indexer_loss is not None and indexer_loss not in STAGES:
        raise ValueError(f"patch: indexer_loss is {indexer_loss!r}, expected 'dense', 'sparse' or None")
    weight = as_number("patch: indexer_loss_weight", indexer_loss_weight, 0)
    _check_model("patch", model)
    survey = Survey(model)
    parts = {
        module: part for module, part in survey.verdicts.items() if not isinstance(part, str) and part is not Model
    }
    if refusal := next(refusals(survey), None):
        _refuse(refusal)
    if not parts:
        _refuse(f"no part of the model passed:\n{_table(survey)}\n")
    reporters = _reporters(survey) if indexer_loss else []

    for module in model.modules():
        vars(module).pop("indexer_training", None)
        set_part(module, parts.get(module, Model if module in reporters else None))
    for reporter in reporters:
        vars(reporter)["indexer_training"] = indexer_loss, weight
    return model


def unpatch(model: AnyModel) -> AnyModel:
    """Undo `patch`, in place, and return the model."""
    _check_model("unpatch", model)
    for module in model.modules():
        vars(module).pop("indexer_training", None)
        set_part(module, None)
    return model


def patch_report(model: nn.Module) -> str:
    """A table of the model's routers, experts, hyper-connections and attention: which are patched, and why not."""
    _check_model("patch_report", model)
    return _table(Survey(model))


def _check_model(caller: str, model: Any) -> None:
    if not (isinstance(model, nn.Module) and has_known_modules(model)):
        raise TypeError(
            f"{caller}: model is a {type(model).__name__}, expected one with a DeepseekV4Model in it, or another "
            "transformers model with routers, experts, hyper-connections or an indexer"
        )


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"patch: {reason}. The model is unchanged (transformers {transformers.__version__}).")


def _reporters(survey: Survey) -> list[PreTrainedModel]:
    """The outermost transformers model around each decoder whose indexers can be trained."""
    reporters, verdicts = [], survey.verdicts
    for decoder in (module for module, verdict in verdicts.items() if verdict is Decoder):
        if not any(is_an_indexer(verdicts.get(module)) for module in decoder.modules()):
            continue
        for layer in attending_layers(decoder):
            carriers = [verdicts.get(module) for module in layer.modules()]
            if not any(isinstance(part, type) and issubclass(part, Layer) for part in carriers):
                _refuse(f"indexer_loss cannot leave {survey.names[layer]}, which is not patched")
        owner = next(m for m in survey.names if isinstance(m, PreTrainedModel) and decoder in m.modules())
        if "forward" in vars(owner) and part_of(owner) is None:
            _refuse("the model has a forward of its own, which would hide indexer_loss: ask for it before wrapping")
        reporters.append(owner)
    if not reporters:
        _refuse(f"indexer_loss is given, but the model has no indexer that passed:\n{_table(survey)}\n")
    return reporters


def _table(survey: Survey) -> str:
    rows: collections.Counter[tuple[str, str]] = collections.Counter()
    for module in survey.names:
        if isinstance(verdict := survey.verdicts.get(module), str):
            rows[stock_class(module).__name__, f"stock: {sentence('it', verdict).replace('it.', 'its ', 1)}"] += 1
        elif verdict is not None:
            rows[stock_class(module).__name__, "patched" if part_of(module) else "stock: it can be patched"] += 1
    width = max((len(name) for name, _ in rows), default=0)
    return "\n".join(f"{count:3} × {name:{width}}  {state}" for (name, state), count in rows.items())
