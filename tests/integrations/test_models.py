"""Every model that the manual names, patched against stock."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.deepseek_v32 import modeling_deepseek_v32 as v32

from hmops.integrations.transformers import patch, patch_report, unpatch
from tests.integrations.test_patch import assert_same_step, classes, hmops_calls
from tests.integrations.tiny import batch
from tests.integrations.zoo import ALL, SPARSE, build, padded, pair

every_model = pytest.mark.parametrize("kind", ALL)


@every_model
def test_loss_and_every_gradient(kind):
    stock, patched = pair(kind)
    assert_same_step(patched, stock, **batch(length=20))
    assert_same_step(patched, stock, **padded())


@every_model
def test_every_part_moves(kind):
    model = pair(kind)[1]
    calls = " ".join(hmops_calls(lambda: model(**padded())))
    expected = ["mega_gate", "grouped_matmul", "swiglu"] + ["dsa_indexer", "dsa_sparse_attention"] * (kind in SPARSE)
    expected += ["mhc_pre"] * (kind in ("deepseek_v4", "hy_v4", "glm5_next"))
    assert [name for name in expected if name not in calls] == []


@every_model
def test_generates_the_same_tokens(kind):
    prompt = padded(11, [(0, 11), (4, 11)])
    del prompt["labels"]
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    expected, actual = (model.eval().generate(**prompt, **options) for model in pair(kind))
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(actual.logits, expected.logits)


@pytest.mark.parametrize("kind", SPARSE)
def test_a_pickle_is_patched_and_can_be_unpatched(kind):
    stock, patched = pair(kind)
    twin, inputs = pickle.loads(pickle.dumps(patched)), batch()
    assert classes(twin) == classes(patched) != classes(stock)
    assert torch.equal(twin(**inputs).logits, patched(**inputs).logits)
    assert classes(unpatch(twin)) == classes(stock)


def test_the_report_says_what_was_left_and_why():
    stock = build("deepseek_v3", num_hidden_layers=3)
    stock.model.layers[1].mlp.gate.register_buffer("temperature", torch.ones(()))
    assert "1 × DeepseekV3TopkRouter  stock: it can be patched" in patch_report(stock)
    model = patch(copy.deepcopy(stock))
    assert [" ".join(line.split()) for line in patch_report(model).splitlines()] == [
        "1 × DeepseekV3Model patched",
        "2 × DeepseekV3Experts patched",
        "1 × DeepseekV3TopkRouter stock: it holds ['e_score_correction_bias', 'temperature', 'weight'], "
        "which matches no part that hmops knows",
        "1 × DeepseekV3TopkRouter patched",
    ]
    assert_same_step(model, stock, **batch())


@pytest.mark.parametrize(
    ("owner", "name", "change", "left"),
    [
        (v32.DeepseekV32TopkRouter, "forward", lambda out: (out[0], out[1].detach(), out[2]), "TopkRouter"),
        (v32.DeepseekV32Attention, "forward", lambda out: (1.1 * out[0], out[1]), "Attention"),
        (v32, "select_topk_indices", lambda indices: indices[..., :-1], "Indexer"),
    ],
    ids=["gradient", "attention", "indexer"],
)
def test_a_part_with_another_formula_is_left(owner, name, change, left, monkeypatch):
    function = getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kwargs: change(function(*args, **kwargs)))
    stock = build("deepseek_v32")
    model = patch(copy.deepcopy(stock))
    states = {line.split()[2]: line for line in patch_report(model).splitlines()}
    assert "computed differently" in states[f"DeepseekV32{left}"]
    assert states["DeepseekV32Experts"].endswith("patched")
    assert_same_step(model, stock, **batch())


@pytest.mark.parametrize("kind", SPARSE)
def test_the_released_sizes_pass_on_the_meta_device(kind):
    config, model_class = AutoConfig.for_model(kind), type(pair(kind)[0])
    with torch.device("meta"):
        model = patch(model_class(config), indexer_loss="sparse", strict=True)
    assert all(line.endswith("  patched") for line in patch_report(model).splitlines())


def test_a_model_of_which_nothing_passes_is_refused():
    model = build("deepseek_v3")
    for module in (model.model.layers[1].mlp.gate, model.model.layers[1].mlp.experts):
        module.scale = nn.Parameter(torch.ones(()))
    with pytest.raises(ValueError, match=r"(?s)no part of the model passed.*holds \['act_fn'"):
        patch(model)


def test_a_dense_model_is_refused():
    config = AutoConfig.for_model("llama", vocab_size=8, hidden_size=8, num_hidden_layers=1, num_attention_heads=1)
    with pytest.raises(TypeError, match="routers, experts, hyper-connections or an indexer"):
        patch(AutoModelForCausalLM.from_config(config))
