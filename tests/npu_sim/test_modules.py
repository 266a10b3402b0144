"""Every module in bfloat16, at sizes that the vendor takes, against the same model on the CPU."""

import copy

import pytest
import torch
from torch import nn
from torch.func import functional_call, grad, vmap

from hmops.core.dispatch import observers
from hmops.nn import GroupedExperts, HyperConnection, HyperHead, LightningIndexer, MegaGate
from tests.npu_sim import audit
from tests.npu_sim.stack import HOSTS, simulated

WIDTH, STREAMS = 256, 4


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = MegaGate(hidden_size=WIDTH, num_experts=4, top_k=2)
        self.experts = GroupedExperts(hidden_size=WIDTH, intermediate_size=16, num_experts=4, limit=10.0)
        self.indexer = LightningIndexer(hidden_size=WIDTH, num_heads=8, head_dim=128)

    def forward(self, x):
        _, weights, indices = self.gate(x)
        heads = x.unflatten(-1, (2, 128)).tile(16, 1)
        return self.experts(x, indices, weights), self.indexer(x).warmup_loss(heads, heads, scale=0.01), indices


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = HyperConnection(Mixture(), hidden_size=WIDTH, num_stream=STREAMS, elementwise_affine=True)
        self.head = HyperHead(hidden_size=WIDTH, num_stream=STREAMS)

    def forward(self, x):
        streams, indexer_loss, indices = self.layer(x)
        return self.head(streams).float().square().mean() + indexer_loss, indices


def step(model, x, forward=None):
    loss, indices = (model if forward is None else forward)(x)
    loss.backward()
    model.layer.block.gate.update_bias(indices)
    return {"loss": loss, **dict(model.named_buffers()), **{name: p.grad for name, p in model.named_parameters()}}


def compiled_step(model, x):
    torch.compiler.reset()
    return step(model, x, torch.compile(model, fullgraph=True, backend="aot_eager"))


def per_sample_gradients(model, x):
    parameters = {name: value.detach() for name, value in model.named_parameters()}
    return vmap(grad(lambda values, sample: functional_call(model, values, (sample,))[0]), (None, 0))(parameters, x)


def curvature(model, x):
    names, parameters = zip(*model.named_parameters(), strict=True)
    gradients = torch.autograd.grad(model(x)[0], parameters, create_graph=True)
    return dict(zip(names, torch.autograd.grad(gradients, parameters, [p.detach() for p in parameters]), strict=True))


def compare(program, chip):
    """Gives the backend of each op."""
    model, x = Model().bfloat16(), torch.randn(2, 5, STREAMS * WIDTH).bfloat16()
    with audit.recorded():
        moved = copy.deepcopy(model).to("npu")
    with simulated(chip), observers.observe((calls := []).append):
        found = program(moved, x.to("npu"))
    for name, expected in program(model, x).items():
        assert found[name].device.type == "npu"
        tolerance = 2**-5 * float(expected.detach().abs().max())  # a few roundings to bfloat16
        torch.testing.assert_close(found[name].cpu(), expected, rtol=0, atol=tolerance, msg=f"{name}: {{}}".format)
    return {call.primitive.name: call.backend for call in calls}


@pytest.mark.parametrize("chip", HOSTS)
def test_a_training_step(chip):
    served = compare(step, chip)
    on_triton = {name.removesuffix("_backward") for name, backend in served.items() if backend == "triton"}
    assert set(served.values()) == {"cann", "triton"}
    always = {"mega_gate", "mhc_head", "swiglu", "moe_token_spread", "moe_slot_gradients", "dsa_dense_attention_lse"}
    assert on_triton - {"grouped_matmul"} == always | ({"sinkhorn"} if chip == "A3" else set())


@pytest.mark.parametrize("program", [compiled_step, per_sample_gradients])
def test_transforms_of_the_model(program):
    assert set(compare(program, "A2").values()) <= {"cann", "triton"}


def test_a_hessian_vector_product():
    served = compare(curvature, "A2")
    assert set(served.values()) == {"cann", "triton", "rule"}
    assert served["sinkhorn_jvp"] == served["sinkhorn_hvp"] == "triton"
