"""The patched attention: padding, its latent forms, and what it leaves to stock."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close

from hmops.core.dispatch import choice
from hmops.integrations.transformers import patch
from hmops.reference.dsa import chunks
from tests.integrations.test_patch import assert_same_step, hmops_calls
from tests.integrations.tiny import batch, gradients
from tests.integrations.zoo import SPARSE, padded, pair

WIDE_LATENT = {"kv_lora_rank": 64}  # whose absorbed form pays only from 54 tokens on


def attends_sparsely(model, **inputs):
    return "dsa_sparse_attention" in hmops_calls(lambda: model(**inputs))


@pytest.mark.parametrize("length", [1, 3])
@pytest.mark.parametrize("kind", ["deepseek_v4", "glm5_next"])
def test_a_sequence_too_short_for_an_entry(kind, length):
    inputs = batch(length=length)
    assert_close(*(model(**inputs).logits for model in pair(kind)))


@pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v32"])
def test_a_row_of_padding_alone(kind):
    inputs = padded(8, [(0, 0), (1, 8)])
    assert_same_step(*reversed(pair(kind)), **inputs)


@pytest.mark.parametrize("kind", ["deepseek_v32", "glm5_next"])
def test_padding_under_eager_attention(kind):
    """There it sees every token evenly, where under SDPA it sees none."""
    stock, patched = pair(kind)
    for model in (stock, patched):
        model.set_attn_implementation("eager")
    assert attends_sparsely(patched, **padded())
    assert_same_step(patched, stock, **padded())


@pytest.mark.parametrize("kind", ["deepseek_v32", "hy_v4"])
def test_latent_attention_is_expanded_when_short(kind):
    stock, patched = pair(kind, **WIDE_LATENT)
    assert not attends_sparsely(patched, **padded())
    assert attends_sparsely(patched, **batch(1, 64))
    assert_same_step(patched, stock, **padded())


@pytest.mark.parametrize(("kind", "stage"), [("deepseek_v4", "sparse"), ("deepseek_v32", None), ("hy_v4", "dense")])
def test_attention_dropout_that_drops_nothing_changes_nothing(kind, stage, monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ELEMENTS", 1 << 12)
    models = [patch(pair(kind, attention_dropout=rate)[1], indexer_loss=stage, strict=True) for rate in (1e-12, 0.0)]
    assert_same_step(*models, **padded())


def test_attention_dropout_drops_as_stock_does():
    """Over many copies of a row, the attention's output has stock's mean and spread."""
    tokens, moments = batch(1, 6)["input_ids"].expand(2000, -1), []
    for model in pair("deepseek_v32", num_hidden_layers=1, attention_dropout=0.3):
        attention = model.model.layers[0].self_attn
        attention.register_forward_hook(lambda _, __, outputs: moments.append(torch.std_mean(outputs[0], 0)))
        with torch.no_grad():
            model(tokens)
    (stock_spread, stock_mean), (spread, mean) = moments
    assert ((mean - stock_mean).abs() < 6 * stock_spread * (2 / len(tokens)) ** 0.5).all()
    assert_close(spread, stock_spread, rtol=0.15, atol=0)


def test_backward_drops_what_forward_dropped():
    model, inputs = pair("deepseek_v32", num_hidden_layers=1, attention_dropout=0.5)[1], batch()

    def loss(parameters):
        torch.manual_seed(1)
        return torch.func.functional_call(model, parameters, (), inputs).loss

    parameters = {name: value for name, value in model.named_parameters() if "indexer" not in name}
    recomputed = torch.autograd.grad(loss(parameters), list(parameters.values()))
    assert_close(recomputed, tuple(torch.func.grad(loss)(parameters).values()))


@pytest.mark.parametrize("kind", ["deepseek_v4", "hy_v4"])
def test_the_attention_weights_come_from_the_stock_code(kind, monkeypatch):
    monkeypatch.setattr(choice, "_warned", set())
    reason = "output_attentions"
    (stock, patched), inputs = pair(kind), batch() | {reason: True}
    expected = stock(**inputs)
    with pytest.warns(UserWarning, match=f"transformers' own attention, .* because .*{reason}"):
        actual = patched(**inputs)
    assert_close((actual.logits, actual.attentions), (expected.logits, expected.attentions))
    with pytest.raises(ValueError, match=f"indexer_loss needs the sparse attention.*{reason}"):
        patch(patched, indexer_loss="sparse")(**inputs)
    with pytest.raises(ValueError, match=f"strict=True, but .*{reason}"):
        patch(patched, strict=True)(**inputs)


def test_the_indexer_loss_refuses_a_filled_cache():
    model, inputs = patch(pair("deepseek_v32")[1], indexer_loss="sparse"), batch()
    with pytest.raises(ValueError, match="because a cache is given"):
        model(**inputs, cache=model(**inputs).cache)


def test_recording_hidden_states_keeps_the_sparse_attention():
    model = pair("deepseek_v4")[1]
    assert attends_sparsely(model, **batch(), output_hidden_states=True)


@pytest.mark.parametrize(
    ("kind", "changes"), [*((kind, {}) for kind in SPARSE), ("hy_v4", WIDE_LATENT)], ids=[*SPARSE, "masked"]
)
def test_padding_within_a_sequence(kind, changes):
    (stock, patched), inputs = pair(kind, **changes), padded()
    inputs["attention_mask"][:2, 5:8] = 0
    assert "dsa_indexer" in hmops_calls(lambda: patched(**inputs))
    assert_same_step(patched, stock, **inputs)


@pytest.mark.parametrize("options", [{}, {"lora_dropout": 0.5}, {"use_dora": True}], ids=str)
def test_lora_on_the_expanding_projection(options):
    config = LoraConfig(r=2, target_modules=["q_b_proj", "kv_b_proj"], init_lora_weights=False, **options)
    stock = get_peft_model(pair("deepseek_v32")[0], config).train()
    patched, inputs, steps = patch(copy.deepcopy(stock)), padded(), []
    assert attends_sparsely(patched, **inputs)
    for model in (patched, stock):
        torch.manual_seed(1)  # for the same dropout
        steps.append(gradients(model, **inputs))
    assert_close(*steps, rtol=1e-4, atol=2e-6)
    with stock.disable_adapter(), patched.disable_adapter():
        assert_close(patched(**inputs).logits, stock(**inputs).logits)


@pytest.mark.parametrize(
    ("kind", "implementation"), [("deepseek_v32", "sdpa"), ("glm5_next", "eager"), ("hy_v4", None)]
)
def test_a_hook_may_change_the_expanded_keys(kind, implementation):
    stock, patched = pair(kind)
    for model in (stock, patched):
        if implementation:
            model.set_attn_implementation(implementation)
        for name, module in model.named_modules():
            if name.endswith("kv_b_proj"):
                module.register_forward_hook(lambda _, __, output: output.tanh())
    assert_same_step(patched, stock, **padded())


@pytest.mark.parametrize(("kind", "stage"), [("deepseek_v32", "sparse"), ("hy_v4", "dense"), ("glm5_next", "sparse")])
def test_the_indexers_learn_from_keys_that_are_not_absorbed(kind, stage):
    """A hook that doubles `kv_b_proj`'s output is a weight of twice the size."""
    hooked, doubled = (patch(pair(kind)[1], indexer_loss=stage) for _ in range(2))
    for name, module in hooked.named_modules():
        if name.endswith("kv_b_proj"):
            module.register_forward_hook(lambda _, __, output: 2 * output)
            doubled.get_submodule(name).weight.data *= 2
            doubled.get_submodule(name).weight.register_hook(lambda gradient: 2 * gradient)
    assert_same_step(hooked, doubled, **padded())


def test_a_mask_that_a_hook_sets_is_refused():
    model, mask = pair("deepseek_v32")[1], {"attention_mask": torch.ones(2, 1, 12, 12)}
    attention = model.model.layers[0].self_attn
    attention.register_forward_pre_hook(lambda _, args, kwargs: (args, kwargs | mask), with_kwargs=True)
    with pytest.raises(ValueError, match="give the mask to the model"):
        model(**batch())
