"""GLM-5-Next's linear attention, made to keep packed documents apart. It runs on none of the ops."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.activations import ACT2FN
from transformers.models.glm5_next import modeling_glm5_next as stock

from hmops.integrations.transformers.context import Context
from hmops.integrations.transformers.parts.attention import InContext, move_counters

# The log of a decay that leaves nothing in float32. A lower one would cost the stock code's running sums their digits.
_FORGET_ALL = -25.0


class LinearAttention(InContext):
    can_be_cut = False

    holds: ClassVar = {
        *("q_proj", "k_proj", "v_proj", "conv1d", "forget_gate", "b_proj", "g_a_proj", "g_b_proj", "o_norm", "o_proj"),
    }

    def _compute(
        self,
        context: Context,
        hidden_states: Tensor,
        cache: Any = None,
        attention_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if cache is not None:
            move_counters(cache, self.layer_idx, hidden_states.device)
        if not context.documents.may_be_packed or context.documents.past:
            return super().forward(hidden_states, cache=cache, attention_mask=attention_mask, **kwargs)
        numbers = context.documents.numbers
        hidden_states = stock.apply_mask_to_padding_states(hidden_states, attention_mask)
        mixed = torch.cat([self.q_proj(hidden_states), self.k_proj(hidden_states), self.v_proj(hidden_states)], -1)
        query, key, value = self._convolve(mixed, numbers).unflatten(-1, (3, -1, self.head_dim)).unbind(2)

        starts = F.pad(numbers[:, 1:] != numbers[:, :-1], (1, 0))
        log_decay = self.forget_gate(hidden_states).masked_fill(starts[..., None, None], _FORGET_ALL)
        output, state = stock.chunk_kimi_delta_attention(
            query,
            key,
            value,
            g=log_decay,
            beta=self.b_proj(hidden_states).sigmoid(),
            output_final_state=cache is not None,
            use_qk_l2norm_in_kernel=True,
        )
        if cache is not None:
            cache.update_conv_state(mixed.mT, self.layer_idx, state_idx=0, conv_kernel_size=self.conv_kernel_size)
            cache.update_recurrent_state(state.float(), self.layer_idx)
        gate = self.g_b_proj(self.g_a_proj(hidden_states)).view_as(output)
        return self.o_proj(self.o_norm(output, gate).flatten(2))

    def _convolve(self, tokens: Tensor, numbers: Tensor) -> Tensor:
        """The causal convolution over [B, S, C], in which a token reads only its own document."""
        taps, length = self.conv1d.weight[:, 0], tokens.shape[1]
        earlier = F.pad(tokens.to(taps.dtype), (0, 0, taps.shape[1] - 1, 0))
        earlier_numbers = F.pad(numbers, (taps.shape[1] - 1, 0))
        total: Any = 0
        for tap in range(taps.shape[1]):
            is_own = earlier_numbers[:, tap : tap + length] == numbers
            total = total + earlier[:, tap : tap + length].where(is_own.unsqueeze(-1), 0) * taps[:, tap]
        return ACT2FN[self.activation](total).to(tokens.dtype)
