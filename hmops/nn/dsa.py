"""The lightning indexer of DeepSeek sparse attention (DSA), which learns to predict where attention will look."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hmops.core.checks import check_shape, check_tensor
from hmops.nn._base import Device
from hmops.nn._options import as_number, as_size
from hmops.nn._sharded import reset_layers
from hmops.nn.compressor import Compressor
from hmops.nn.span import Span, check_span
from hmops.ops.coefficient import weighted_mean
from hmops.ops.dsa import dsa_dense_indexer_kl_loss, dsa_indexer, dsa_kl_loss
from hmops.ops.dsa.indexer import indexer_op
from hmops.ops.dsa.sparse_loss import kl_op
from hmops.ops.index_lists import IndexList


class IndexerOutput(NamedTuple):
    """`index_query` [..., Hi, Di], `index_key` [..., 1, Di] and `head_weights` [..., Hi], after [B, S] or [T]."""

    index_query: Tensor
    index_key: Tensor
    head_weights: Tensor

    def scores(self) -> Tensor:
        """Σₕ wₕ·relu(qₕ·k) for every query and key, with no mask: [B, S, S] or [T, T]. It is quadratic in memory."""
        dots = torch.einsum("...ihd,...jd->...ihj", self.index_query, self.index_key.squeeze(-2))
        return (dots.relu() * self.head_weights.unsqueeze(-1)).sum(-2)

    def warmup_loss(
        self,
        query: Tensor,
        key: Tensor,
        *,
        scale: float | None = None,
        query_rope: Tensor | None = None,
        key_rope: Tensor | None = None,
        softmax_max: Tensor | None = None,
        softmax_sum: Tensor | None = None,
        lengths: IndexList | None = None,
        loss_coefficient: float = 1.0,
    ) -> Tensor:
        """`dsa_dense_indexer_kl_loss` against the causal self-attention of `query` [..., N, D] and `key` [..., Nkv, D].

        `scale` defaults to 1 / sqrt(D + Dr). `lengths` holds each row's valid length for [B, S], and the documents'
        running ends for [T]; without it every token counts and a row is one document.
        """
        check_tensor("warmup_loss", "query", query)
        is_packed = self.index_query.ndim == 3
        if is_packed and lengths is None:
            lengths = [self.index_query.shape[0]]
        if scale is None:
            scale = (query.shape[-1] + (0 if query_rope is None else query_rope.shape[-1])) ** -0.5
        return dsa_dense_indexer_kl_loss(
            self.index_query,
            self.index_key,
            self.head_weights,
            query,
            key,
            softmax_max,
            softmax_sum,
            None,
            scale=scale,
            query_rope=query_rope,
            key_rope=key_rope,
            query_lengths=lengths,
            key_lengths=lengths,
            layout="TND" if is_packed else "BSND",
            loss_coefficient=loss_coefficient,
        )


class _CompressedOutput(IndexerOutput):
    def warmup_loss(self, *args: Any, **kwargs: Any) -> Tensor:
        raise ValueError("warmup_loss: these keys are compressed. Use the indexer's sparse_loss with no indices.")


class _GatheredOutput(IndexerOutput):
    def warmup_loss(self, *args: Any, **kwargs: Any) -> Tensor:
        raise ValueError("warmup_loss: these queries are a span's. Use the indexer's sparse_loss with no indices.")


class LightningIndexer(nn.Module):
    """Projects tokens to `num_heads` index queries, one shared key and a weight for each head.

    Its inputs are detached, so that its loss trains the indexer alone. Give `query_size` if queries are to come from
    other features than `hidden_states`, such as latent attention's compressed query. With a `compress_ratio` above 1
    there is one key for each so many tokens, as in DeepSeek-V4.
    """

    compress_ratio = 1  # for pickles that lack it

    def __init__(
        self,
        *,
        hidden_size: int,
        num_heads: int,
        head_dim: int,
        query_size: int | None = None,
        compress_ratio: int = 1,
        norm_eps: float = 1e-6,
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        hidden_size = as_size("LightningIndexer: hidden_size", hidden_size)
        num_heads = as_size("LightningIndexer: num_heads", num_heads)
        head_dim = as_size("LightningIndexer: head_dim", head_dim)
        query_size = hidden_size if query_size is None else as_size("LightningIndexer: query_size", query_size)
        norm_eps = as_number("LightningIndexer: norm_eps", norm_eps, 0)
        self.hidden_size, self.num_heads, self.head_dim, self.query_size = hidden_size, num_heads, head_dim, query_size
        self.query_proj = nn.Linear(query_size, num_heads * head_dim, bias=False, device=device, dtype=dtype)
        self.compress_ratio = as_size("LightningIndexer: compress_ratio", compress_ratio)
        if self.compress_ratio == 1:
            self.key_proj = nn.Linear(hidden_size, head_dim, bias=False, device=device, dtype=dtype)
            self.key_norm = nn.LayerNorm(head_dim, norm_eps, device=device, dtype=dtype)
        else:
            sizes: Any = {"hidden_size": hidden_size, "head_dim": head_dim, "compress_ratio": self.compress_ratio}
            self.compressor = Compressor(**sizes, overlap=True, norm_eps=norm_eps, device=device, dtype=dtype)
        self.weights_proj = nn.Linear(hidden_size, num_heads, bias=False, device=device, dtype=dtype)

    def reset_parameters(self) -> None:
        keys = (self.key_proj, self.key_norm) if self.compress_ratio == 1 else (self.compressor,)
        reset_layers(self.query_proj, *keys, self.weights_proj)

    def forward(
        self,
        hidden_states: Tensor,
        query_states: Tensor | None = None,
        *,
        rotary: Callable[..., Tensor] | None = None,
        ends: IndexList | None = None,
        span: Span | None = None,
    ) -> IndexerOutput:
        """`hidden_states` is [B, S, H] or packed [T, H]. `rotary(x)` gives positions to [..., heads, Di].

        Compressed keys need the documents' `ends`, and get their own positions by `rotary(x, positions)`. With a
        `span`, the inputs and the queries are the span's, and the keys are those of the whole rows.
        """
        check_tensor("LightningIndexer", "hidden_states", hidden_states)
        tokens = ("T",) if hidden_states.ndim == 2 else ("B", "S")
        check_shape("LightningIndexer: hidden_states", hidden_states, *tokens, self.hidden_size)
        check_span("LightningIndexer", span, hidden_states, ends)
        hidden = hidden_states.detach()
        source = hidden if query_states is None else query_states.detach()
        check_shape("LightningIndexer: query_states", source, *hidden.shape[:-1], self.query_size)
        query = self.query_proj(source).unflatten(-1, (self.num_heads, self.head_dim))
        # The scores take no scale of their own, so it goes into the weights.
        head_weights = self.weights_proj(hidden) * (self.num_heads * self.head_dim) ** -0.5
        if rotary is not None:
            query = rotary(query)
        if self.compress_ratio > 1:
            key = self.compressor(hidden if hidden.ndim == 3 else hidden[None], ends=ends, rotary=rotary, span=span)
            return _CompressedOutput(query, (key if hidden.ndim == 3 else key[0]).to(query.dtype), head_weights)
        key = self.key_norm(self.key_proj(hidden)).unsqueeze(-2)
        key = (key if rotary is None else rotary(key)).to(query.dtype)  # autocast may have widened it
        return (
            IndexerOutput(query, key, head_weights)
            if span is None
            else _GatheredOutput(query, span.gather(key), head_weights)
        )

    def select(
        self, index: IndexerOutput, top_k: int, *, ends: IndexList | None = None, span: Span | None = None
    ) -> Tensor:
        """`dsa_indexer`'s indices [B·S, 1, K] for this module's output. The documents' `ends` count all B·S tokens."""
        q, k, w = _in_batch_rows(index)
        if span is not None:
            return indexer_op(q, k, w, *span.lengths, top_k, self.compress_ratio).flatten(0, 1)
        return dsa_indexer(q, k, w, ends, ends, top_k, compress_ratio=self.compress_ratio)[0]

    def sparse_loss(
        self,
        index: IndexerOutput,
        query: Tensor,
        key: Tensor,
        topk_indices: Tensor | None,
        softmax_max: Tensor,
        softmax_sum: Tensor,
        *,
        scale: float,
        query_rope: Tensor | None = None,
        key_rope: Tensor | None = None,
        ends: IndexList | None = None,
        loss_coefficient: float | Tensor = 1.0,
        from_indexer: bool = False,
        span: Span | None = None,
    ) -> Tensor:
        """`dsa_kl_loss` against a `dsa_sparse_attention` with these arguments and results.

        With a `span` it is the mean over the whole batch, on every rank.
        """
        teacher = query, key, topk_indices, softmax_max, softmax_sum, query_rope, key_rope
        q, k, w = _in_batch_rows(index)
        if span is not None:
            slots = None if topk_indices is None else topk_indices.unflatten(0, q.shape[:2])
            statistics = (statistic[0].unflatten(0, q.shape[:2]) for statistic in (softmax_max, softmax_sum))
            learns = torch.is_grad_enabled() and any(operand.requires_grad for operand in index)
            row_sums = kl_op(
                q, k, w, query, key, query_rope, key_rope, slots, *statistics, *span.lengths, scale,
                self.compress_ratio, learns, from_indexer,
            )  # fmt: skip
            return weighted_mean(span.nan_if_refused(span.sum(row_sums)), loss_coefficient, q.shape[0] * span.length)
        return dsa_kl_loss(
            q,
            k,
            w,
            *teacher,
            ends,
            ends,
            scale,
            loss_coefficient,
            compress_ratio=self.compress_ratio,
            from_indexer=from_indexer,
        )


def _in_batch_rows(index: IndexerOutput) -> tuple[Tensor, ...]:
    """Packed tokens [T, ...] are one batch row."""
    return tuple(index) if index.index_query.ndim == 4 else tuple(tensor[None] for tensor in index)
