"""The ops against transformers' DeepSeek-V4 modules, in values and gradients."""

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as stock

import hmops
from tests.integrations.tiny import tiny_config


def randomised(module):
    for value in module.state_dict().values():
        value.normal_(0, 0.3)
    return module


def assert_same_function(actual, expected, inputs):
    assert_close(actual, expected, rtol=1e-5, atol=1e-5)
    seeds = [torch.randn_like(output) for output in expected]
    assert_close(
        torch.autograd.grad(actual, inputs, seeds), torch.autograd.grad(expected, inputs, seeds), rtol=1e-4, atol=1e-4
    )


@pytest.mark.parametrize("scoring_func", ["sqrtsoftplus", "sigmoid"])
@pytest.mark.parametrize("top_k", [1, 3, 8])
def test_gate(top_k, scoring_func):
    router = randomised(stock.DeepseekV4TopKRouter(tiny_config(num_experts_per_tok=top_k, scoring_func=scoring_func)))
    x = torch.randn(2, 9, 32, requires_grad=True)
    options = {"top_k": top_k, "routed_scaling_factor": 1.5, "scoring_func": scoring_func, "normalize_top1": True}

    def by_expert(logits, weights, indices):  # transformers leaves the slots in any order
        return logits, torch.zeros_like(logits).scatter(1, indices, weights)

    actual = hmops.mega_gate(x, router.weight, router.e_score_correction_bias, **options)
    assert_same_function(by_expert(*actual), by_expert(*router(x)), [x, router.weight])


@pytest.mark.parametrize(("n", "iters"), [(4, 20), (3, 1), (8, 5)])
def test_mhc_pre(n, iters):
    module = randomised(stock.DeepseekV4HyperConnection(tiny_config(hc_mult=n, hc_sinkhorn_iters=iters)))
    x = torch.randn(2, 5, n, 32, requires_grad=True)
    y, h_post, h_res, _ = hmops.mhc_pre(x.flatten(2), module.fn, module.scale, module.base, n, iters, 1e-4, 1e-3)
    assert_same_function((h_post, h_res, y), module(x), [x, *module.parameters()])


def test_sinkhorn():
    module = randomised(stock.DeepseekV4HyperConnection(tiny_config()))
    nn.init.zeros_(module.fn)  # which leaves `base` as Sinkhorn's input
    nn.init.normal_(module.base, std=3)
    expected = module(torch.randn(1, 1, 4, 32))[1][0, 0]
    assert_same_function([hmops.sinkhorn(module.base[8:].view(4, 4), 20, 1e-3)], [expected], [module.base])


def test_mhc_post():
    """transformers has it inline in the decoder layer, so the layer is given stand-ins for its other parts."""
    layer = stock.DeepseekV4DecoderLayer(tiny_config(), 0)
    shapes = (2, 5, 32), (2, 5, 4, 32), (2, 5, 4), (2, 5, 4, 4)
    inputs = x, streams, h_post, h_res = [torch.randn(shape, requires_grad=True) for shape in shapes]
    layer.attn_hc.forward = lambda _: (h_post, h_res, x)
    layer.self_attn.forward = lambda **_: (x, None)
    layer.ffn_hc.forward = lambda _: (torch.zeros(4), torch.eye(4), x)
    layer.mlp.forward = lambda *_, **__: x
    actual = hmops.mhc_post(x, streams.flatten(2), h_post, h_res, 4)
    assert_same_function([actual], [layer(streams).flatten(2)], inputs)


def test_mhc_head():
    head = randomised(stock.DeepseekV4HyperHead(tiny_config()))
    x = torch.randn(2, 5, 4, 32, requires_grad=True)
    actual = hmops.mhc_head(x.flatten(2), head.hc_fn, head.hc_scale, head.hc_base, 4, 1e-4, 1e-3)
    assert_same_function([actual], [head(x)], [x, *head.parameters()])
