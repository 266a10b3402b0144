"""`patch(model, fused_loss=True)`: the stock loss and gradients, with no logits."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM

from hmops.integrations.transformers import patch, unpatch
from tests.integrations.tiny import VOCABULARY
from tests.integrations.zoo import compiled, padded, pair, shallow
from tests.repeats import repeats


def assert_same_step(model, stock, **inputs):
    found, expected = model(**inputs), stock(**inputs)
    assert found.logits is None
    assert "logits" not in found
    assert_close(found.loss, expected.loss)
    gradients = [
        torch.autograd.grad(outputs.loss, [p for p in each.parameters() if p.requires_grad], materialize_grads=True)
        for each, outputs in ((model, found), (stock, expected))
    ]
    assert_close(*gradients, rtol=1e-4, atol=1e-5)
    return found, expected


def labelled():
    inputs = padded(8, ((0, 8), (3, 8)))
    return inputs | {"labels": inputs["labels"].masked_fill(inputs["attention_mask"] == 0, -100)}


@pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v3", "hy_v4", "glm5_next"])
def test_it_gives_the_stock_loss_and_gradients(kind):
    stock, model = pair(kind)
    assert_same_step(patch(model, fused_loss=True), stock, **labelled())


@pytest.mark.parametrize(
    "options",
    [
        {"num_items_in_batch": 50},
        {"num_items_in_batch": torch.tensor(2.5), "shift_labels": torch.arange(16).view(2, 8)},
        {"ignore_index": 3, "labels": torch.arange(16).view(2, 8) % 4},
        {"output_router_logits": True},
    ],
    ids=lambda options: "-".join(options),
)
def test_it_takes_the_stock_options(options):
    stock, model = shallow("deepseek_v4")
    assert_same_step(patch(model, fused_loss=True), stock, **labelled() | options)


def test_the_indexer_loss_joins_it():
    model = patch(shallow("deepseek_v4")[1], indexer_loss="sparse")
    fused = patch(copy.deepcopy(model), indexer_loss="sparse", fused_loss=True)
    found, expected = assert_same_step(pickle.loads(pickle.dumps(fused)), model, **labelled())
    assert_close(found.indexer_loss, expected.indexer_loss)


def test_logits_come_back_without_labels_or_the_option():
    (stock, model), inputs = shallow("deepseek_v32"), labelled()
    tokens = inputs["input_ids"]
    assert_close(patch(model, fused_loss=True)(tokens).logits, stock(tokens).logits)
    assert_close(model(**inputs, return_dict=False)[0], stock(**inputs).loss)
    assert patch(model)(**inputs).logits.shape[-1] == VOCABULARY
    assert type(model.lm_head) is type(unpatch(patch(model, fused_loss=True)).lm_head) is nn.Linear


def test_it_follows_autocast_as_lm_head_would():
    (_, plain), (_, model), inputs = shallow("deepseek_v32"), shallow("deepseek_v32"), labelled()
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(patch(model, fused_loss=True)(**inputs).loss, plain(**inputs).loss, rtol=2e-3, atol=0)


@repeats("the op under torch.compile, and compiled models with the stock loss")
def test_it_compiles_as_one_graph():
    (stock, model), graphs = shallow("deepseek_v3"), []
    assert_same_step(compiled(patch(model, fused_loss=True), graphs), stock, **labelled(), use_cache=False)
    assert len(graphs) == 1


def test_peft_may_train_a_copy_of_lm_head_but_not_adapt_it():
    peft = pytest.importorskip("peft")

    def adapted(model, **options):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(init_lora_weights=False, **options))

    stock, model = shallow("deepseek_v3")
    options = {"target_modules": ["o_proj"], "modules_to_save": ["lm_head"]}
    assert_same_step(adapted(patch(model, fused_loss=True), **options), adapted(stock, **options), **labelled())
    model = adapted(patch(shallow("deepseek_v3")[1], fused_loss=True), target_modules=["lm_head"])
    with pytest.raises(ValueError, match="expected a plain Linear"):
        model(**labelled())


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: model.lm_head.register_forward_hook(lambda *_: None), "lm_head has hooks"),
        (lambda model: setattr(model, "loss_function", lambda **_: 0), "loss_function is not"),
        (lambda model: setattr(model, "lm_head", nn.Linear(32, VOCABULARY)), "with no bias"),
    ],
)
def test_what_needs_logits_is_refused_before_or_after_the_patch(change, reason):
    stock, model = shallow("deepseek_v3")
    change(stock), change(patch(model, fused_loss=True))
    with pytest.raises(ValueError, match=f"{reason}.*unchanged"):
        patch(stock, fused_loss=True)
    with pytest.raises(ValueError, match=reason):
        model(**labelled())


def test_a_resized_vocabulary_needs_only_another_patch():
    model = patch(shallow("deepseek_v3")[1], fused_loss=True)
    model.resize_token_embeddings(VOCABULARY + 1, mean_resizing=False)
    with pytest.raises(ValueError, match="again, with the same options"):
        model(**labelled())
    assert_same_step(patch(copy.deepcopy(model), fused_loss=True), unpatch(model), **labelled())


def test_a_model_that_scales_its_logits_or_has_none_is_refused():
    sizes = {"vocab_size": 8, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 1}
    scaled = AutoModelForCausalLM.from_config(AutoConfig.for_model("granitemoe", num_hidden_layers=1, **sizes))
    with pytest.raises(ValueError, match="does more than hand the logits"):
        patch(scaled, fused_loss=True)
    with pytest.raises(ValueError, match="has no lm_head"):
        patch(shallow("deepseek_v3")[1].model, fused_loss=True)
