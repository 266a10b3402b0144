"""A DeepSeek-V4 in miniature: hyper-connections around attention, with its indexer, and around routed experts."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from hmops.nn import GroupedExperts, HyperConnection, HyperHead, LightningIndexer, MegaGate

CONTEXT, WIDTH, STREAMS, HEADS, EXPERTS, TOP_K = 64, 96, 4, 4, 8, 2
BYTES = 256


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH, bias=False)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)
        self.indexer = LightningIndexer(hidden_size=WIDTH, num_heads=4, head_dim=32)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        x = self.norm(x)
        query, key, value = self.qkv(x).unflatten(-1, (3, HEADS, -1)).unbind(-3)
        scale = query.shape[-1] ** -0.5
        # Written out, because the CPU's fused attention has no vmap rule.
        logits = scale * torch.einsum("bihd,bjhd->bhij", query, key)
        future = torch.ones(logits.shape[-2:], dtype=torch.bool, device=x.device).triu(1)
        attended = torch.einsum("bhij,bjhd->bihd", logits.masked_fill(future, -torch.inf).softmax(-1), value)
        return self.out(attended.flatten(-2)), self.indexer(x).warmup_loss(query, key, scale=scale)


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

    def forward(self, text: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The language loss, the indexer's loss and the chosen experts, for `text` [B, CONTEXT + 1]."""
        streams = (self.bytes(text[:, :-1]) + self.positions).tile(STREAMS)
        streams, indexer_loss = self.attention(streams)
        streams, expert_indices = self.mixture(streams)
        logits = self.predict(self.norm(self.head(streams))).float()
        return F.cross_entropy(logits.flatten(0, 1), text[:, 1:].flatten()), indexer_loss, expert_indices
