"""A patched DeepSeek-V4 against the stock one."""

import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.testing._internal.two_tensor import TwoTensor
from transformers import DeepseekV4ForCausalLM
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as modeling

from hmops.core.dispatch import choice
from hmops.core.dispatch.execution import forget_plans
from hmops.integrations.transformers import patch, unpatch
from tests.integrations.tiny import VOCABULARY, batch, gradients, tiny_model
from tests.repeats import repeats


def pair(**changes):
    stock = tiny_model(**changes)
    return stock, patch(copy.deepcopy(stock))


def classes(model):
    return [type(module) for module in model.modules()]


class Marked(torch.Tensor):
    pass


def convert(module, name, change):
    setattr(module, name, nn.Parameter(change(getattr(module, name).detach()), requires_grad=False))


def hmops_calls(run):
    with torch.profiler.profile() as profile:
        run()
    return {event.key.removeprefix("hmops::"): event.count for event in profile.key_averages() if "hmops" in event.key}


def assert_same_step(patched, stock, **inputs):
    assert_close(gradients(patched, **inputs), gradients(stock, **inputs), rtol=1e-4, atol=2e-6)


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"num_experts_per_tok": 1},
        {"mlp_layer_types": ["hash_moe"] * 3},
        {"scoring_func": "sigmoid", "hc_mult": 3, "hc_sinkhorn_iters": 4, "routed_scaling_factor": 2.5},
        {"hidden_act": "gelu"},
        {"swiglu_limit": float("inf")},
        {"swiglu_limit": 0.0},
        {"swiglu_limit": -1.0},
    ],
    ids=str,
)
def test_loss_and_every_gradient(changes):
    stock, patched = pair(**changes)
    assert_same_step(patched, stock, **batch())


def test_every_part_moves():
    model = patch(tiny_model())
    with torch.no_grad():
        calls = hmops_calls(lambda: model(**batch()))
    expected = {"mega_gate": 2, "mega_gate_route": 1, "grouped_matmul": 6, "swiglu": 3, "mhc_post": 6, "mhc_head": 1}
    assert expected.items() <= calls.items()
    assert calls["mhc_pre"] == 6


@pytest.mark.parametrize("hooked_first", [False, True])
def test_recorded_outputs_and_auxiliary_loss(hooked_first):
    stock = tiny_model()
    patched = copy.deepcopy(stock)
    inputs = batch() | {"output_router_logits": True, "output_hidden_states": True}
    inputs["attention_mask"] = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    if hooked_first:
        patched(**inputs)  # transformers installs its recorders on first use
    actual, expected = patch(patched)(**inputs), stock(**inputs)
    assert len(actual.router_logits) == 2
    for name in ("router_logits", "hidden_states", "aux_loss"):
        assert_close(actual[name], expected[name])
    assert_same_step(patched, stock, **inputs)


@repeats("one step's loss and gradients")
def test_loss_curve():
    def train(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.5), []
        for tokens in text:
            losses.append(gradients(model, input_ids=tokens, labels=tokens)["loss"])
            optimizer.step()
        return torch.stack(losses)

    text = (torch.randint(VOCABULARY, (50, 2, 1)) + torch.arange(12)) % 16
    expected, actual = map(train, pair())
    assert expected[-5:].mean() < expected[0] / 2
    assert_close(actual, expected, rtol=1e-4, atol=0)


def test_generates_the_same_tokens():
    prompt = batch(length=5)["input_ids"]
    expected, actual = (model.eval().generate(prompt, max_new_tokens=12, do_sample=False) for model in pair())
    assert expected[:, 5:].unique().numel() > 4
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("mode", ["checkpoint", "cast", "autocast"])
def test_bfloat16_is_no_further_from_float32_than_stock(mode, tmp_path):
    # With every expert chosen, no rounding can change the routing and swamp the comparison.
    model, inputs = tiny_model(n_routed_experts=4, num_experts_per_tok=4, swiglu_limit=10.0), batch()
    exact = gradients(copy.deepcopy(model), **inputs)
    if mode == "checkpoint":  # which keeps some modules in float32
        model.save_pretrained(tmp_path)
        model = DeepseekV4ForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, experts_implementation="eager")
    elif mode == "cast":
        model.bfloat16()

    def error(model):
        with torch.autocast("cpu", torch.bfloat16, enabled=mode == "autocast"):
            rounded = gradients(model, **inputs)
        assert rounded.keys() == exact.keys()
        return torch.cat([(rounded[name] - exact[name]).flatten() for name in exact]).norm()

    stock_error, patched_error = error(model), error(patch(model))
    assert 0 < patched_error < 1.1 * stock_error


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    stock, patched = pair()
    patched.gradient_checkpointing_enable({"use_reentrant": reentrant})
    inputs = batch() | {"use_cache": False}
    assert_same_step(patched, stock, **inputs)
    assert hmops_calls(lambda: gradients(patched, **inputs))["mega_gate"] == 4


def test_compiles_as_one_graph():
    stock, patched = pair(num_hidden_layers=1, layer_types=["sliding_attention"], mlp_layer_types=["hash_moe"])
    patched.compile(fullgraph=True, backend="aot_eager")
    assert_same_step(patched, stock, **batch(), use_cache=False)


def test_checkpoints_are_the_stock_ones(tmp_path):
    stock, patched = pair()
    for name, model in (("stock", stock), ("patched", patched)):
        model.save_pretrained(tmp_path / name)
    files = [{path.name: path.read_bytes() for path in (tmp_path / name).iterdir()} for name in ("stock", "patched")]
    assert files[0] == files[1]
    assert_same_step(patch(DeepseekV4ForCausalLM.from_pretrained(tmp_path / "patched")), stock, **batch())


