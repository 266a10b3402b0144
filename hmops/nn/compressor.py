"""DeepSeek-V4's compressor, which makes one key of each group of tokens."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hmops.core.checks import check_shape, check_tensor
from hmops.nn._base import Device
from hmops.nn._options import as_flag, as_number, as_size
from hmops.nn._sharded import reset_layers
from hmops.nn.span import Span, check_span
from hmops.ops.dsa import dsa_compress
from hmops.ops.dsa.documents import MOST_RATIO
from hmops.ops.dsa.exporting import is_known
from hmops.ops.index_lists import IndexList

Rotary = Callable[[Tensor, Tensor], Tensor]


class Compressor(nn.Module):
    """Pools each `compress_ratio` tokens into an entry of `head_dim`. With `overlap`, the group before joins in."""

    def __init__(
        self,
        *,
        hidden_size: int,
        head_dim: int,
        compress_ratio: int,
        overlap: bool = False,
        norm_eps: float = 1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = as_size("Compressor: hidden_size", hidden_size)
        self.head_dim = as_size("Compressor: head_dim", head_dim)
        self.compress_ratio = as_size("Compressor: compress_ratio", compress_ratio, MOST_RATIO)
        self.overlap = as_flag("Compressor: overlap", overlap)
        channels = self.head_dim * (1 + self.overlap)
        self.kv_proj = nn.Linear(self.hidden_size, channels, bias=False, device=device, dtype=dtype)
        self.gate_proj = nn.Linear(self.hidden_size, channels, bias=False, device=device, dtype=dtype)
        self.position_bias = nn.Parameter(torch.zeros(self.compress_ratio, channels, device=device, dtype=dtype))
        eps = as_number("Compressor: norm_eps", norm_eps, 0)
        self.kv_norm = nn.RMSNorm(self.head_dim, eps, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        reset_layers(self.kv_proj, self.gate_proj, self.kv_norm)
        nn.init.zeros_(self.position_bias)

    def forward(
        self,
        hidden_states: Tensor,
        *,
        ends: IndexList | None = None,
        rotary: Rotary | None = None,
        span: Span | None = None,
    ) -> Tensor:
        """The entries [B, Sc, 1, D] of `hidden_states` [B, S, H], whose documents end at `ends` of its B·S tokens.

        With a `span`, `hidden_states` are the span's, and the entries are those of the whole rows.
        """
        check_tensor("Compressor", "hidden_states", hidden_states)
        check_shape("Compressor: hidden_states", hidden_states, "B", "S", self.hidden_size)
        check_span("Compressor", span, hidden_states, ends)
        kv, gate = self.kv_proj(hidden_states), self.gate_proj(hidden_states)
        if span is None:
            pooled, positions = dsa_compress(kv, gate, self.position_bias, ends, overlap=self.overlap)
        else:
            pooled, positions = span.compress(kv, gate, self.position_bias, overlap=self.overlap)
        entries = self.kv_norm(pooled.to(self.kv_norm.weight.dtype)).to(pooled.dtype).unsqueeze(2)
        if rotary is not None:
            entries = rotary(entries, positions)
        if span is not None:
            return span.nan_if_refused(span.gather_entries(entries, self.compress_ratio))
        # An empty operand would send the attention to the reference.
        return F.pad(entries, (0, 0, 0, 0, 0, 1)) if is_known(entries.shape[1] == 0) else entries
