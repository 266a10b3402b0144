"""The gate routes as transformers' own routers do."""

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel

import hmops

GROUPS = {"n_routed_experts": 24, "num_experts_per_tok": 4, "n_group": 6, "topk_group": 2, "routed_scaling_factor": 2.5}
V3 = {"scoring_func": "sigmoid"}


def stock_router(model_type, **options):
    config = AutoConfig.for_model(model_type, hidden_size=128, num_attention_heads=4, **GROUPS, **options)
    with torch.device("meta"):
        router = next(m.gate for m in AutoModel.from_config(config).modules() if hasattr(m, "experts"))
    for tensor in router.to_empty(device="cpu").state_dict().values():
        tensor.normal_(std=0.1)
    return router


@pytest.mark.parametrize(
    ("model_type", "config", "options"),
    [
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, {"scoring_func": "softmax", "group_top_k": 1}),
        ("deepseek_v3", {}, V3),
        ("deepseek_v3", {"norm_topk_prob": False}, V3),
        ("deepseek_v32", {}, V3),
        ("glm_moe_dsa", {}, V3),
    ],
)
def test_values_and_gradients(model_type, config, options):
    stock = stock_router(model_type, **config)
    options = options | {"normalize": getattr(stock, "norm_topk_prob", False), "routed_scaling_factor": 2.5}
    gate = hmops.nn.MegaGate(hidden_size=128, num_experts=24, top_k=4, num_groups=6, top_k_groups=2, **options)
    gate.load_state_dict({"weight": stock.weight, "bias": getattr(stock, "e_score_correction_bias", torch.zeros(24))})
    x, seed = torch.randn(1, 50, 128, requires_grad=True), torch.randn(50, 24)

    def results(router):
        _, weights, indices = router(x)
        by_expert = torch.zeros(50, 24).scatter(1, indices, weights)  # the stock slots have no order
        return by_expert, torch.autograd.grad(by_expert, (x, router.weight), seed)

    assert_close(results(gate), results(stock))
