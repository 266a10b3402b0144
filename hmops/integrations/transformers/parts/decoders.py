"""Decoders, the stacks of layers. They find a call's documents, whoever calls them."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import DynamicCache, StaticCache, masking_utils
from transformers.utils.deprecation import deprecate_kwarg

from hmops.integrations.transformers.context import Context, Terms
from hmops.integrations.transformers.context_parallel import SpanDocuments, check_call
from hmops.integrations.transformers.documents import Documents, refuse_restarts
from hmops.integrations.transformers.indexer_loss import IndexerLoss, check_learners, guard_against_omission, reported
from hmops.integrations.transformers.parts.attention import InContext, SparseAttention
from hmops.integrations.transformers.parts.base import Part, find_part, part_of, set_part
from hmops.integrations.transformers.parts.layers import Layer, LayerWrapper
from hmops.integrations.transformers.static_cache import mask_over_capacity
from hmops.integrations.transformers.values import to_device, warn

Arguments = dict[str, Any]

_LINEAR = "linear_attention"


def layer_types(config: Any) -> list[str]:
    """A config that lists none has one kind for all layers."""
    kind = "sliding_attention" if getattr(config, "sliding_window", None) else "full_attention"
    return getattr(config, "layer_types", None) or [kind] * config.num_hidden_layers


def attending_layers(decoder: Any) -> list[nn.Module]:
    """All but those with linear attention."""
    return [layer for layer, kind in zip(decoder.layers, layer_types(decoder.config), strict=False) if kind != _LINEAR]


def in_requested_form(outputs: Any, return_dict: bool | None, config: Any) -> Any:
    return outputs if (config.return_dict if return_dict is None else return_dict) else outputs.to_tuple()


class Decoder(Part):
    """By itself it runs the stock attention, and refuses the packed documents that this would mix."""

    indexer_training: tuple[str, float] | None = None  # the stage and the weight
    is_strict = False
    context_parallel: DeviceMesh | None = None

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(self, hmops_loss: IndexerLoss | None = None, **arguments: Any) -> Any:
        tokens = _tokens(arguments)
        if tokens is None or (tokens.numel() == 0 and self.context_parallel is None):
            return super().forward(**arguments)
        return_dict, arguments["return_dict"] = arguments.get("return_dict"), True
        documents = self._find_documents(tokens, arguments)
        if documents is None and not (_has_a_mask_of_pairs(arguments) and self._obeys_masks()):
            reason = "the cache is no DynamicCache, or attention_mask is not [batch, length]"
            refuse_restarts(tokens.shape[0], arguments.get("position_ids"), arguments.get("cu_seq_lens_q"), reason)
        loss = IndexerLoss(arguments, by_labels=False) if hmops_loss is None else hmops_loss

        outputs = self._run(tokens, documents, loss, arguments)
        if documents is not None:
            self._mark_faults(outputs, documents.whole)
        if hmops_loss is None and self.indexer_training is not None and loss.is_wanted:
            outputs = reported(outputs, loss)
        return in_requested_form(outputs, return_dict, self.config)

    def _run(self, tokens: Tensor, documents: Documents | None, loss: IndexerLoss, arguments: Arguments) -> Any:
        if documents is not None:
            documents.refuse_packing("the attention is not patched (`patch_report` says why)")
        return self._run_layers(tokens, documents, arguments)

    def _run_layers(self, tokens: Tensor, documents: Documents | None, arguments: Arguments) -> Any:
        """The stock forward."""
        if documents is not None and documents.is_packed:
            arguments["use_cache"] = False  # a cache holds one sequence for each row
        if arguments.get("position_ids") is not None:
            arguments["position_ids"] = to_device(arguments["position_ids"], tokens.device)
        elif documents is not None and arguments.get("cu_seq_lens_q") is not None:
            arguments["position_ids"] = documents.positions.long()
        return super().forward(**arguments)

    def _find_documents(self, tokens: Tensor, arguments: Arguments) -> Documents | None:
        """None if the caller's own kind of mask or cache says which tokens see which."""
        cache, mask = arguments.get("cache"), arguments.get("attention_mask")
        if type(cache) is StaticCache and isinstance(self, SparseDecoder):
            if (mask := mask_over_capacity(self.config, tokens, mask, cache)) is None:
                return None
            past = mask.shape[1] - tokens.shape[1]
        elif cache is None or type(cache) is DynamicCache:
            past = 0 if cache is None else cache.get_seq_length(self._first_cached_layer())
        else:
            return None
        if mask is not None and getattr(mask, "shape", None) != (tokens.shape[0], past + tokens.shape[1]):
            return None
        documents = Documents(tokens, past, mask, arguments.get("position_ids"), arguments.get("cu_seq_lens_q"))
        if cache is not None:
            documents.refuse_packing("a cache is given, which holds one sequence for each row")
        return documents.on(tokens.device)

    def _obeys_masks(self) -> bool:
        """Whether a mask over pairs of tokens can keep them apart. Compressors and linear attention read none."""
        return set(layer_types(self.config)) <= {"full_attention", "sliding_attention", "indexed_attention"}

    def _first_cached_layer(self) -> int:
        return next((index for index, kind in enumerate(layer_types(self.config)) if kind != _LINEAR), 0)

    def _mark_faults(self, outputs: Any, documents: Documents) -> None:
        """Where values cannot be read, what would be wrong becomes NaN."""
        _mark_refusal(outputs, documents)
        if documents.may_be_packed and not documents.past and getattr(outputs, "cache", None) is not None:
            cached = outputs.cache.layers[self._first_cached_layer()]
            if cached.keys is not None:
                is_packed = documents.on(cached.keys.device).packed_rows.view(-1, 1, 1, 1)
                cached.keys = cached.keys.masked_fill(is_packed, torch.nan)


