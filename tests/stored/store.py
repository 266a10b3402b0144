"""Writes what a user might keep from a release: `python -m tests.stored.store FOLDER`, in that release's checkout."""

import importlib
import sys
from functools import partial
from pathlib import Path

import torch

import hmops
from hmops import diagnostics, nn

# Between them they have every part that the patch swaps.
PATCHED = {
    "deepseek_v4": "sparse",
    "deepseek_v32": "dense",
    "glm_moe_dsa": "sparse",
    "hy_v4": None,
    "glm5_next": "sparse",
    "deepseek_v2": None,
    "deepseek_v3": None,
}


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


class SparseModel(torch.nn.Module):
    """The sparse stage in each kind of layer, and a gate with groups."""

    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 8, "num_heads": 2, "head_dim": 4, "index_heads": 8, "index_head_dim": 4}
        self.layers = torch.nn.ModuleList(
            [
                nn.SparseAttention(**sizes, top_k=3),
                nn.SparseAttention(**sizes, compress_ratio=2, top_k=2, sliding_window=3, sinks=True),
                nn.SparseAttention(**sizes, compress_ratio=4, sliding_window=3),
            ]
        )
        self.groups = {"num_groups": 4, "top_k_groups": 2}
        self.gate = nn.MegaGate(hidden_size=8, num_experts=8, top_k=2, initializer_range=0.5, **self.groups)

    def forward(self, x, ends):
        losses = []
        for layer in self.layers:
            output, loss = layer(x, ends=ends)
            x, losses = x + output, losses + [loss] * (loss is not None)
        logits, weights, indices = self.gate(x)
        options = {"top_k": 2, "routed_scaling_factor": 1.5, "normalize": False}
        given, _ = hmops.mega_gate_route(logits, self.gate.bias, expert_indices=indices.flip(0), **options)
        return x, weights * given, sum(losses)


def store_patched_models(folder):
    from hmops.integrations.transformers import LoadBalancer, patch
    from tests.integrations.zoo import build

    for kind, stage in PATCHED.items():
        model, tokens = patch(build(kind), indexer_loss=stage, indexer_loss_weight=0.5), torch.randint(64, (2, 12))
        if kind == "deepseek_v3":
            LoadBalancer(model)  # whose hooks are pickled with the model
        inputs = {"input_ids": tokens, "labels": tokens}
        outputs = model(**inputs)
        results = {"logits": outputs.logits.detach(), "loss": outputs.loss.detach()}
        torch.save({"model": model, "inputs": inputs, **results}, folder / f"patched-{kind}.pt")


def store_program(model, inputs, path):
    program = torch.export.export(model, inputs)
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # it holds the writer's paths
    torch.export.save(program, path)


def store_model(folder):
    model, x = Model(), torch.randn(1, 5, 16)
    with diagnostics.capture(folder / "capture"):
        hidden, loss = model(x)
        (hidden.square().sum() + loss).backward()
    torch.save({"state": model.state_dict(), "x": x, "outputs": (hidden.detach(), loss.detach())}, folder / "model.pt")
    store_program(model, (x,), folder / "model.pt2")
    model.zero_grad()
    torch.save({"model": model, "plan": hmops.build_mega_gate_plan("cpu", num_workers=3)}, folder / "pickled.pt")


def store_sparse_model(folder):
    model, inputs = SparseModel(), (torch.randn(1, 12, 8), torch.tensor([5, 12]))

    def loss_of(x):
        return sum(output.square().sum() for output in model(x, inputs[1]))

    with diagnostics.capture(folder / "sparse-capture"):
        loss_of(inputs[0]).backward()
        logits = torch.randn(3, 8)
        route = partial(hmops.mega_gate_route, correction_bias=torch.zeros(8), top_k=2, routed_scaling_factor=1.0)
        torch.func.jvp(lambda z: route(z, **model.groups)[0], (logits,), (logits.flip(0),))
        torch.func.hessian(lambda z: hmops.sinkhorn(z).square().sum())(torch.randn(2, 2))
    gradients = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.zero_grad()
    outputs = [output.detach() for output in model(*inputs)]
    stored = {"state": model.state_dict(), "inputs": inputs, "outputs": outputs, "gradients": gradients}
    torch.save(stored, folder / "sparse.pt")
    torch.save(model, folder / "sparse-pickled.pt")
    store_program(model, inputs, folder / "sparse.pt2")


def store(folder):
    torch.manual_seed(0)
    store_model(folder)
    store_sparse_model(folder)
    store_patched_models(folder)


if __name__ == "__main__":
    importlib.import_module("tests.stored.store").store(Path(sys.argv[1]))  # so that no class is pickled as __main__'s
