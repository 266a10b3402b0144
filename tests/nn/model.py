"""A small model with every module in it."""

from torch import nn

import hmops.nn

WIDTH, STREAMS, EXPERTS = 16, 2, 4


class Mixture(nn.Module):
    def __init__(self, **factory):
        super().__init__()
        sizes = {"hidden_size": WIDTH, "num_experts": EXPERTS, "initializer_range": 0.3}
        self.gate = hmops.nn.MegaGate(**sizes, top_k=2, routed_scaling_factor=1.5, **factory)
        self.experts = hmops.nn.GroupedExperts(**sizes, intermediate_size=8, limit=1.0, **factory)
        self.indexer = hmops.nn.LightningIndexer(hidden_size=WIDTH, num_heads=2, head_dim=4, **factory)
        parts = {"compress_ratio": 2, "top_k": 2, "sliding_window": 2, "sinks": True, "index_head_dim": 4}
        self.attention = hmops.nn.SparseAttention(hidden_size=WIDTH, num_heads=2, head_dim=4, **parts, **factory)

    def forward(self, x):
        _, weights, indices = self.gate(x)
        heads = x.unflatten(-1, (2, -1))
        attended, sparse_loss = self.attention(x.view(-1, *x.shape[-2:]))
        y = self.experts(x, indices, weights) + attended.view_as(x)
        return y, self.indexer(x).warmup_loss(heads, heads) + sparse_loss


class Model(nn.Module):
    def __init__(self, **factory):
        super().__init__()
        sizes = {"hidden_size": WIDTH, "num_stream": STREAMS, "initializer_range": 0.3}
        self.layer = hmops.nn.HyperConnection(Mixture(**factory), **sizes, elementwise_affine=True, **factory)
        self.head = hmops.nn.HyperHead(**sizes, **factory)

    def forward(self, x):
        streams, indexer_loss = self.layer(x)
        return self.head(streams).square().mean() + indexer_loss
