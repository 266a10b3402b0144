"""DeepSeek-V4's modules with forwards on hmops.

They add no state, so that a module is patched by changing its class, which survives copying and pickling. They keep
the stock names, by which transformers, accelerate and FSDP's wrap policies find layers. A module whose child has a hook
runs the stock forward, since the fused op would never call that child.
"""

from typing import Any

import torch.nn.functional as F
from torch import Size, Tensor, nn
from transformers.activations import SqrtSoftplusActivation
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock
from transformers.utils.deprecation import deprecate_kwarg

from hmops.integrations.transformers._experts import experts_forward
from hmops.integrations.transformers._hooks import has_hooks, has_own_hooks
from hmops.ops.gate import mega_gate, mega_gate_route
from hmops.ops.mhc import mhc_head, mhc_post, mhc_pre

SCORING_FUNCS = {SqrtSoftplusActivation: "sqrtsoftplus", nn.Sigmoid: "sigmoid"}


def _routing_options(router: Any) -> dict[str, Any]:
    return {
        "top_k": router.top_k,
        "routed_scaling_factor": router.routed_scaling_factor,
        "scoring_func": SCORING_FUNCS[type(router.score_fn)],
        "normalize_top1": True,
    }


class DeepseekV4TopKRouter(stock.DeepseekV4TopKRouter):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if has_own_hooks(self.score_fn):
            return super().forward(hidden_states)
        return mega_gate(hidden_states, self.weight, self.e_score_correction_bias, **_routing_options(self))


class DeepseekV4HashRouter(stock.DeepseekV4HashRouter):
    def forward(self, hidden_states: Tensor, input_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        if has_own_hooks(self.score_fn):
            return super().forward(hidden_states, input_ids)
        logits = F.linear(hidden_states.flatten(0, -2), self.weight)
        indices = self.tid2eid[input_ids.flatten()].long()
        # The table has chosen, so the gate is offered those K experts alone, and its ranking of them is undone.
        chosen = logits.gather(-1, indices)
        weights, order = mega_gate_route(chosen, chosen.new_zeros(self.top_k), **_routing_options(self))
        return logits, weights.scatter(-1, order, weights), indices


class DeepseekV4Experts(stock.DeepseekV4Experts):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        if has_own_hooks(self.act_fn):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        return experts_forward(self, hidden_states, top_k_index, top_k_weights)


class DeepseekV4HyperConnection(stock.DeepseekV4HyperConnection):
    def forward(self, hidden_streams: Tensor, return_residual: bool = False) -> Any:
        if not return_residual and has_own_hooks(self.input_norm):
            return super().forward(hidden_streams)
        options = self.hc_mult, self.hc_sinkhorn_iters, self.input_norm.variance_epsilon, self.hc_eps
        collapsed, post, comb, residual = mhc_pre(hidden_streams.flatten(-2), self.fn, self.scale, self.base, *options)
        return (post, comb, collapsed, residual) if return_residual else (post, comb, collapsed)


class DeepseekV4HyperHead(stock.DeepseekV4HyperHead):
    def forward(self, x: Tensor) -> Tensor:
        if has_own_hooks(self.input_norm):
            return super().forward(x)
        options = self.hc_mult, self.input_norm.variance_epsilon, self.eps
        return mhc_head(x.flatten(-2), self.hc_fn, self.hc_scale, self.hc_base, *options)


def _collapse(connection: Any, streams: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Its three outputs and the residual. Taking that from it too saves backward an addition, but a hook would see."""
    if type(connection) is DeepseekV4HyperConnection and not (
        has_hooks(connection) or has_hooks(connection.input_norm)
    ):
        return connection(streams, return_residual=True)
    post, comb, collapsed = connection(streams)
    return post, comb, collapsed, streams.flatten(-2)


def _mix(output: Tensor, residual: Tensor, post: Tensor, comb: Tensor, shape: Size) -> Tensor:
    """It broadcasts as the stock layer does, for a hook may have put one value in the place of every token's."""
    *tokens, streams, width = shape
    post, comb = post.expand(*tokens, streams), comb.expand(*tokens, streams, streams)
    return mhc_post(output.expand(*tokens, width), residual, post, comb, streams).view(shape)


class DeepseekV4DecoderLayer(stock.DeepseekV4DecoderLayer):
    @deprecate_kwarg("past_key_values", "5.40.0", new_name="cache")
    def forward(
        self,
        hidden_states: Tensor,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        cache: Any = None,
        position_embeddings: Any = None,
        **kwargs: Any,
    ) -> Tensor:
        post, comb, collapsed, residual = _collapse(self.attn_hc, hidden_states)
        attended, _ = self.self_attn(
            hidden_states=self.input_layernorm(collapsed),
            attention_mask=attention_mask,
            position_ids=position_ids,
            cache=cache,
            position_embeddings=position_embeddings,
            **kwargs,
        )
        hidden_states = _mix(attended, residual, post, comb, hidden_states.shape)

        post, comb, collapsed, residual = _collapse(self.ffn_hc, hidden_states)
        mixed = self.mlp(self.post_attention_layernorm(collapsed), input_ids=input_ids)
        return _mix(mixed, residual, post, comb, hidden_states.shape)


# Each class, and the names of all the parameters, buffers and children that its forward accounts for.
CONTENTS: dict[type[nn.Module], set[str]] = {
    DeepseekV4TopKRouter: {"weight", "e_score_correction_bias", "score_fn"},
    DeepseekV4HashRouter: {"weight", "tid2eid", "score_fn"},
    DeepseekV4Experts: {"gate_up_proj", "down_proj", "act_fn"},
    DeepseekV4HyperConnection: {"fn", "base", "scale", "input_norm"},
    DeepseekV4HyperHead: {"hc_fn", "hc_base", "hc_scale", "input_norm"},
    DeepseekV4DecoderLayer: {"self_attn", "mlp", "input_layernorm", "post_attention_layernorm", "attn_hc", "ffn_hc"},
}