def _tokens(arguments: Arguments) -> Tensor | None:
    return arguments.get("input_ids") if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]


def _has_a_mask_of_pairs(arguments: Arguments) -> bool:
    mask = arguments.get("attention_mask")
    return mask is not None and len(getattr(mask, "shape", ())) != 2


class UnknownDecoder(Part):
    """One whose layers hmops does not know. It runs as it is, but on no packed documents."""

    def forward(self, **arguments: Any) -> Any:
        tokens, marks = _tokens(arguments), (arguments.get("position_ids"), arguments.get("cu_seq_lens_q"))
        if tokens is None or tokens.numel() == 0 or all(mark is None for mark in marks):
            return super().forward(**arguments)
        reason = (
            "hmops cannot keep them apart in this model. If transformers does, leave it unpatched and load it with "
            'experts_implementation="hmops"'
        )
        mask = arguments.get("attention_mask")
        if mask is not None and getattr(mask, "shape", None) != tokens.shape[:2]:
            refuse_restarts(tokens.shape[0], *marks, reason)
            return super().forward(**arguments)
        documents = Documents(tokens, 0, mask, *marks)
        documents.refuse_packing(reason)
        return_dict = arguments.pop("return_dict", None)
        outputs = super().forward(**arguments, return_dict=True)
        _mark_refusal(outputs, documents)
        return in_requested_form(outputs, return_dict, self.config)


def _mark_refusal(outputs: Any, documents: Documents) -> None:
    if documents.is_refused is not None:
        hidden_states = outputs.last_hidden_state
        outputs.last_hidden_state = hidden_states.masked_fill(documents.is_refused.to(hidden_states.device), torch.nan)


class DenseDecoder(Decoder):
    """Keeps packed documents apart in dense attention, which the stock masks do only without a mask or a cache."""

    @classmethod
    def fits(cls, module: Any) -> bool:
        return set(layer_types(module.config)) <= {"full_attention", "sliding_attention"}

    def _run(self, tokens: Tensor, documents: Documents | None, loss: IndexerLoss, arguments: Arguments) -> Any:
        if documents is None or arguments.get("cache") is not None:
            return self._run_layers(tokens, documents, arguments)
        is_causal = arguments.get("is_causal", getattr(self.config, "is_causal", None)) is not False
        if not is_causal:
            documents.refuse_packing("is_causal is False")
        elif documents.may_be_packed and self.config._attn_implementation in ("eager", "sdpa", "flex_attention"):
            arguments["attention_mask"] = self._masks(documents)
        elif documents.may_be_packed:  # flash attention finds them by itself, in one row without padding
            is_served = documents.queries.real.all() & (tokens.shape[0] == 1)
            message = f"{self.config._attn_implementation} keeps packed documents apart only in one row without padding"
            documents.refuse(documents.packed_rows & ~is_served, message)
        elif arguments.get("position_ids") is not None and arguments.get("attention_mask") is None:
            # Without a mask, transformers would take every step other than 1 for the start of a document.
            arguments["attention_mask"] = documents.queries.real
        return self._run_layers(tokens, documents, arguments)

    def _masks(self, documents: Documents) -> Any:
        """The stock mask, or a dict with one for each kind of layer."""
        real, kinds = documents.queries.real, sorted(set(layer_types(self.config)))
        same_document = masking_utils.packed_sequence_mask_function(documents.numbers)
        masks = {}
        for kind in kinds:
            causal = masking_utils.causal_mask_function
            if kind == "sliding_attention":
                causal = masking_utils.sliding_window_causal_mask_function(self.config.sliding_window)
            masks[kind] = masking_utils.ALL_MASK_ATTENTION_FUNCTIONS[self.config._attn_implementation](
                batch_size=real.shape[0],
                q_length=real.shape[1],
                kv_length=real.shape[1],
                mask_function=masking_utils.and_masks(causal, same_document),
                attention_mask=real,
                allow_is_causal_skip=False,
                dtype=self.dtype,
                config=self.config,
                device=real.device,
            )
        return masks if len(kinds) > 1 else masks[kinds[0]]


