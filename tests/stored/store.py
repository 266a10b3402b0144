"""Writes what a user might keep from a release: `python -m tests.stored.store FOLDER`, in that release's checkout."""

import importlib
import sys
from pathlib import Path

import torch

import hmops
from hmops import diagnostics, nn

PUBLIC_MODULES = "", ".nn", ".testing", ".diagnostics", ".integrations.transformers"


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


def public_objects():
    """A pickle names a class or function by the module that defines it, so those modules must stay."""
    modules = [importlib.import_module(f"hmops{suffix}") for suffix in PUBLIC_MODULES]
    members = {(module.__name__, name): getattr(module, name) for module in modules for name in module.__all__}
    return {key: member for key, member in members.items() if callable(member)}


def store_patched_model(path):
    from hmops.integrations.transformers import patch
    from tests.integrations.tiny import batch, tiny_model

    model, inputs = patch(tiny_model()), batch()
    with torch.no_grad():
        torch.save({"model": model, "inputs": inputs, "logits": model(**inputs).logits}, path)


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
    model.zero_grad()
    plan = hmops.build_mega_gate_plan("cpu", num_workers=3)
    torch.save({"model": model, "plan": plan, "public": public_objects()}, folder / "pickled.pt")
    store_patched_model(folder / "patched.pt")


if __name__ == "__main__":
    importlib.import_module("tests.stored.store").store(Path(sys.argv[1]))  # so that no class is pickled as __main__'s
