"""DeepSeek-V4's modules with forwards on hmops.

They add no state, so that a module is patched by changing its class, which survives copying and pickling. They keep
the stock names, by which transformers, accelerate and FSDP's wrap policies find layers.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import SqrtSoftplusActivation
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

from hmops.integrations.transformers._experts import experts_forward
from hmops.ops.gate import mega_gate, mega_gate_route
from hmops.ops.mhc import mhc_head, mhc_post, mhc_pre

SCORING_FUNCS = {SqrtSoftplusActivation: "sqrtsoftplus", nn.Sigmoid: "sigmoid"}
_ATTENTION_ARGUMENTS = "attention_mask", "position_ids", "cache", "position_embeddings"


def _routing_options(router: Any) -> dict[str, Any]:
    return {
        "top_k": router.top_k,
        "routed_scaling_factor": router.routed_scaling_factor,
        "scoring_func": SCORING_FUNCS[type(router.score_fn)],
        "normalize_top1": True,
    }


class DeepseekV4TopKRouter(stock.DeepseekV4TopKRouter):
    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        return mega_gate(hidden_states, self.weight, self.e_score_correction_bias, **_routing_options(self))


class DeepseekV4HashRouter(stock.DeepseekV4HashRouter):
    def forward(self, hidden_states: Tensor, input_ids: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = F.linear(hidden_states.flatten(0, -2), self.weight)
        indices = self.tid2eid[input_ids.flatten()].long()
        # The table has chosen, so the gate is offered those K experts alone, and only weighs and orders them.
        chosen = logits.gather(-1, indices)
        weights, order = mega_gate_route(chosen, chosen.new_zeros(self.top_k), **_routing_options(self))
        return logits, weights, indices.gather(-1, order)


class DeepseekV4Experts(stock.DeepseekV4Experts):
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return experts_forward(self, hidden_states, top_k_index, top_k_weights)


class DeepseekV4HyperConnection(stock.DeepseekV4HyperConnection):
    def forward(self, hidden_streams: Tensor, return_residual: bool = False) -> Any:
        options = self.hc_mult, self.hc_sinkhorn_iters, self.input_norm.variance_epsilon, self.hc_eps
        collapsed, post, comb, residual = mhc_pre(hidden_streams.flatten(-2), self.fn, self.scale, self.base, *options)
        return (post, comb, collapsed, residual) if return_residual else (post, comb, collapsed)


class DeepseekV4HyperHead(stock.DeepseekV4HyperHead):
    def forward(self, x: Tensor) -> Tensor:
        options = self.hc_mult, self.input_norm.variance_epsilon, self.eps
        return mhc_head(x.flatten(-2), self.hc_fn, self.hc_scale, self.hc_base, *options)


class DeepseekV4DecoderLayer(stock.DeepseekV4DecoderLayer):
    def forward(self, hidden_states: Tensor, input_ids: Tensor | None = None, *args: Any, **kwargs: Any) -> Tensor:
        kwargs.update(zip(_ATTENTION_ARGUMENTS[: len(args)], args, strict=True))
        shape, streams = hidden_states.shape, hidden_states.shape[-2]

        post, comb, collapsed, residual = self.attn_hc(hidden_states, return_residual=True)
        attended, _ = self.self_attn(hidden_states=self.input_layernorm(collapsed), **kwargs)
        hidden_states = mhc_post(attended, residual, post, comb, streams).view(shape)

        post, comb, collapsed, residual = self.ffn_hc(hidden_states, return_residual=True)
        mixed = self.mlp(self.post_attention_layernorm(collapsed), input_ids=input_ids)
        return mhc_post(mixed, residual, post, comb, streams).view(shape)


# Each class, and the names of all the parameters, buffers and children that its forward accounts for.
CONTENTS: dict[type[nn.Module], set[str]] = {
    DeepseekV4TopKRouter: {"weight", "e_score_correction_bias", "score_fn"},
    DeepseekV4HashRouter: {"weight", "tid2eid", "score_fn"},
    DeepseekV4Experts: {"gate_up_proj", "down_proj", "act_fn"},
    DeepseekV4HyperConnection: {"fn", "base", "scale", "input_norm"},
    DeepseekV4HyperHead: {"hc_fn", "hc_base", "hc_scale", "input_norm"},
    DeepseekV4DecoderLayer: {"self_attn", "mlp", "input_layernorm", "post_attention_layernorm", "attn_hc", "ffn_hc"},
}
