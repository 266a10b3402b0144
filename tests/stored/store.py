"""Writes what a user might keep from a release: `python tests/stored/store.py FOLDER`, with that release installed."""

import sys
from pathlib import Path

import torch

import hmops
from hmops import diagnostics, nn


class Experts(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = nn.MegaGate(hidden_size=8, num_experts=4, top_k=2, vision_enabled=True, initializer_range=0.5)
        self.experts = nn.GroupedExperts(hidden_size=8, intermediate_size=4, num_experts=4, initializer_range=0.5)

    def forward(self, hidden):
        _, weights, indices = self.gate(hidden)
        return self.experts(hidden, indices, weights)


class Model(torch.nn.Module):
    """It has every module, and so calls every family of ops."""

    def __init__(self):
        super().__init__()
        self.layer = nn.HyperConnection(Experts(), hidden_size=8, num_stream=2, elementwise_affine=True)
        self.head = nn.HyperHead(hidden_size=8, num_stream=2)
        self.indexer = nn.LightningIndexer(hidden_size=8, num_heads=2, head_dim=4)

    def forward(self, x):
        hidden = self.head(self.layer(x))
        heads = hidden.detach().unflatten(-1, (2, 4))
        options = {"scale": 0.5, "layout": "BSND"}
        return hidden, hmops.dsa_dense_indexer_kl_loss(*self.indexer(hidden), heads, heads, None, None, None, **options)


def store(folder):
    torch.manual_seed(0)
    model, x = Model(), torch.randn(1, 5, 16)
    with diagnostics.capture(folder / "capture"):
        hidden, loss = model(x)
        (hidden.square().sum() + loss).backward()
    torch.save({"state": model.state_dict(), "x": x, "outputs": (hidden.detach(), loss.detach())}, folder / "model.pt")
    program = torch.export.export(model, (x,))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the writer's paths
    torch.export.save(program, folder / "model.pt2")


if __name__ == "__main__":
    store(Path(sys.argv[1]))