class SparseDecoder(Decoder):
    """Gives its layers a `Context` and no mask, so that attention runs on the ops."""

    def _find_documents(self, tokens: Tensor, arguments: Arguments) -> Documents | None:
        if self.context_parallel is None:
            return super()._find_documents(tokens, arguments)
        agreement = check_call(self.context_parallel, tokens, arguments)
        whole = super()._find_documents(tokens, arguments)
        return None if whole is None else SpanDocuments(whole, self.context_parallel, agreement)

    def _run(self, tokens: Tensor, documents: Documents | None, loss: IndexerLoss, arguments: Arguments) -> Any:
        stage, weight = self.indexer_training if self.indexer_training and loss.is_wanted else (None, 0.0)
        attentions = [find_part(layer, SparseAttention) for layer in attending_layers(self)]
        obstacle = self._obstacle(attentions, documents, arguments)
        loss_obstacle = stage and (obstacle or _loss_obstacle(attentions, documents))
        if loss_obstacle and self.training:
            raise ValueError(f"indexer_loss needs the sparse attention, which cannot run because {loss_obstacle}")
        if obstacle or documents is None:
            self._give_notice(str(obstacle), documents)
            return self._run_layers(tokens, documents, arguments)

        self._prepare(documents.whole, arguments)
        if isinstance(documents, SpanDocuments):
            arguments = documents.cut_inputs(arguments)
        context = Context(documents, is_dense=stage == "dense")
        if stage and not loss_obstacle:
            self._patch_layer_wrappers()
            context = Context(documents, context.is_dense, True, loss.token_weights(documents), Terms())
        outputs = self._run_layers(tokens, documents, arguments | {"hmops_context": context})
        if isinstance(documents, SpanDocuments):
            documents.finish_outputs(outputs)

        if context.terms is not None and (row_sums := context.terms.total) is not None:
            row_sums = row_sums if documents.span is None else documents.span.sum(row_sums)
            if weight:
                check_learners(outputs.last_hidden_state, row_sums, self.training)
                outputs.last_hidden_state, row_sums = guard_against_omission(
                    outputs.last_hidden_state, row_sums, loss.has_labels
                )
            loss.row_sums, loss.weight = row_sums, weight
            loss.row_tokens = documents.whole.queries.total[:, 0].to(row_sums.device)
        return outputs

    def _prepare(self, documents: Documents, arguments: Arguments) -> None:
        """Set the stock forward's arguments."""
        if documents.may_be_packed and any(find_part(layer, InContext) is None for layer in self.layers):
            documents.refuse_packing("the linear attention is not patched: call `patch` again")
        masks: dict[str, Tensor | None] = dict.fromkeys(["sliding_attention", *self.config.layer_types])
        if _LINEAR in masks and documents.queries.may_exist and documents.positions.shape[1] > 1:
            masks[_LINEAR] = documents.queries.real
        arguments["attention_mask"] = masks

    def _obstacle(self, attentions: list[Any], documents: Documents | None, arguments: Arguments) -> str | None:
        """Why this call cannot run on the ops."""
        if documents is None:
            cache = arguments.get("cache")
            is_known = cache is None or type(cache) in (DynamicCache, StaticCache)
            return "attention_mask is not [batch, length]" if is_known else f"the cache is a {type(cache).__name__}"
        if arguments.get("output_attentions", self.config.output_attentions):
            return "output_attentions is set"
        if arguments.get("is_causal", getattr(self.config, "is_causal", None)) is False:
            return "is_causal is False"
        if any(attention is None or not attention.is_whole() for attention in attentions):
            return "part of a layer's attention has been replaced or unpatched"
        return None

    def _give_notice(self, obstacle: str, documents: Documents | None) -> None:
        if self.context_parallel is not None:
            raise ValueError(f"context_parallel needs the sparse attention, which cannot run because {obstacle}")
        if self.is_strict:
            raise ValueError(f"strict=True, but the sparse attention cannot run because {obstacle}")
        if documents is not None:
            documents.refuse_packing(obstacle)
        warn(f"hmops runs transformers' own attention, in [S, S] memory, because {obstacle}")

    def _patch_layer_wrappers(self) -> None:
        """Layers are often wrapped after `patch`, and their terms must leave the wrappers as outputs too."""
        for layer in () if torch.compiler.is_compiling() else self.layers:
            if part_of(layer) is None and find_part(layer, Layer) is not None:
                set_part(layer, LayerWrapper)


def context_mesh(model: nn.Module) -> DeviceMesh | None:
    """That of the model's decoder, or of the model if it is one."""
    decoder = find_part(model, Decoder)
    return None if decoder is None else decoder.context_parallel


def _loss_obstacle(attentions: list[Any], documents: Documents | None) -> str | None:
    if documents is not None and documents.past:
        return "a cache is given that is static or holds tokens already"
    return next((obstacle for attention in attentions if (obstacle := attention.loss_obstacle())), None)
