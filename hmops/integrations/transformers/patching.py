"""Changing a model's classes, once every check has been made."""

import collections
from typing import Any, Literal, NoReturn, TypeVar

import transformers
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import PreTrainedModel

from hmops.distributed.cut import check_mesh
from hmops.integrations.transformers.model_parallel import overlaps_tensor_parallelism
from hmops.integrations.transformers.parts import fused_loss as fusing
from hmops.integrations.transformers.parts.base import Part, part_of, set_part, stock_class
from hmops.integrations.transformers.parts.decoders import Decoder, SparseDecoder, attending_layers
from hmops.integrations.transformers.parts.heads import Head, make_head
from hmops.integrations.transformers.parts.layers import Layer
from hmops.integrations.transformers.survey import Assignment, Survey, choose_part, is_a, sentence
from hmops.nn._options import as_number

AnyModel = TypeVar("AnyModel", bound=nn.Module)


def patch(
    model: AnyModel,
    *,
    indexer_loss: Literal["dense", "sparse"] | None = None,
    indexer_loss_weight: float = 1.0,
    fused_loss: bool = False,
    strict: bool = False,
    context_parallel: DeviceMesh | None = None,
) -> AnyModel:
    """Move a model's routers, experts, hyper-connections and sparse attention onto hmops, in place.

    Each part is first tried against the stock module, and `patch_report` says why any was left. Parameters, hooks, the
    config and the state_dict stay as they are. Call it again to change an option.

    Args:
        model: A transformers model, or a module that contains one. It may be partly or wholly patched already.
        indexer_loss: Trains the indexers. Their KL divergence is `outputs.indexer_loss`, and joins `outputs.loss`.
            "dense" is the warm-up, in which attention sees every entry, and "sparse" the stage after it.
        indexer_loss_weight: What the divergence is multiplied by where it joins the loss.
        fused_loss: In a call with labels, take the loss by `linear_log_probs`. `outputs.logits` is then None.
        strict: Raise if a module is left stock, and later in any call that would run the stock sparse attention.
        context_parallel: A 1-D mesh. Its ranks all pass the same batch, and each runs one span of every row. The losses
            are then the whole batch's, and the logits and hidden states the span's.

    Returns:
        The same model.

    Raises:
        TypeError: The model has no such module.
        ValueError: The model cannot be served as asked. It is then unchanged.
    """
    if indexer_loss not in ("dense", "sparse", None):
        raise ValueError(f"patch: indexer_loss is {indexer_loss!r}, expected 'dense', 'sparse' or None")
    for name, flag in {"fused_loss": fused_loss, "strict": strict}.items():
        if not isinstance(flag, bool):
            raise TypeError(f"patch: {name} is a {type(flag).__name__}, expected a bool")
    weight = as_number("patch: indexer_loss_weight", indexer_loss_weight, 0)
    if context_parallel is not None:
        check_mesh("patch: context_parallel", context_parallel)
    _check_model("patch", model)
    survey = Survey(model)
    passed = {module: part for module, part in survey.verdicts.items() if not isinstance(part, str)}
    if all(is_a(part, Decoder) or part is Layer for part in passed.values()) and not _sparse_decoders(passed):
        _refuse(f"no part of the model passed:\n{_table(survey)}\n")
    if strict and len(passed) < len(survey.verdicts):
        _refuse(f"strict=True, but some modules would stay stock:\n{_table(survey)}\n")
    parts = passed | survey.fallbacks
    learners = _learners(survey, parts) if indexer_loss else []
    cut = [] if context_parallel is None else _decoders_to_cut(survey, parts, context_parallel)
    heads = [module for module in survey.names if _is_around(module, learners + cut)]
    fused = _language_models(survey) if fused_loss else []

    for module in survey.names:
        is_outer_part = isinstance(module, (Head, fusing.FusedLoss, fusing.Unembedding))
        if module in survey.verdicts or (is_outer_part and module not in heads):
            _set_part(module, parts.get(module))
    for decoder in _sparse_decoders(passed):
        decoder.indexer_training = (indexer_loss, weight) if decoder in learners else None
        decoder.is_strict, decoder.context_parallel = strict, context_parallel
    for module in fused:
        if module not in heads:
            set_part(module, fusing.FusedLoss)
        for head in filter(lambda inner: stock_class(inner) is nn.Linear, module.lm_head.modules()):
            set_part(head, fusing.Unembedding)
    for head in heads:
        make_head(head, fusing.HeadWithFusedLoss if head in fused else Head)
    return model


