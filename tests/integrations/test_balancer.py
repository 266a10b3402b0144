"""LoadBalancer: what it finds, what it counts, and how it moves the biases."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from transformers import AutoConfig, AutoModelForCausalLM

from hmops.integrations.transformers import LoadBalancer, _balancer
from tests.integrations.tiny import VOCABULARY, batch
from tests.integrations.zoo import padded, pair
from tests.repeats import repeats

_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 16}
_SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.1}
_SIZES |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None, "experts_implementation": "eager"}
_OTHER_LAYOUTS = {
    "minimax_m2": {"num_local_experts": 8, "num_experts_per_tok": 2},  # the bias is in the MoE block
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 2, "moe_intermediate_size": 16},  # a parameter, in a child
}


def stock_model(kind):
    """The same weights each time."""
    if kind not in _OTHER_LAYOUTS:
        return pair(kind)[0]
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_SIZES | _OTHER_LAYOUTS[kind]))
        for name, weight in model.named_parameters():
            if name.endswith("gate.weight"):
                nn.init.normal_(weight, std=0.1)
    return model


def routers(model):
    return [module for module in model.modules() if hasattr(module, "e_score_correction_bias")]


def biases(model):
    return torch.stack([router.e_score_correction_bias.flatten() for router in routers(model)])


def stock_loads(stock, inputs):
    """[routers, experts], of the real tokens."""
    real, loads = inputs["attention_mask"].flatten() == 1, []
    for name, gate in stock.named_modules():
        if name.endswith("mlp.gate") and not hasattr(gate, "tid2eid"):
            gate.register_forward_hook(lambda _, __, out: loads.append(out[2][real].flatten().bincount(minlength=8)))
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


@pytest.mark.parametrize("kind", _OTHER_LAYOUTS)
def test_a_bias_that_is_not_in_the_gate(kind):
    model, inputs = stock_model(kind), padded()
    balancer = LoadBalancer(model)
    model(**inputs)
    assert_steps_by(balancer, model, stock_loads(stock_model(kind), inputs))


@pytest.mark.parametrize("part", [lambda model: model.model.layers, lambda model: nn.ModuleDict({"policy": model})])
def test_a_list_of_layers_or_a_wrapper(part):
    (stock, model), inputs = pair("deepseek_v3"), padded(spans=[(0, 20)] * 2)
    balancer = LoadBalancer(part(model))
    model(**inputs)
    assert_steps_by(balancer, model, stock_loads(stock, inputs))


def test_a_bare_block_counts_once_under_a_checkpoint():
    block = pair("deepseek_v3")[1].model.layers[1].mlp
    hidden_states = torch.randn(2, 9, 32, requires_grad=True)
    loads = block.gate(hidden_states)[2].flatten().bincount(minlength=8)[None].float()
    balancer = LoadBalancer(block)
    block(hidden_states[:1])
    checkpoint(block, hidden_states[1:], use_reentrant=False).sum().backward()
    assert_steps_by(balancer, block, loads)


def test_calls_without_gradients_do_not_count_beside_calls_with():
    (stock, model), inputs = pair("deepseek_v3"), padded()
    balancer = LoadBalancer(model)
    with torch.inference_mode():
        model.generate(batch()["input_ids"], max_new_tokens=2)
    model(**inputs)
    assert_steps_by(balancer, model, stock_loads(stock, inputs))


def test_each_thread_counts_with_its_own_mask():
    (stock, model), inputs = pair("deepseek_v3"), padded()
    balancer, all_have_begun = LoadBalancer(model), threading.Barrier(4, timeout=60)

    def wait(*_):
        all_have_begun.wait()

    model.model.embed_tokens.register_forward_hook(wait)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda row: model(**{name: rows[row, None] for name, rows in inputs.items()}), range(4)))
    assert_steps_by(balancer, model, stock_loads(stock, inputs))


@repeats("a compiled balancer, and checkpoints in eager code")
def test_compiled_in_one_graph_with_checkpoints():
    (stock, model), inputs = pair("glm4_moe"), padded()
    balancer = LoadBalancer(model)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.compile(fullgraph=True, backend="aot_eager")
    model(**inputs, use_cache=False).loss.backward()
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


def test_a_cast_rounds_nothing_that_is_saved_or_loaded():
    model, resumed = stock_model("deepseek_v3"), stock_model("deepseek_v3")
    balancer, _ = LoadBalancer(model), LoadBalancer(resumed)
    model(**batch())
    balancer.step()
    learned = biases(model)
    resumed.bfloat16().load_state_dict(model.bfloat16().state_dict())
    assert torch.equal(biases(resumed), learned)


def test_copies_count_apart_and_removal_leaves_a_stock_model():
    model = stock_model("deepseek_v3")
    balancer = LoadBalancer(model)
    for twin in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        twin(**batch())
    assert balancer.step() == 0
    balancer.remove()
    assert b"hmops" not in pickle.dumps(model)


def test_an_earlier_releases_balancer_that_was_pickled_with_its_model_goes_on():
    model, inputs = stock_model("deepseek_v3"), padded()
    earlier, counter = object.__new__(_balancer.LoadBalancer), _balancer._Counter()
    vars(earlier).update(rate=0.01, group=None, imbalance=None, _counters=[counter])
    model.model.register_forward_pre_hook(counter._begin, with_kwargs=True)
    model, balancer = pickle.loads(pickle.dumps((model, earlier)))
    model(**inputs)
    balancer.step()
    model(**inputs)
    assert_steps_by(balancer, model, stock_loads(stock_model("deepseek_v3"), inputs))


def test_refusals():
    with pytest.raises(ValueError, match="no router with an e_score_correction_bias"):
        LoadBalancer(pair("deepseek_v2")[1])
    with pytest.raises(ValueError, match="rate is -1"):
        LoadBalancer(pair("deepseek_v3")[1], rate=-1)
