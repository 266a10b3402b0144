"""Decoder layers."""

from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.utils.deprecation import deprecate_kwarg

from hmops.integrations.transformers.context import Terms
from hmops.integrations.transformers.parts.base import Part, contents
from hmops.integrations.transformers.parts.streams import collapse, mix
from hmops.ops.mhc.primitives import MAX_STREAMS


class LayerWrapper(Part):
    """The outermost module of a layer, which takes the layer's KL term off its outputs.

    The term leaves `Layer.forward` as one more output. Checkpointing and FSDP wrap what lies between there and here,
    and would give no gradient to a tensor that left in any other way.
    """

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        context = kwargs.get("hmops_context")
        if context is None or context.terms is None:
            return super().__call__(*args, **kwargs)
        outputs = super().__call__(*args, **kwargs | {"hmops_context": context.with_terms(None)})
        if not isinstance(outputs, tuple):
            raise TypeError("with indexer_loss a layer returns a tuple that ends in its KL term, and a hook must too")
        context.terms.add(outputs[-1])
        return outputs[0] if len(outputs) == 2 else outputs[:-1]


class Layer(LayerWrapper):
    """Any stock layer, made to return its attention's KL term."""

    @classmethod
    def fits(cls, module: nn.Module) -> bool:
        return "self_attn" in contents(module)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        context = kwargs.get("hmops_context")
        if context is None or not context.trains_indexers:
            return self._compute(*args, **kwargs)
        terms = Terms()
        outputs = self._compute(*args, **kwargs | {"hmops_context": context.with_terms(terms)})
        return *(outputs if isinstance(outputs, tuple) else [outputs]), terms.total

    def _compute(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)


class StreamLayer(Layer):
    """DeepSeek-V4's, with the mix of the streams fused."""

    holds: ClassVar = {"self_attn", "mlp", "input_layernorm", "post_attention_layernorm", "attn_hc", "ffn_hc"}

    @classmethod
    def fits(cls, module: Any) -> bool:
        return contents(module) == cls.holds and getattr(module.attn_hc, "hc_mult", 1) <= MAX_STREAMS

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def _compute(
        self,
        hidden_states: Tensor,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        position_embeddings: Any = None,
        **kwargs: Any,
    ) -> Any:
        post, comb, collapsed, residual = collapse(self.attn_hc, hidden_states)
        attended, _ = self.self_attn(
            hidden_states=self.input_layernorm(collapsed),
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            position_embeddings=position_embeddings,
            **kwargs,
        )
        return self._feed_forward(mix(attended, residual, post, comb, hidden_states.shape), input_ids=input_ids)

    def _feed_forward(self, streams: Tensor, **kwargs: Any) -> Tensor:
        post, comb, collapsed, residual = collapse(self.ffn_hc, streams)
        return mix(self.mlp(self.post_attention_layernorm(collapsed), **kwargs), residual, post, comb, streams.shape)


class HybridStreamLayer(StreamLayer):
    """GLM-5-Next's, whose attention is linear or else passes its selection on."""

    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def _compute(self, hidden_states: Tensor, attention_mask: Any = None, **kwargs: Any) -> Any:
        post, comb, collapsed, residual = collapse(self.attn_hc, hidden_states)
        is_linear = self.block_type == "linear_attention"
        if is_linear:
            unwanted = "position_ids", "position_embeddings", "use_cache", "prev_topk_indices"
            kwargs = {name: value for name, value in kwargs.items() if name not in unwanted}
        outputs = self.self_attn(hidden_states=self.input_layernorm(collapsed), attention_mask=attention_mask, **kwargs)
        attended, _, selection = (outputs, None, None) if is_linear else outputs
        return self._feed_forward(mix(attended, residual, post, comb, hidden_states.shape)), selection
