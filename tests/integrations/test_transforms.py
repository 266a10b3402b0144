"""torch.func and torch.compile, on whole patched models."""

import copy

import pytest
import torch
from torch.func import functional_call, grad, jvp, stack_module_state, vmap
from torch.testing import assert_close
from transformers import StaticCache

from hmops.integrations.transformers import LoadBalancer, patch
from hmops.integrations.transformers.balancer import counting
from tests.integrations.test_balancer import assert_steps_by, stock_loads
from tests.integrations.tiny import batch, gradients
from tests.integrations.zoo import compiled, padded, pair, shallow
from tests.repeats import repeats

both_models = pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v32"])


def weights_of(model):
    return {name: parameter.detach() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("layout", ["plain", "padded", "packed"])
@both_models
def test_per_sample_gradients(kind, layout):
    model = patch(pair(kind)[1], indexer_loss="sparse")
    inputs = padded(12, [(0, 12), (3, 12), (0, 7)]) if layout == "padded" else batch(3)
    if layout == "packed":
        inputs["position_ids"] = torch.arange(12) % torch.tensor([[12], [7], [5]])

    def as_a_batch(sample):
        return {name: row[None] for name, row in sample.items()}

    def loss(weights, sample):
        return functional_call(model, weights, (), as_a_batch(sample)).loss

    actual = vmap(grad(loss), (None, 0))(weights_of(model), inputs)
    for index in range(3):
        expected = gradients(model, **as_a_batch({name: rows[index] for name, rows in inputs.items()}))
        del expected["loss"]
        assert_close({name: rows[index] for name, rows in actual.items()}, expected, rtol=1e-4, atol=1e-5)


@both_models
def test_an_ensemble(kind):
    (stock, model), inputs = pair(kind), padded()
    members = [stock, copy.deepcopy(stock)]
    for parameter in members[1].parameters():
        parameter.data.add_(0.02 * torch.randn_like(parameter))
    actual = vmap(lambda *state: functional_call(model, state, (), inputs).logits)(*stack_module_state(members))
    assert_close(actual, torch.stack([member(**inputs).logits for member in members]))


@both_models
def test_a_hessian_vector_product(kind):
    (stock, model), inputs = pair(kind), padded()
    weights = weights_of(model)
    direction = {name: 0.1 * torch.randn_like(weight) for name, weight in weights.items()}
    actual = jvp(grad(lambda weights: functional_call(model, weights, (), inputs).loss), (weights,), (direction,))[1]

    parameters = dict(stock.named_parameters())
    first = torch.autograd.grad(stock(**inputs).loss, parameters, create_graph=True, materialize_grads=True)
    along = sum((first[name] * direction[name]).sum() for name in parameters)
    assert_close(actual, dict(torch.autograd.grad(along, parameters, materialize_grads=True)), rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@both_models
@repeats("each model in its other layout", lambda kind, layout: (kind == "deepseek_v4") == (layout == "packed"))
def test_one_graph_takes_every_length(kind, layout):
    model, graphs = patch(shallow(kind)[1], indexer_loss="sparse"), []
    fast = compiled(model, graphs)
    for length in (13, 22, 40):
        inputs = padded(length, [(2, length), (0, length - 4)])
        if layout == "packed":
            inputs = batch(2, length) | {"position_ids": torch.arange(length) % torch.tensor([[9], [5]])}
        actual = {name.removeprefix("_orig_mod."): value for name, value in gradients(fast, **inputs).items()}
        assert_close(actual, gradients(model, **inputs))
    assert len(graphs) == 1


@repeats("the compiled models without checkpoints")
def test_compiled_with_checkpoints():
    model, inputs = patch(shallow("deepseek_v32")[1], indexer_loss="dense"), padded() | {"use_cache": False}
    expected = gradients(model, **inputs)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model.compile(fullgraph=True, backend="aot_eager")
    assert_close(gradients(model, **inputs), expected)


@repeats("each of them in eager code")
def test_compiled_with_dropout_a_hooked_projection_and_a_static_cache():
    model, inputs = patch(shallow("deepseek_v32")[1], indexer_loss="sparse"), batch()
    expected = gradients(model, **inputs)
    attention = model.model.layers[0].self_attn
    attention.attention_dropout = 1e-12
    attention.kv_b_proj.register_forward_hook(lambda *_: None)
    fast = compiled(model, [])
    assert_close(list(gradients(fast, **inputs).values()), list(expected.values()))

    tokens, cache = inputs["input_ids"], StaticCache(model.config, max_cache_len=16)
    with torch.no_grad():
        model.eval()(tokens[:, :-1], cache=cache)
        assert_close(fast(tokens[:, -1:], cache=cache).logits, model(tokens).logits[:, -1:])


def test_compiled_with_a_balancer(monkeypatch):
    monkeypatch.setattr(counting, "_thread", counting._Thread())  # as before a process's first call
    (stock, model), inputs = shallow("deepseek_v32"), padded()
    balancer = LoadBalancer(model)
    fast = compiled(model, [])
    fast(**inputs)
    assert_steps_by(balancer, model, stock_loads(stock, inputs))
