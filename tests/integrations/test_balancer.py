"""LoadBalancer."""

import pytest
import torch
from torch.testing import assert_close

from hmops.integrations.transformers import LoadBalancer
from tests.integrations.tiny import batch
from tests.integrations.zoo import padded, pair


def routers(model):
    return [module for module in model.modules() if hasattr(module, "e_score_correction_bias")]


def biases(model):
    return torch.stack([router.e_score_correction_bias for router in routers(model)])


def stock_loads(stock, inputs):
    """[routers, experts], of the real tokens."""
    real, loads = inputs["attention_mask"].flatten() == 1, []
    for router in routers(stock):
        router.register_forward_hook(lambda _, __, out: loads.append(out[2][real].flatten().bincount(minlength=8)))
    stock(**inputs)
    return torch.stack(loads).float()


def assert_steps_by(balancer, model, loads):
    mean, before = loads.mean(-1, keepdim=True), biases(model)
    assert balancer.step() == pytest.approx((loads.amax(-1, keepdim=True) / mean - 1).mean().item())
    assert_close(biases(model), before + balancer.rate * (mean - loads).sign())


@pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v3", "glm5_next"])
def test_a_step_follows_the_load_of_real_tokens(kind):
    (stock, model), inputs = pair(kind), padded()
    balancer = LoadBalancer(model, rate=0.01)
    model(**inputs)
    assert_steps_by(balancer, model, stock_loads(stock, inputs))


@pytest.mark.parametrize("reentrant", [False, True])
def test_each_token_counts_once_and_none_in_evaluation(reentrant):
    (stock, model), inputs = pair("deepseek_v4"), padded()
    balancer = LoadBalancer(model)
    model(**{name: rows[:1] for name, rows in inputs.items()}).loss.backward()
    model.eval()(**batch())
    model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    model(**{name: rows[1:] for name, rows in inputs.items()}).loss.backward()
    assert_steps_by(balancer, model, stock_loads(stock, inputs))


def test_nothing_moves_without_new_tokens_or_after_removal():
    model = pair("deepseek_v3")[1]
    balancer = LoadBalancer(model)
    model(**batch())
    assert balancer.step() > 0
    before = biases(model)
    balancer.remove()
    model(**batch())
    assert balancer.step() == 0
    assert torch.equal(biases(model), before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_skewed_router_is_balanced_again(dtype):
    model, inputs, imbalances = pair("glm4_moe", n_group=1, topk_group=1)[1].to(dtype), batch(8, 32), []
    routers(model)[0].e_score_correction_bias.add_(8)[:2] += 0.75  # at 8, bfloat16 would round every step away
    balancer = LoadBalancer(model, rate=0.01)
    with torch.no_grad():
        for _ in range(50):
            model(**inputs)
            imbalances.append(balancer.step())
    assert imbalances[0] > 2.5
    assert imbalances[-1] < 0.3


def test_refusals():
    with pytest.raises(ValueError, match="no router with an e_score_correction_bias"):
        LoadBalancer(pair("deepseek_v2")[1])
    with pytest.raises(ValueError, match="rate is -1"):
        LoadBalancer(pair("deepseek_v3")[1], rate=-1)
