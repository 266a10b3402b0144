"""A DeepSeek-V4 in miniature: hyper-connections around sparse attention and around routed experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hmops.nn import GroupedExperts, HyperConnection, HyperHead, MegaGate, SparseAttention

CONTEXT, WIDTH, STREAMS, HEADS, EXPERTS, TOP_K = 64, 96, 4, 4, 8, 2
BYTES = 256


class Attention(nn.Module):
    """A query reads its last 8 tokens, and the 4 pairs of earlier ones that the indexer selects."""

    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.sparse = SparseAttention(
            hidden_size=WIDTH, num_heads=HEADS, head_dim=32, compress_ratio=2, top_k=4, sliding_window=8, sinks=True
        )

    def forward(self, x: Tensor, warmup: bool) -> tuple[Tensor, Tensor]:
        return self.sparse(self.norm(x), warmup=warmup)


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.gate = MegaGate(hidden_size=WIDTH, num_experts=EXPERTS, top_k=TOP_K)
        self.experts = GroupedExperts(hidden_size=WIDTH, intermediate_size=WIDTH, num_experts=EXPERTS)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.norm(x)
        _, weights, indices = self.gate(x)
        return self.experts(x, indices, weights), indices


class LanguageModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.bytes = nn.Embedding(BYTES, WIDTH)
        self.positions = nn.Parameter(torch.randn(CONTEXT, WIDTH))
        self.attention = HyperConnection(Attention(), hidden_size=WIDTH, num_stream=STREAMS)
        self.mixture = HyperConnection(Mixture(), hidden_size=WIDTH, num_stream=STREAMS)
        self.head = HyperHead(hidden_size=WIDTH, num_stream=STREAMS)
        self.norm = nn.RMSNorm(WIDTH)
        self.predict = nn.Linear(WIDTH, BYTES)

    def forward(self, text: Tensor, warmup: bool = False) -> tuple[Tensor, Tensor, Tensor]:
        """The language loss, the indexer's loss and the chosen experts, for `text` [B, CONTEXT + 1]."""
        streams = (self.bytes(text[:, :-1]) + self.positions).tile(STREAMS)
        streams, indexer_loss = self.attention(streams, warmup)
        streams, expert_indices = self.mixture(streams)
        logits = self.predict(self.norm(self.head(streams))).float()
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten()), indexer_loss, expert_indices
