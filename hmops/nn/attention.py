"""DeepSeek's sparse attention as one layer."""

from typing import Any

import torch
from torch import Tensor, nn

from hmops.core.checks import check_shape, check_tensor
from hmops.nn._base import Device
from hmops.nn._options import as_flag, as_number, as_size
from hmops.nn._sharded import reset_layers
from hmops.nn.compressor import Compressor, Rotary
from hmops.nn.dsa import LightningIndexer
from hmops.nn.span import Span, check_span
from hmops.ops.dsa import dsa_sparse_attention
from hmops.ops.dsa.attention import attention_op
from hmops.ops.dsa.documents import token_positions
from hmops.ops.index_lists import IndexList, as_index_tensor
from hmops.ops.token_rows import for_each_row
from hmops.reference.dsa.documents import MOST_KEY_TOKENS


class SparseAttention(nn.Module):
    """Causal attention in which all heads share one key, which is also the value.

    A query reads the last `sliding_window` tokens, and the entries that stand for `compress_ratio` tokens each: all
    that it can see, or the `top_k` that an indexer selects. None leaves that part out.
    """

    def __init__(
        self,
        *,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        compress_ratio: int | None = 1,
        top_k: int | None = None,
        sliding_window: int | None = None,
        sinks: bool = False,
        index_heads: int = 4,
        index_head_dim: int = 32,
        norm_eps: float = 1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.hidden_size = as_size("SparseAttention: hidden_size", hidden_size)
        self.num_heads = as_size("SparseAttention: num_heads", num_heads)
        self.head_dim = as_size("SparseAttention: head_dim", head_dim)
        self.compress_ratio, self.top_k, self.sliding_window = (
            None if value is None else as_size(f"SparseAttention: {name}", value)
            for name, value in (
                ("compress_ratio", compress_ratio),
                ("top_k", top_k),
                ("sliding_window", sliding_window),
            )
        )
        if compress_ratio is None and (sliding_window is None or top_k is not None):
            raise ValueError("SparseAttention: with compress_ratio=None, expected a sliding_window and no top_k")
        place: dict[str, Any] = {"device": device, "dtype": dtype}
        eps, inner = as_number("SparseAttention: norm_eps", norm_eps, 0), self.num_heads * self.head_dim
        shared = {"hidden_size": hidden_size, "compress_ratio": self.compress_ratio, "norm_eps": eps, **place}
        compresses = self.compress_ratio not in (None, 1)
        reads_tokens = sliding_window is not None or not compresses
        self.query_proj = nn.Linear(self.hidden_size, inner, bias=False, **place)
        self.kv_proj = nn.Linear(self.hidden_size, self.head_dim, bias=False, **place) if reads_tokens else None
        self.kv_norm = nn.RMSNorm(self.head_dim, eps, **place) if reads_tokens else None
        self.compressor = Compressor(head_dim=head_dim, overlap=top_k is not None, **shared) if compresses else None
        self.indexer = (
            None if top_k is None else LightningIndexer(num_heads=index_heads, head_dim=index_head_dim, **shared)
        )
        has_sinks = as_flag("SparseAttention: sinks", sinks)
        self.sinks = nn.Parameter(torch.zeros(self.num_heads, **place)) if has_sinks else None
        self.out_proj = nn.Linear(inner, self.hidden_size, bias=False, **place)

    def reset_parameters(self) -> None:
        reset_layers(*self.children())
        if self.sinks is not None:
            nn.init.zeros_(self.sinks)

    def forward(
        self,
        hidden_states: Tensor,
        *,
        ends: IndexList | None = None,
        rotary: Rotary | None = None,
        warmup: bool = False,
        span: Span | None = None,
    ) -> tuple[Tensor, Tensor | None]:
        """The output [B, S, H], and the indexer's loss, which is None in evaluation or with no indexer.

        `ends` are the documents' running ends over all B·S tokens. `rotary(x, positions)` rotates [B, S, heads, width]
        by positions [B, S]. In the `warmup` every visible entry is read, and the indexer learns from them all.
        With a `span`, `hidden_states` and the output are the span's, and the loss is the whole batch's.
        """
        check_tensor("SparseAttention", "hidden_states", hidden_states)
        check_shape("SparseAttention: hidden_states", hidden_states, "B", "S", self.hidden_size)
        ends = None if ends is None else as_index_tensor("SparseAttention", "ends", ends)
        check_span("SparseAttention", span, hidden_states, ends)
        own_positions = None
        if rotary is not None:
            own_positions = token_positions(hidden_states, ends) if span is None else span.positions

        def rotated(x: Tensor, positions: Any = own_positions) -> Tensor:
            return x if rotary is None else rotary(x, positions).to(x.dtype)

        query = rotated(self.query_proj(hidden_states).unflatten(-1, (self.num_heads, self.head_dim)))
        tokens = None
        if self.kv_proj is not None and self.kv_norm is not None:
            projected = self.kv_proj(hidden_states).to(self.kv_norm.weight.dtype)
            tokens = rotated(self.kv_norm(projected).to(query.dtype).unsqueeze(2))
            tokens = tokens if span is None else span.gather(tokens)
        entries: Any = tokens if self.compress_ratio == 1 else None
        if self.compressor is not None:
            entries = self.compressor(hidden_states, ends=ends, rotary=rotated, span=span)

        index: Any = None if self.indexer is None else self.indexer(hidden_states, rotary=rotated, ends=ends, span=span)
        indices = None
        if self.indexer is not None and self.top_k is not None and not warmup:
            indices = self.indexer.select(index, self.top_k, ends=ends, span=span)
        scale = self.head_dim**-0.5
        output, maximum, total = self._attend(query, entries, tokens, indices, scale, ends, span)
        loss = None
        if self.indexer is not None and self.training:
            loss = self.indexer.sparse_loss(
                index, query, entries, indices, maximum, total, scale=scale, ends=ends, from_indexer=True, span=span
            )
        # The values were rotated too, so turning the output back leaves only their positions relative to the query.
        output = output if own_positions is None else rotated(output, -own_positions)
        return self.out_proj(output.flatten(-2)), loss

    def _attend(
        self,
        query: Tensor,
        entries: Tensor | None,
        tokens: Tensor | None,
        indices: Tensor | None,
        scale: float,
        ends: Tensor | None,
        span: Span | None,
    ) -> tuple[Tensor, Tensor, Tensor]:
        ratio, window = self.compress_ratio or 1, self.sliding_window
        window_kv = None if window is None else tokens
        if span is None:
            return dsa_sparse_attention(
                query, entries, None, None, indices, scale, ends, ends, compress_ratio=ratio, window_kv=window_kv,
                sliding_window=window, sinks=self.sinks, from_indexer=True,
            )  # fmt: skip
        sinks = None if self.sinks is None else for_each_row(self.sinks, query.shape[:1], query.dtype)
        slots = None if indices is None else indices.unflatten(0, query.shape[:2])
        output, maximum, total = attention_op(
            query, entries, None, None, window_kv, sinks, slots, *span.lengths, scale, ratio,
            window and min(window, MOST_KEY_TOKENS), from_indexer=True,
        )  # fmt: skip
        return span.nan_if_refused(output), maximum.flatten(0, 1)[None], total.flatten(0, 1)[None]
