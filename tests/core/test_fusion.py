"""A fusion's kernel stands in for its parts, unless that would lose something of theirs."""

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

import hmops
from hmops import diagnostics
from hmops.core.dispatch.execution import forget_plans
from hmops.core.dispatch.observers import observe
from hmops.core.primitive import registry
from hmops.ops.moe.cases import experts
from hmops.ops.moe.experts import _composed

LAYER = experts("experts", 6, 5, 4, 2, limit=1.1)


def forward():
    *floats, indices = LAYER.args()
    leaves = [tensor.requires_grad_() for tensor in floats]
    return LAYER.call(*leaves, indices)[0].sin().sum(), leaves


def backward():
    loss, leaves = forward()
    with observe((calls := []).append):
        gradients = torch.autograd.grad(loss, leaves)
    return gradients, [(call.primitive.name, call.backend) for call in calls]


def test_an_expert_layers_backward_sorts_nothing_and_passes_over_its_activations_once():
    others = [name for name, _ in backward()[1] if "matmul" not in name]
    assert others == ["moe_token_spread", "moe_slot_gradients", "moe_token_permute_backward", "moe_token_spread"]


@pytest.mark.parametrize(
    ("part", "fusion"),
    [
        ("swiglu", "moe_slot_gradients"),
        ("swiglu_backward", "moe_slot_gradients"),
        ("moe_token_unpermute_backward", "moe_slot_gradients"),
        ("moe_token_permute", "moe_token_spread"),
    ],
)
def test_a_users_kernel_for_a_part_is_not_passed_over(monkeypatch, request, part, fusion):
    expected, _ = backward()
    kernels = registry[f"hmops::{part}"].kernels
    monkeypatch.setitem(kernels, "mine", kernels["reference"])
    forget_plans()
    request.addfinalizer(forget_plans)
    found, calls = backward()
    assert {(part, "mine"), (fusion, "rule")} <= set(calls)
    assert_close(found, expected)


def test_second_derivatives_work_under_saved_tensor_hooks(monkeypatch):
    """torch.func.vjp would refuse them."""

    def penalty_gradients():
        with torch.autograd.graph.save_on_cpu():
            loss, leaves = forward()
            gradients = torch.autograd.grad(loss, leaves, create_graph=True)
            return torch.autograd.grad(sum(gradient.square().sum() for gradient in gradients), leaves)

    found = penalty_gradients()
    monkeypatch.setattr(hmops.ops.moe.experts, "lean_experts", _composed)
    assert_close(found, penalty_gradients(), rtol=1e-4, atol=1e-4)


def test_a_kernel_for_another_device_leaves_the_fusion_alone(monkeypatch, request):
    kernels = registry["hmops::swiglu"].kernels
    monkeypatch.setitem(kernels, "mine", (kernels["reference"][0], "npu"))
    forget_plans()
    request.addfinalizer(forget_plans)
    assert ("moe_slot_gradients", "cpu") in backward()[1]


def test_a_traced_backward_serves_any_count_of_tokens():
    def gradient(x, *others):
        return torch.autograd.grad(LAYER.call(x.requires_grad_(), *others)[0].sin().sum(), x)

    traced = make_fx(gradient, tracing_mode="symbolic")(*LAYER.args(tokens=7))
    assert_close(traced(*LAYER.args(tokens=11)), gradient(*LAYER.args(tokens=11)))


def test_an_overflow_is_traced_to_its_stage(tmp_path):
    probs = torch.ones(1, 1, requires_grad=True)
    y = hmops.moe_experts(torch.ones(1, 1), torch.tensor([[0]]), probs, torch.full((1, 1, 2), 9.0), torch.ones(1, 1, 1))
    with diagnostics.capture(tmp_path):
        y.backward(torch.full_like(y, 1e37))
    finding = diagnostics.first_nonfinite(tmp_path)
    assert (finding.call.op, finding.cause, finding.stage) == ("hmops::moe_slot_gradients", "op", "ProbsGrad")
