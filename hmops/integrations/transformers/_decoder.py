"""The stack of layers, which decides for each call whether attention runs on the ops."""

import contextlib
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.masking_utils import create_recurrent_attention_mask
from transformers.utils.deprecation import deprecate_kwarg

from hmops.core.dispatch.choice import warn_once
from hmops.integrations.transformers._documents import Documents, find_restarts
from hmops.integrations.transformers._hooks import is_watched
from hmops.integrations.transformers._indexer_loss import Model, Tally
from hmops.integrations.transformers._layers import Layer
from hmops.integrations.transformers._sparse import SparseAttention

_LINEAR = "linear_attention"


def attending_layers(decoder: Any) -> list[Any]:
    """Those whose attention is given the mask that `Documents` replace."""
    return [layer for layer, kind in zip(decoder.layers, decoder.config.layer_types, strict=False) if kind != _LINEAR]


def _wraps_a_layer(module: Any) -> bool:
    return not isinstance(module, Layer) and any(isinstance(inner, Layer) for inner in module.modules())


class Decoder(Model):
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def _compute(self, tally: Tally | None = None, **arguments: Any) -> Any:
        tokens = arguments.get("input_ids") if arguments.get("inputs_embeds") is None else arguments["inputs_embeds"]
        if tokens is None or tokens.numel() == 0:
            return super()._compute(**arguments)
        if not self._starts_afresh(arguments):
            if tally is not None:
                self._give_notice("a cache is given", tally, is_packed=False)
            return super()._compute(**arguments)

        mask, documents = arguments.get("attention_mask"), None
        if mask is None or (isinstance(mask, Tensor) and mask.shape == tokens.shape[:2]):
            documents = Documents(tokens, mask, self._restarts(tokens, arguments))
        if (obstacle := self._obstacle(documents, tally, arguments)) or documents is None:
            self._give_notice(obstacle, tally, documents is not None and documents.is_packed)
            return super()._compute(**arguments)

        masks: dict[str, Any] = {"sliding_attention": documents, "indexed_attention": documents}
        if any("compressed" in kind for kind in self.config.layer_types):
            masks["compression"] = documents.counts  # from which DeepSeek-V4 takes its default positions
        if _LINEAR in self.config.layer_types:
            masks[_LINEAR] = create_recurrent_attention_mask(self.config, tokens, mask)
        # Compressed entries take their positions within the document, so the queries must too.
        needs_positions = arguments.get("position_ids") is None or "compression" in masks
        if needs_positions and arguments.get("cu_seq_lens_q") is not None:
            arguments["position_ids"] = documents.positions
        if documents.is_packed:  # a cache holds one sequence for each row
            arguments["use_cache"] = False
        if tally is not None:
            arguments["tally"], tally.tokens = tally, documents.counts[:, -1]
        if tally is None or torch.compiler.is_compiling():
            return super()._compute(**arguments | {"attention_mask": masks})
        with contextlib.ExitStack() as hooks:  # the term must leave a layer's wrapper as an output too
            for wrapper in filter(_wraps_a_layer, self.layers):
                hooks.enter_context(wrapper.register_forward_pre_hook(tally.ask, with_kwargs=True))
                hooks.enter_context(wrapper.register_forward_hook(tally.take))
            return super()._compute(**arguments | {"attention_mask": masks})

    def _starts_afresh(self, arguments: dict[str, Any]) -> bool:
        """The ops can fill an empty cache, but not read one."""
        if (cache := arguments.get("cache")) is None:
            return True
        layers = [index for index, kind in enumerate(self.config.layer_types) if kind != _LINEAR]
        is_empty = type(cache) is DynamicCache and cache.get_seq_length(layers[0]) == 0
        return is_empty and arguments.get("cu_seq_lens_q") is None

    def _restarts(self, tokens: Tensor, arguments: dict[str, Any]) -> Tensor | None:
        # A given cache says that each row is one sequence, and linear attention would read across a restart anyway.
        is_one_sequence = arguments.get("cache") is not None or _LINEAR in self.config.layer_types
        position_ids = None if is_one_sequence else arguments.get("position_ids")
        # Only transformers' window, and only without a mask or a cache, takes a gap for the start of a document.
        use_cache = self.config.use_cache if arguments.get("use_cache") is None else arguments["use_cache"]
        has_window = "indexed_attention" not in self.config.layer_types
        at_gaps = has_window and arguments.get("attention_mask") is None and not use_cache
        return find_restarts(
            tokens, position_ids, arguments.get("cu_seq_lens_q"), at_gaps, arguments.get("attention_mask")
        )

    def _obstacle(self, documents: Documents | None, tally: Tally | None, arguments: dict[str, Any]) -> str | None:
        if documents is None:
            return "attention_mask is not [batch, length]"
        if arguments.get("output_attentions", self.config.output_attentions):
            return "output_attentions is set"
        if arguments.get("is_causal", getattr(self.config, "is_causal", None)) is False:
            return "is_causal is False"
        # A hook gets the stock values where the stock code gives the same result.
        hooks_decide = tally is None and not documents.is_packed
        for layer in attending_layers(self):
            attention = getattr(layer, "self_attn", None)
            if not isinstance(attention, SparseAttention):
                return "a layer's attention has been replaced or wrapped"
            if obstacle := attention.obstacle(tally is not None):
                return obstacle
            if hooks_decide and (attention.is_observed() or is_watched(layer, keywords_only=True)):
                return "a hook watches the attention or its mask"
        return "attention_mask has padding between real tokens" if documents.has_holes() else None

    def _give_notice(self, obstacle: str | None, tally: Tally | None, is_packed: bool) -> None:
        if tally is not None and self.training:
            raise ValueError(f"indexer_loss needs the sparse attention, which cannot run because {obstacle}")
        if (self.training or is_packed) and not torch.compiler.is_compiling():
            leak = ", in which packed documents may see each other," if is_packed else ""
            warn_once(f"hmops runs transformers' own attention{leak} because {obstacle}")
