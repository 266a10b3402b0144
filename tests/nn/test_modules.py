"""What each module computes, keeps and refuses."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import hmops
from hmops.nn import GroupedExperts, HyperConnection, HyperHead, LightningIndexer, MegaGate
from tests.nn.model import Model

GATE = {"hidden_size": 8, "num_experts": 4, "top_k": 2}
EXPERTS = {"hidden_size": 8, "intermediate_size": 5, "num_experts": 4}
STREAMS = {"hidden_size": 8, "num_stream": 3}
INDEXER = {"hidden_size": 8, "num_heads": 2, "head_dim": 4}


def test_gate_passes_on_its_settings():
    options = {"top_k": 1, "scoring_func": "sigmoid", "routed_scaling_factor": 2.5}
    gate, x = MegaGate(**GATE | options, vision_enabled=True), torch.randn(2, 3, 8)
    assert list(gate.state_dict()) == ["weight", "bias", "bias_vl"]
    gate.bias[1] = gate.bias_vl[3] = 10
    mask = torch.rand(2, 3) < 0.5
    logits, weights, indices = gate(x, mask)
    assert_close(logits, x.flatten(0, 1) @ gate.weight.T)
    assert_close(indices, torch.where(mask, 3, 1).view(-1, 1))
    assert_close(weights, 2.5 * logits.sigmoid().gather(1, indices))
    assert_close(MegaGate(**GATE | options, normalize_top1=True)(x)[1], torch.full((6, 1), 2.5))


@pytest.mark.parametrize("cast", [nn.Module.bfloat16, nn.Module.half, lambda model: model.to("cpu", torch.float64)])
def test_biases_stay_float32_and_unrounded(cast):
    gate = MegaGate(**GATE, vision_enabled=True)
    biases = [bias.normal_().clone() for bias in gate.buffers()]
    cast(nn.Sequential(gate))
    assert gate.weight.dtype != torch.float32
    assert_close(list(gate.buffers()), biases, rtol=0, atol=0)


def test_biases_follow_the_device_and_widen_when_assigned():
    gate = MegaGate(**GATE).to("meta", torch.bfloat16)
    assert (gate.bias.device.type, gate.bias.dtype) == ("meta", torch.float32)
    gate.load_state_dict({"weight": torch.ones(4, 8).bfloat16(), "bias": torch.ones(4).bfloat16()}, assign=True)
    assert_close(gate.bias, torch.ones(4))


def test_bias_update():
    gate, indices = MegaGate(**GATE, vision_enabled=True), torch.tensor([[0, 1], [0, 2], [0, 1], [3, 2]])
    gate.update_bias(indices, 0.5)
    assert (gate.bias.tolist(), gate.bias_vl.tolist()) == ([-0.5, 0, 0, 0.5], [0] * 4)
    gate.update_bias(indices, 1, image_mask=torch.tensor([[False, False], [False, True]]))
    assert (gate.bias.tolist(), gate.bias_vl.tolist()) == ([-1.5, -1, 1, 1.5], [1, 1, -1, -1])


@pytest.mark.parametrize("vision_enabled", [False, True])
def test_bias_update_does_not_count_dropped_slots(vision_enabled):
    gate = MegaGate(**GATE, vision_enabled=vision_enabled)
    gate.update_bias(torch.tensor([[0, -1], [-1, -1], [0, 1], [-1, 2]]), 1)
    assert gate.bias.tolist() == [-1, 0, 0, 1]


def test_the_gate_takes_given_experts():
    with torch.inference_mode():  # as a rollout makes them
        given = torch.tensor([[3, 0], [1, 1]])
    gate = MegaGate(**GATE)
    _, weights, indices = gate(torch.randn(2, 8), expert_indices=given)
    gate.update_bias(indices)
    weights[0, 0].backward()
    assert torch.equal(indices, given)
    assert gate.weight.grad.any(1).tolist() == [True, False, False, True]


def test_bias_updates_balance_the_load():
    gate, x = MegaGate(**GATE, initializer_range=0.3), torch.randn(400, 8) + 2

    def busiest():
        return gate(x)[2].flatten().bincount().max()

    assert busiest() > 300
    for _ in range(100):
        gate.update_bias(gate(x)[2], 0.01)
    assert busiest() < 220


def test_experts_against_a_loop():
    experts = GroupedExperts(**EXPERTS, limit=0.7, initializer_range=0.5)
    x, indices, weights = torch.randn(6, 8), torch.randint(4, (6, 2)), torch.rand(6, 2)
    expected = torch.zeros(6, 8)
    for token, slot in torch.cartesian_prod(torch.arange(6), torch.arange(2)):
        gate, up = (experts.gate_up_proj[indices[token, slot]] @ x[token]).chunk(2)
        inner = F.silu(gate.clamp(max=0.7)) * up.clamp(-0.7, 0.7)
        expected[token] += weights[token, slot] * experts.down_proj[indices[token, slot]] @ inner
    assert_close(experts(x.view(2, 3, 8), indices, weights), expected.view(2, 3, 8))


@pytest.mark.parametrize("n", [1, 2, 4])
def test_hyper_connections_start_as_a_plain_residual(n):
    block, x = nn.Linear(8, 8), torch.randn(5, 8)
    streams = HyperConnection(block, hidden_size=8, num_stream=n)(x.tile(n))
    assert_close(streams, (x + block(x)).tile(n), rtol=0, atol=0.05)
    assert_close(HyperHead(hidden_size=8, num_stream=n)(x.tile(n)), x, rtol=0.03, atol=0)


def test_hyper_connection_hands_on_arguments_and_results():
    settings = {"sinkhorn_iters": 2, "norm_eps": 0.5, "hc_eps": 0.01}
    layer = HyperConnection(lambda y, a, *, x: (a * y, x), **STREAMS, **settings, elementwise_affine=True)
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    x = torch.randn(5, 24)
    y, *mixing, _ = hmops.mhc_pre(x, layer.phi, layer.branch_alpha, layer.branch_beta, 3, gamma=layer.gamma, **settings)
    assert_close(layer(x, 2, x=7), (hmops.mhc_post(2 * y, x, *mixing, 3), 7))


def dense_kl(scores, query, key):
    """For one document, summed over its queries."""
    future = torch.ones_like(scores, dtype=torch.bool).triu(1)
    attention = torch.einsum("ihd,jhd->hij", query, key) / query.shape[-1] ** 0.5
    teacher = attention.masked_fill(future, -torch.inf).softmax(-1).mean(0)
    student = scores.masked_fill(future, -torch.inf).log_softmax(-1).masked_fill(future, 0)
    return F.kl_div(student, teacher, reduction="sum")


def test_warmup_loss_in_both_layouts():
    indexer, x, (query, key) = LightningIndexer(**INDEXER), torch.randn(2, 6, 8), torch.randn(2, 2, 6, 3, 4)
    scores = indexer(x).scores()
    first, second, short = (
        dense_kl(scores[row, :count, :count], query[row, :count], key[row, :count])
        for row, count in ((0, 6), (1, 6), (1, 4))
    )
    assert_close(indexer(x).warmup_loss(query, key), (first + second) / 12)
    assert_close(indexer(x).warmup_loss(query, key, lengths=[6, 4], loss_coefficient=2), (first + short) / 5)
    assert_close(indexer(x[0]).warmup_loss(query[0], key[0]), first / 6)
    x, query, key = (tensor.flatten(0, 1) for tensor in (x, query, key))
    ropes = {"query_rope": query[..., 3:], "key_rope": key[..., 3:]}
    assert_close(indexer(x).warmup_loss(query[..., :3], key[..., :3], **ropes, lengths=[6, 12]), (first + second) / 12)


def test_warmup_trains_the_indexer_alone():
    indexer = LightningIndexer(**INDEXER, query_size=4)
    x = torch.randn(4, 12, 8, requires_grad=True)
    optimizer, losses = torch.optim.Adam(indexer.parameters(), lr=0.05), []
    for _ in range(40):
        query, key = x.unsqueeze(-2).chunk(2, -1)
        losses.append(indexer(x, x[..., :4]).warmup_loss(query, key))
        optimizer.zero_grad()
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert x.grad is None


def test_indexer_rotates_queries_and_keys():
    indexer, x = LightningIndexer(**INDEXER), torch.randn(5, 8)
    query, key, weights = indexer(x)
    assert_close(tuple(indexer(x, rotary=torch.neg)), (-query, -key, weights))


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: MegaGate(**GATE | {"top_k": 5}), ValueError, "MegaGate: top_k is 5"),
        (lambda: MegaGate(**GATE | {"hidden_size": 8.0}), TypeError, "hidden_size is a float"),
        (lambda: MegaGate(**GATE, scoring_func="relu"), ValueError, "scoring_func is 'relu'"),
        (lambda: MegaGate(**GATE).update_bias(torch.zeros(3, 2)), TypeError, "expert_indices has dtype"),
        (lambda: MegaGate(**GATE).update_bias(torch.zeros(3, 4).long()), ValueError, r"expected \[T, 2\]"),
        (lambda: MegaGate(**GATE).update_bias(torch.zeros(3, 2).long(), -1), ValueError, "rate is -1"),
        (lambda: GroupedExperts(**EXPERTS | {"num_experts": 0}), ValueError, "GroupedExperts: num_experts is 0"),
        (lambda: GroupedExperts(**EXPERTS, limit=-1), ValueError, "limit is -1"),
        (lambda: HyperConnection(None, **STREAMS), TypeError, "block is a NoneType"),
        (lambda: HyperConnection(abs, **STREAMS)(torch.ones(2, 8)), ValueError, r"x has shape \[2, 8\].*tile\(3\)"),
        (lambda: HyperHead(**STREAMS)(torch.ones(2, 3, 8)), ValueError, r"HyperHead: x .* expected \[..., 24\]"),
        (lambda: HyperHead(hidden_size=8, num_stream=17), ValueError, "HyperHead: num_stream is 17"),
        (lambda: LightningIndexer(**INDEXER)(torch.ones(8)), ValueError, r"expected \[B, S, 8\]"),
        (lambda: LightningIndexer(**INDEXER, query_size=4)(torch.ones(3, 8)), ValueError, "query_states has shape"),
    ],
)
def test_refusals(build, error, message):
    with pytest.raises(error, match=message):
        build()


def test_a_cast_behind_the_modules_back_is_undone():
    gate, x = copy.deepcopy(MegaGate(**GATE, vision_enabled=True)), torch.zeros(1, 8)
    gate.bias.copy_(exact := torch.tensor([0.75, 0.751, 0.7505, 0]))
    for run in (gate, torch.compile(gate, backend="eager")):
        for bias in gate.buffers():
            bias.data = bias.bfloat16()  # as FSDP1 does
        gate.bias_vl[0] += 1
        assert run(x)[2].tolist() == [[1, 2]]
    assert_close([gate.bias, gate.bias_vl], [exact, torch.tensor([2.0, 0, 0, 0])], rtol=0, atol=0)


def test_a_bias_loaded_by_swapping_survives_such_a_cast():
    gate, state = MegaGate(**GATE), {"weight": torch.ones(4, 8), "bias": torch.full((4,), 0.751)}
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        gate.load_state_dict(state)
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    gate.bias.data = gate.bias.bfloat16()
    assert_close(dict(gate.state_dict()), state, rtol=0, atol=0)


def test_an_assigned_bias_is_widened_before_it_is_updated():
    gate = MegaGate(**GATE)
    gate.bias = torch.full((4,), 0.75, dtype=torch.bfloat16)
    gate.update_bias(torch.tensor([[0, 1]]))
    assert_close(gate.bias, torch.tensor([0.749, 0.749, 0.751, 0.751]))


@pytest.mark.parametrize(("default", "dtype"), [(torch.bfloat16, torch.float32), (torch.float32, torch.float64)])
def test_initial_values_do_not_depend_on_the_default_dtype(default, dtype):
    def state_under(default):
        torch.manual_seed(0)
        torch.set_default_dtype(default)
        try:
            return [Model(dtype=dtype).state_dict(), HyperHead(**STREAMS, dtype=dtype).state_dict()]
        finally:
            torch.set_default_dtype(torch.float32)

    assert_close(state_under(default), state_under(dtype), rtol=0, atol=0)


def test_numpy_options_mean_what_they_say():
    size = np.uint8(200)
    experts = GroupedExperts(hidden_size=np.int64(2), intermediate_size=size, num_experts=1, limit=np.float16(0.5))
    assert (experts.gate_up_proj.shape, experts.limit) == ((1, 400, 2), 0.5)
    assert HyperHead(hidden_size=size, num_stream=np.uint8(2)).phi.shape == (2, 400)
    assert LightningIndexer(hidden_size=2, num_heads=np.uint8(2), head_dim=size).query_proj.out_features == 400
    assert MegaGate(**GATE, vision_enabled=np.True_).bias_vl is not None


@pytest.mark.parametrize(
    ("build", "options", "numbers", "flags"),
    [
        (MegaGate, GATE, ["routed_scaling_factor", "initializer_range"], ["vision_enabled", "normalize_top1"]),
        (GroupedExperts, EXPERTS, ["limit", "initializer_range"], []),
        (
            partial(HyperConnection, abs),
            STREAMS | {"sinkhorn_iters": 2},
            ["norm_eps", "hc_eps"],
            ["elementwise_affine"],
        ),
        (LightningIndexer, INDEXER | {"query_size": 2}, ["norm_eps"], []),
        (partial(MegaGate(**GATE).update_bias, torch.zeros(1, 2).long()), {}, ["rate"], []),
    ],
)
def test_no_option_is_coerced(build, options, numbers, flags):
    for names, value in ((options, np.float32(2.7)), (numbers, nn.Parameter(torch.ones(()))), (flags, "false")):
        for name in names:
            with pytest.raises(TypeError, match=f"{name} is "):
                build(**options | {name: value})
