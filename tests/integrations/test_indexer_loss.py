"""Training the indexers through `patch`."""

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.testing import assert_close
from torch.utils._pytree import tree_map
from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32
from transformers.models.glm5_next import modeling_glm5_next as glm5

from hmops.integrations.transformers import patch, unpatch
from tests.integrations.tiny import batch, gradients
from tests.integrations.zoo import SPARSE, padded, pair

both_stages = pytest.mark.parametrize("stage", ["dense", "sparse"])
two_kinds = pytest.mark.parametrize("kind", ["deepseek_v4", "glm_moe_dsa"])


def learner(kind, stage="sparse", **options):
    return patch(pair(kind)[1], indexer_loss=stage, **options)


def masked(inputs):
    return inputs | {"labels": inputs["labels"].masked_fill(inputs["attention_mask"] == 0, -100)}


@both_stages
@pytest.mark.parametrize(
    ("kind", "modeling", "selector"),
    [
        ("deepseek_v4", v4, "select_compression_indices"),
        ("deepseek_v32", v32, "select_indexer_tokens"),
        ("glm5_next", glm5, "select_compression_indices"),
    ],
    ids=["v4", "v32", "glm5_next"],
)
def test_it_is_the_divergence_from_the_stock_attention_to_the_stock_scores(
    kind, modeling, selector, stage, monkeypatch
):
    model, inputs, scores = learner(kind, stage), batch(length=12), []
    stock = pair(kind, **{"index_topk": 12} if stage == "dense" else {})[0]
    stock.set_attn_implementation("eager")
    select = getattr(modeling, selector)
    monkeypatch.setattr(modeling, selector, lambda s, *args, **kwargs: scores.append(s) or select(s, *args, **kwargs))
    outputs = stock(**inputs, output_attentions=True)

    shares = [weights.mean(1) for weights in outputs.attentions]
    if kind == "deepseek_v4":  # whose second layer has the indexer, and puts its entries after the tokens
        shares = [shares[1][..., 12:]]
    if kind == "glm5_next":  # whose tokens take their pool's score, once it is complete
        shares = [shares[0] * (torch.arange(12) // 2 < torch.arange(1, 13)[:, None] // 2)]
        scores = [scores[0].repeat_interleave(2, -1)]
    expected = 0
    for share, score in zip(shares, scores, strict=True):
        teacher = (share / share.sum(-1, keepdim=True)).nan_to_num()
        student = score.masked_fill(share == 0, -1e30).log_softmax(-1)
        expected += (torch.xlogy(teacher, teacher) - teacher * student).sum() / 24

    actual = model(**inputs)
    assert_close(actual.logits, outputs.logits)
    assert_close(actual.indexer_loss, expected)


@pytest.mark.parametrize("kind", SPARSE)
def test_it_joins_the_loss_and_moves_the_indexers_alone(kind):
    model, inputs = learner(kind, indexer_loss_weight=0.5), padded()
    expected, outputs = gradients(pair(kind)[0], **inputs), model(**inputs)
    expected["loss"] += 0.5 * outputs.indexer_loss.detach()
    indexers = {name: parameter for name, parameter in model.named_parameters() if "indexer" in name}
    assert not indexers.keys() & expected.keys()
    expected |= zip(indexers, torch.autograd.grad(0.5 * outputs.indexer_loss, list(indexers.values())), strict=True)
    assert_close(gradients(model, **inputs), expected, rtol=1e-4, atol=2e-6)
    assert all(expected[name].any() for name in indexers)


@pytest.mark.parametrize("kind", SPARSE)
def test_it_falls_in_both_stages(kind):
    model, inputs = pair(kind)[1], padded()
    optimizer = torch.optim.Adam([p for name, p in model.named_parameters() if "indexer" in name], lr=0.01)
    for stage in ("dense", "sparse"):
        patch(model, indexer_loss=stage)
        losses = []
        for _ in range(5):
            optimizer.zero_grad()
            losses.append(model(**inputs).indexer_loss)
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < 0.9 * losses[0], stage


@both_stages
@two_kinds
def test_it_is_a_mean_over_real_tokens(kind, stage):
    model, inputs = learner(kind, stage), padded()
    rows = [tokens[mask == 1] for tokens, mask in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
    expected = sum(len(row) * model(row[None]).indexer_loss for row in rows) / sum(map(len, rows))
    assert_close(model(**inputs).indexer_loss, expected)
    positions = torch.cat([torch.arange(len(row)) for row in rows])
    assert_close(model(torch.cat(rows)[None], position_ids=positions[None]).indexer_loss, expected)


@pytest.mark.parametrize("reentrant", [False, True])
@two_kinds
def test_it_survives_checkpointing(kind, reentrant):
    model, inputs = learner(kind), padded()
    expected = gradients(model, **inputs)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_close(gradients(model, **inputs), expected)


def test_the_stage_changes_inside_checkpoint_wrappers():
    model, inputs = learner("deepseek_v4", "dense"), padded() | {"use_cache": False}
    model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    actual, expected = (gradients(m, **inputs) for m in (patch(model, indexer_loss="sparse"), learner("deepseek_v4")))
    assert_close(list(actual.values()), list(expected.values()))


def test_accumulation_does_not_change_its_weight():
    model, inputs = learner("deepseek_v4"), masked(padded())
    count = {"num_items_in_batch": (inputs["labels"][:, 1:] != -100).sum()}
    parts = [
        gradients(model, **{name: rows[part] for name, rows in inputs.items()}, **count) for part in ([0], [1, 2, 3])
    ]
    assert_close(tree_map(torch.add, *parts), gradients(model, **inputs, **count))
    whole = batch(2, 12)
    assert_close(model(**whole, num_items_in_batch=22).loss, model(**whole).loss)


def test_the_outputs_can_be_rebuilt_or_be_a_tuple():
    model, inputs = learner("deepseek_v4"), batch() | {"use_cache": False, "output_hidden_states": True}
    outputs = model(**inputs)
    assert_close(tree_map(torch.detach, outputs).indexer_loss, outputs.indexer_loss)
    assert_close(model(**inputs, return_dict=False), outputs.to_tuple())
    assert_close(outputs.hidden_states, pair("deepseek_v4")[0](**inputs).hidden_states)


def test_a_model_without_a_head_reports_it():
    inputs = batch()["input_ids"]
    decoder = patch(pair("deepseek_v32")[0].model, indexer_loss="sparse")
    assert_close(decoder(inputs).indexer_loss, learner("deepseek_v32")(inputs).indexer_loss)


def test_the_warm_up_leaves_generation_sparse():
    stock, prompt = pair("deepseek_v32")[0], batch()["input_ids"]
    expected, actual = (m.eval().generate(prompt, max_new_tokens=4) for m in (stock, learner("deepseek_v32", "dense")))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("undo", [patch, unpatch])
def test_it_can_be_turned_off(undo):
    model = learner("deepseek_v4")
    model.forward = model.forward  # as accelerate keeps it, under mixed precision
    assert "indexer_loss" not in undo(model)(**batch())
    assert type(model) is v4.DeepseekV4ForCausalLM


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        ("deepseek_v3", {"indexer_loss": "dense"}, "no indexer that passed"),
        ("deepseek_v4", {"indexer_loss": True}, "expected 'dense', 'sparse' or None"),
        ("deepseek_v4", {"indexer_loss": "dense", "indexer_loss_weight": -1}, "indexer_loss_weight is -1"),
    ],
)
def test_refusals(kind, options, message):
    model = pair(kind)[0]
    with pytest.raises(ValueError, match=message):
        patch(model, **options)
    assert not any("hmops" in type(module).__module__ for module in model.modules())


@two_kinds
def test_a_reentrant_wrapper_around_each_layer_changes_no_gradient(kind):
    model, inputs = learner(kind), batch() | {"use_cache": False}
    expected = list(gradients(model, **inputs).values())
    wrapped = [checkpoint_wrapper(layer, CheckpointImpl.REENTRANT) for layer in model.model.layers]
    model.model.layers = torch.nn.ModuleList(wrapped)
    assert_close(list(gradients(model, **inputs).values()), expected)


def test_a_hook_that_drops_a_layers_term_is_refused():
    model = learner("deepseek_v4")
    model.model.layers[1].register_forward_hook(lambda layer, args, outputs: outputs[0])
    with pytest.raises(TypeError, match="ends in its KL term"):
        model(**batch())