def unpatch(model: AnyModel) -> AnyModel:
    """Undo `patch`, in place.

    Args:
        model: What `patch` was given, or a module of it.

    Returns:
        The same model.
    """
    _check_model("unpatch", model)
    for module in model.modules():
        _set_part(module, None)
    return model


def patch_report(model: nn.Module) -> str:
    """Say which of a model's modules are patched, and why the others are not.

    Args:
        model: A model, patched or not. It is not changed.

    Returns:
        A table with a line for each class and verdict.
    """
    _check_model("patch_report", model)
    return _table(Survey(model))


def _set_part(module: nn.Module, part: type[Part] | None) -> None:
    """And forget the options of an earlier `patch`."""
    for option in ("indexer_training", "is_strict", "context_parallel"):
        vars(module).pop(option, None)
    set_part(module, part)


def _check_model(caller: str, model: Any) -> None:
    if not (isinstance(model, nn.Module) and any(choose_part(module) for module in model.modules())):
        raise TypeError(
            f"{caller}: model is a {type(model).__name__}, expected one with a DeepseekV4Model in it, or another "
            "transformers model with routers, experts, hyper-connections or an indexer"
        )


def _refuse(reason: str) -> NoReturn:
    raise ValueError(f"patch: {reason}. The model is unchanged (transformers {transformers.__version__}).")


def _sparse_decoders(parts: Assignment) -> list[Any]:
    return [module for module, part in parts.items() if is_a(part, SparseDecoder)]


def _learners(survey: Survey, parts: Assignment) -> list[nn.Module]:
    """The decoders whose indexers can be trained."""
    with_indexers = {module for module in parts if getattr(module, "indexer", None) is not None}
    learners = [decoder for decoder in _sparse_decoders(parts) if with_indexers.intersection(decoder.modules())]
    if not learners:
        _refuse(f"indexer_loss is given, but the model has no indexer that passed:\n{_table(survey)}\n")
    for layer in (layer for decoder in learners for layer in attending_layers(decoder)):
        if not any(is_a(parts.get(module), Layer) for module in layer.modules()):
            _refuse(f"indexer_loss cannot leave {survey.names[layer]}, which is not patched")
    return learners


def _decoders_to_cut(survey: Survey, parts: Assignment, mesh: DeviceMesh) -> list[nn.Module]:
    decoders = _sparse_decoders(parts)
    if not decoders:
        _refuse(f"context_parallel is given, but the model has no sparse attention that passed:\n{_table(survey)}\n")
    for module, part in parts.items():
        if not part.can_be_cut or (is_a(part, Decoder) and module not in decoders):
            _refuse(f"context_parallel cannot cut {survey.names[module]}, a {stock_class(module).__name__}")
    for module in survey.names:
        if overlaps_tensor_parallelism(module, mesh):
            _refuse("context_parallel has ranks of one tensor-parallel group, which must all run the same tokens")
        if _is_around(module, decoders) and isinstance(getattr(module, "score", None), nn.Module):
            _refuse(f"context_parallel cannot serve {stock_class(module).__name__}, whose head reads whole rows")
    return decoders


def _language_models(survey: Survey) -> list[Any]:
    models = list(filter(fusing.is_a_language_model, survey.names))
    if not models:
        _refuse("fused_loss is given, but the model has no lm_head")
    for model in models:
        if reason := fusing.objection(model):
            _refuse(f"fused_loss cannot serve {stock_class(model).__name__}: {reason}")
    return models


def _is_around(module: nn.Module, decoders: list[nn.Module]) -> bool:
    is_another_model = isinstance(module, PreTrainedModel) and module not in decoders
    return is_another_model and any(decoder in module.modules() for decoder in decoders)


def _table(survey: Survey) -> str:
    rows: collections.Counter[tuple[str, str]] = collections.Counter()
    for module in survey.names:
        if isinstance(verdict := survey.verdicts.get(module), str):
            rows[stock_class(module).__name__, f"stock: {sentence('it', verdict).replace('it.', 'its ', 1)}"] += 1
        elif verdict is not None:
            state = "patched" if part_of(module) is verdict else "stock: it can be patched"
            rows[stock_class(module).__name__, state] += 1
    width = max((len(name) for name, _ in rows), default=0)
    return "\n".join(f"{count:3} × {name:{width}}  {state}" for (name, state), count in rows.items())
