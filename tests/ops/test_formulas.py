"""The reference against the independent plain versions, and the behaviour that the public functions add."""

import pytest
import torch
from torch.testing import assert_close

import hmops
from hmops.bench.measure import training_step
from hmops.core.dispatch import choice
from hmops.ops.dsa.plain import summed_kl
from hmops.ops.dsa.workloads import indexer_inputs
from hmops.ops.gate.workloads import gate, route
from hmops.ops.grouped_matmul.workloads import gmm
from hmops.ops.mhc import plain
from hmops.ops.mhc.workloads import mhc


@pytest.mark.parametrize(
    "build",
    [
        lambda: gate(9, 12, 10, 3),
        lambda: route(9, 10, 1),
        lambda: mhc(5, 3, 7),
        lambda: gmm(11, 3, (5, 4)),
    ],
    ids=["gate", "top1", "mhc", "gmm"],
)
def test_values_and_gradients_in_float64(build):
    case = build()
    inputs = [tensor.double() for tensor in case.inputs]
    assert_close(training_step(case.ours, inputs)(), training_step(case.eager, inputs)(), rtol=1e-11, atol=1e-11)


def test_the_indexer_loss_in_float64():
    inputs = [tensor.double() for tensor in indexer_inputs(9, 3, 5)]
    query, key = torch.randn(2, 9, 2, 4, dtype=torch.float64)
    options = {"scale": 0.5, "query_lengths": [9], "key_lengths": [9], "loss_coefficient": 3.0}
    ours = training_step(
        lambda *xs: hmops.dsa_dense_indexer_kl_loss(*xs, query, key, None, None, None, **options), inputs
    )
    theirs = training_step(lambda *xs: summed_kl(*xs, query, key, 0.5) / 3, inputs)
    assert_close(ours(), theirs(), rtol=1e-11, atol=1e-11)


def test_a_mask_without_a_vision_bias_is_ignored_and_warns_once(recwarn, monkeypatch):
    monkeypatch.setattr(choice, "_warned", set())
    for tokens in (131, 137):
        logits, options = torch.randn(tokens, 5), {"top_k": 2, "routed_scaling_factor": 1.0}
        masked = hmops.mega_gate_route(logits, torch.zeros(5), image_mask=torch.ones(tokens).bool(), **options)
        assert_close(masked, hmops.mega_gate_route(logits, torch.zeros(5), **options))
    assert ["ignores image_mask" in str(warning.message) for warning in recwarn] == [True]


def test_the_bias_may_be_updated_before_backward():
    logits, bias = torch.randn(4, 5, requires_grad=True), torch.zeros(5)
    weights, _ = hmops.mega_gate_route(logits, bias, top_k=2, routed_scaling_factor=1.0)
    (before,) = torch.autograd.grad(weights[:, 0].sum(), logits, retain_graph=True)
    bias += torch.arange(5)
    assert_close(torch.autograd.grad(weights[:, 0].sum(), logits)[0], before)


@pytest.mark.parametrize("leading", [(), (2, 3), (0, 3)])
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
def test_mhc_takes_any_leading_axes_and_does_not_copy_the_residual(leading, mode):
    x = torch.randn(8, *leading, requires_grad=True).movedim(0, -1)
    parameters = torch.randn(8, 8), torch.randn(3), torch.randn(8)
    with mode():
        found = hmops.mhc_pre(x, *parameters, 2)
    assert_close(found, plain.mhc_pre(x, *parameters, 2))
    assert (found[3].data_ptr(), found[3].stride()) == (x.data_ptr(), x.stride())


def test_mhc_post_keeps_wide_streams_wide_beside_an_autocast_block():
    x, residual, h_post, h_res = torch.randn(3, 4).bfloat16(), torch.randn(3, 8), torch.rand(3, 2), torch.rand(3, 2, 2)
    assert_close(hmops.mhc_post(x, residual, h_post, h_res, 2), plain.mhc_post(x.float(), residual, h_post, h_res, 2))


def test_experts_equal_a_loop_over_slots():
    x, gate_up, down = torch.randn(2, 3, 4), torch.randn(3, 4, 10), torch.randn(3, 5, 4)
    indices, weights = torch.randint(3, (6, 2)), torch.rand(6, 2)
    gate, up = torch.einsum("th,tkhi->tki", x.view(6, 4), gate_up[indices]).chunk(2, -1)
    inner = torch.nn.functional.silu(gate.clamp(max=2)) * up.clamp(-2, 2)
    expected = torch.einsum("tk,tki,tkih->th", weights, inner, down[indices]).view(2, 3, 4)
    assert_close(hmops.moe_experts(x, indices, weights, gate_up, down, limit=2), expected)


@pytest.mark.parametrize("top", [-100.0, -200.0])
def test_second_derivatives_of_the_gate_hold_in_the_negative_tail(top):
    def first_weight(logits):
        return hmops.mega_gate_route(logits, torch.zeros(4), top_k=2, routed_scaling_factor=1.0)[0][0, 0]

    logits = top - torch.tensor([[0.0, 1, 20, 30]])
    twice = torch.func.jacrev(torch.func.jacrev(first_weight))
    assert_close(twice(logits), twice(logits.double()).float(), rtol=1e-4, atol=1e-9)


@pytest.mark.parametrize("keys", [7, 9])
def test_query_lengths_alone_do_not_shift_the_causal_mask(keys):
    q, k, w = torch.randn(1, 7, 2, 4), torch.randn(1, keys, 1, 4), torch.randn(1, 7, 2)
    whole = hmops.dsa_dense_indexer_lse(q, k, w, layout="BSND")
    k[:, keys - 3 :] = torch.nan
    short = hmops.dsa_dense_indexer_lse(q, k, w, query_lengths=[4], layout="BSND")
    assert_close([statistic[..., :4] for statistic in short], [statistic[..., :4] for statistic in whole])


def test_a_narrow_loss_coefficient_is_widened():
    inputs = *indexer_inputs(7, 2, 4), *torch.randn(2, 7, 2, 4), None, None, None
    options = {"scale": 1.0, "query_lengths": [7], "key_lengths": [7]}
    losses = [
        hmops.dsa_dense_indexer_kl_loss(*inputs, **options, loss_coefficient=c)
        for c in (3.0, torch.tensor(3).bfloat16())
    ]
    assert_close(*losses)