def test_undo_restores_every_bit():
    model, inputs = tiny_model(), batch()
    before, parameters, expected = classes(model), list(model.parameters()), gradients(model, **inputs)
    assert patch(patch(model)) is model
    assert classes(model) != before
    assert [cls.__name__ for cls in classes(model)] == [cls.__name__ for cls in before]
    assert classes(unpatch(unpatch(model))) == before
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert_close(gradients(model, **inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_patched_and_independent(duplicate):
    stock, patched = pair()
    twin = duplicate(patched)
    assert classes(twin) == classes(patched)
    for parameter in unpatch(patched).parameters():
        nn.init.zeros_(parameter)
    assert_same_step(twin, stock, **batch())
    assert classes(unpatch(twin)) == classes(stock)


@pytest.mark.parametrize("name", ["layers.1", "layers.1.mlp", "layers.2.self_attn", "layers.1.self_attn.compressor"])
@repeats("a whole layer, and the innermost part", lambda name: name.endswith(("mlp", "self_attn")))
def test_a_model_that_is_partly_patched_is_completed(name):
    (stock, whole), inputs = pair(), batch()
    partly, again = copy.deepcopy(stock), copy.deepcopy(whole)
    patch(partly.model.layers[1].mlp)
    unpatch(again.model.get_submodule(name))
    for model in (partly, again):
        assert classes(patch(model, strict=True)) == classes(whole)
        assert torch.equal(model(**inputs).logits, whole(**inputs).logits)


def test_threads_share_a_model():
    model, both_inside = patch(tiny_model(), indexer_loss="sparse"), threading.Barrier(2, timeout=60)
    calls = [batch(1, 12) | {"position_ids": torch.arange(12)[None] % 5}, batch(2, 9)]

    def step(inputs):
        outputs = model(**inputs)
        return outputs.indexer_loss, torch.autograd.grad(outputs.loss, list(model.parameters()))

    def meet(*_):
        both_inside.wait()

    expected = list(map(step, calls))
    for layer in model.model.layers:
        layer.mlp.register_forward_hook(meet)
    with ThreadPoolExecutor(2) as threads:
        assert_close(list(threads.map(step, calls)), expected)


def test_patches_on_meta_inside_a_wrapper_and_draws_no_random_number():
    with torch.device("meta"):
        model = nn.ModuleDict({"policy": tiny_model().model})
        state = torch.get_rng_state()
        patch(model)
    assert "hmops" in type(model.policy.hc_head).__module__
    assert torch.equal(torch.get_rng_state(), state)


def test_a_parameter_that_is_only_labelled_is_served():
    class Labelled(nn.Parameter):
        pass

    stock, model = pair()
    unpatch(model).model.hc_head.hc_fn.__class__ = Labelled
    assert_same_step(patch(model), stock, **batch())


@pytest.mark.parametrize("change", [patch, unpatch])
@pytest.mark.parametrize("model", [nn.Linear(2, 2), "deepseek"])
def test_refuses_other_models(change, model):
    with pytest.raises(TypeError, match="expected one with a DeepseekV4Model"):
        change(model)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda layer: delattr(layer, "ffn_hc"), r"DecoderLayer +stock: it holds \['attn_hc'"),
        (
            lambda layer: setattr(layer.mlp.gate, "bias", nn.Parameter(torch.ones(8))),
            r"Router +stock: it holds \['bias'",
        ),
        (lambda layer: setattr(layer.mlp.gate, "score_fn", nn.ReLU()), "scores by ReLU"),
        (lambda layer: setattr(layer.attn_hc, "hc_mult", 17), "17 streams"),
        (lambda layer: setattr(layer, "forward", layer.forward), "forward of its own"),
        (lambda layer: convert(layer.mlp.experts, "down_proj", lambda t: TwoTensor(t, t)), "down_proj is a TwoTensor"),
        (lambda layer: convert(layer.attn_hc, "fn", lambda t: t.as_subclass(Marked)), "its fn is a Marked"),
        (lambda layer: convert(layer.mlp.gate, "weight", torch.Tensor.char), "weight has dtype torch.int8"),
    ],
)
def test_an_unknown_layout_is_left_or_refused(spoil, message):
    model = tiny_model()
    spoil(model.model.layers[-1])
    before = classes(model)
    with pytest.raises(ValueError, match=message):
        patch(model, strict=True)
    assert classes(model) == before
    assert "hmops" in type(patch(model).model.layers[0].self_attn).__module__


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("HyperConnection", lambda post, comb, collapsed: (post, comb.mT, collapsed), "computed differently"),
        ("TopKRouter", lambda logits, weights, indices: (logits, weights * 1.1, indices), "computed differently"),
        ("HashRouter", lambda logits, weights, indices: (weights, indices), "a trial .* failed"),
    ],
)
def test_a_transformers_with_other_formulas_is_refused(name, change, message, monkeypatch):
    model, cls = tiny_model(), getattr(modeling, f"DeepseekV4{name}")
    before, forward = classes(model), cls.forward
    monkeypatch.setattr(cls, "forward", lambda *args: change(*forward(*args)))
    with pytest.raises(ValueError, match=f"{name} +stock: .*{message}"):
        patch(model, strict=True)
    assert classes(model) == before


def test_a_limit_of_zero_warns(monkeypatch):
    monkeypatch.setattr(choice, "_warned", set())
    forget_plans()
    with pytest.warns(UserWarning, match="limit=0, which makes every output zero"):
        patch(tiny_model(swiglu_limit=0.0))(**batch())
