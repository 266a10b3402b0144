"""Packed documents equal each one run alone, or the call raises."""

import pytest
import torch
from torch.testing import assert_close
from transformers import DynamicCache, Qwen3VLMoeTextConfig, Qwen3VLMoeTextModel, StaticCache

from hmops.integrations.transformers import patch, unpatch
from tests.integrations.test_attention import WIDE_LATENT
from tests.integrations.test_experts import SIZES, other_model
from tests.integrations.test_patch import assert_same_step
from tests.integrations.tiny import batch
from tests.integrations.zoo import compiled, padded, pair, shallow

LENGTHS = [7, 1, 9, 3]
both_marks = pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens_q"])


def packing(marks, lengths):
    if marks == "cu_seq_lens_q":
        return {"cu_seq_lens_q": torch.tensor([0, *lengths]).cumsum(0).int()}
    return {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None]}


def test_rows_that_are_packed_differently_and_padded():
    (stock, patched), inputs = pair("deepseek_v4"), padded(16, [(2, 16), (0, 13)])
    documents = [(0, 2, 9), (0, 9, 16), (1, 0, 5), (1, 5, 6), (1, 6, 13)]
    positions = torch.zeros(2, 16, dtype=torch.long)
    for row, start, stop in documents:
        positions[row, start:stop] = torch.arange(stop - start)
    logits = patched(**inputs, position_ids=positions).logits
    for row, start, stop in documents:
        assert_close(logits[row, start:stop], stock(inputs["input_ids"][row, None, start:stop]).logits[0])


@pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v32"])
def test_offsets_mark_documents_whose_positions_run_on(kind):
    model, tokens = pair(kind)[1], batch(1, 20)["input_ids"]
    packed = model(tokens, position_ids=torch.arange(20)[None], cu_seq_lens_q=torch.tensor([0, 5, 20]))
    assert_close(packed.logits[:, 5:], model(tokens[:, 5:]).logits, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v32"])
def test_offsets_may_count_the_real_tokens_alone(kind):
    model, inputs = pair(kind)[1], padded(12, ((0, 8), (3, 12)))
    real = inputs["attention_mask"].bool()
    found = model(**inputs, cu_seq_lens_q=torch.tensor([0, 8, 17]))
    assert_close(found.logits[real], model(**inputs).logits[real], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v32"])
def test_positions_with_a_gap_are_one_document(kind):
    positions = torch.arange(12) + 5 * (torch.arange(12) > 6)
    assert_same_step(*reversed(pair(kind)), **batch(), position_ids=positions[None])


def each_alone(stock, tokens, lengths=LENGTHS):
    return torch.cat([stock(document).logits for document in tokens.split(lengths, 1)], 1)


@both_marks
@pytest.mark.parametrize(
    ("kind", "changes"),
    [("deepseek_v4", {}), ("glm_moe_dsa", {}), ("hy_v4", WIDE_LATENT), ("glm5_next", {}), ("deepseek_v3", {})],
    ids=["v4", "glm", "hy", "linear", "dense"],
)
def test_packed_documents_equal_each_alone(kind, changes, marks):
    (stock, patched), tokens = pair(kind, **changes), batch(1, sum(LENGTHS))["input_ids"]
    outputs, expected = patched(tokens, **packing(marks, LENGTHS)), each_alone(stock, tokens)
    assert_close(outputs.logits, expected)
    assert outputs.cache is None
    cotangent = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad(logits, list(model.parameters()), cotangent, materialize_grads=True)
        for logits, model in ((outputs.logits, patched), (expected, stock))
    ]
    for found, wanted in zip(*gradients, strict=True):
        assert (found - wanted).norm() <= 1e-4 * wanted.norm()


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_a_dense_model_without_a_table_under_a_mask_of_ones(kind):
    model, tokens = other_model(kind, num_local_experts=4, sliding_window=4), batch(1, 20)["input_ids"]
    expected = each_alone(model, tokens)
    found = patch(model)(tokens, attention_mask=torch.ones_like(tokens), **packing("position_ids", LENGTHS))
    assert_close(found.logits, expected)


def with_padding_between(marks):
    """Documents of 7 and 9 tokens, with padding before, between and after them."""
    real = torch.tensor([[0] * 2 + [1] * 7 + [0] * 3 + [1] * 9 + [0] * 2]).bool()
    inputs = {"input_ids": batch(1, 23)["input_ids"], "attention_mask": real.long()} | packing(marks, [7, 9])
    if marks == "position_ids":
        inputs[marks] = torch.ones_like(real, dtype=torch.long).masked_scatter(real, inputs[marks])
    return inputs, real


@both_marks
@pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v32", "glm5_next", "glm4_moe"])
def test_padding_between_documents(kind, marks):
    (stock, patched), (inputs, real) = pair(kind), with_padding_between(marks)
    assert_close(patched(**inputs).logits[real], each_alone(stock, inputs["input_ids"][real][None], [7, 9])[0])


def test_padding_within_a_packed_document():
    (stock, patched), (inputs, _) = pair("deepseek_v4"), with_padding_between("position_ids")
    inputs["attention_mask"][0, 15:17] = 0
    second = {name: values[:, 12:21] for name, values in inputs.items()}
    assert_close(patched(**inputs).logits[:, 12:21], stock(**second).logits)


def test_a_compiled_model_with_a_hook_on_its_attention():
    (stock, model), (inputs, real) = shallow("deepseek_v4"), with_padding_between("position_ids")
    model.model.layers[0].self_attn.register_forward_hook(lambda _, __, outputs: outputs)
    fast = compiled(model, [])
    with torch.no_grad():
        outputs = fast(**inputs)
        assert_close(outputs.logits[real], each_alone(stock, inputs["input_ids"][real][None], [7, 9])[0])
        assert model(inputs["input_ids"][:, :1], cache=outputs.cache).logits.isnan().all()
        inputs["attention_mask"][0, 4] = 0
        with pytest.raises(RuntimeError, match="padding between real tokens of one document"):
            fast(**inputs)


@pytest.mark.parametrize("positions", [torch.arange(12) / 4, torch.arange(12) // 4], ids=["fractions", "coarse"])
@pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v32", "deepseek_v3"])
def test_positions_that_never_fall_are_one_document(kind, positions):
    (stock, patched), inputs = pair(kind), batch() | {"position_ids": positions[None], "use_cache": False}
    assert_close(patched(**inputs).logits, stock(**inputs, attention_mask=torch.ones(2, 12)).logits)


@pytest.mark.parametrize(
    "offsets", [[0, 12, 20], [0, 12, 24, 30], [5, 12, 24], [0, 12, 7, 24], [0, 5, 24], [0], [[0, 12, 24]], [0.0, 24.0]]
)
def test_offsets_that_do_not_fit_the_batch(offsets):
    with pytest.raises(ValueError, match="cu_seq_lens_q"):
        pair("deepseek_v32")[1](**batch(), cu_seq_lens_q=torch.tensor(offsets))


@pytest.mark.parametrize("cause", ["a cache is given", "output_attentions", "unpatched", "is not patched"])
def test_where_documents_would_mix_the_call_raises(cause):
    (stock, model), inputs = pair("deepseek_v4"), batch(1, 20) | packing("position_ids", LENGTHS)
    if cause == "a cache is given":
        inputs["cache"] = DynamicCache(config=model.config)
    elif cause == "output_attentions":
        inputs[cause] = True
    elif cause == "unpatched":
        unpatch(model.model.layers[1].self_attn.compressor.indexer)
    else:
        stock.model.layers[0].self_attn.register_buffer("unknown", torch.ones(()))
        model = patch(stock)
    with pytest.raises(ValueError, match=f"packed documents would see each other, because .*{cause}"):
        model(**inputs)


@both_marks
def test_a_model_whose_layers_are_unknown_runs_all_but_packed_documents(marks):
    sizes = {"num_experts": 4, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
    sizes |= {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "layer_types": ["linear_attention"]}
    model, inputs = other_model("qwen3_next", **sizes), batch(1, 20) | {"use_cache": False}
    expected = model(**inputs).logits
    assert_close(patch(model)(**inputs, **packing("position_ids", [20])).logits, expected)
    with pytest.raises(ValueError, match="cannot keep them apart in this model"):
        model(**inputs, **packing(marks, LENGTHS))


def test_the_text_axis_of_multimodal_positions_marks_documents():
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
    config = Qwen3VLMoeTextConfig(**SIZES, num_experts=4, moe_intermediate_size=8, rope_parameters=rope)
    model, tokens = patch(Qwen3VLMoeTextModel(config)), batch(1, 20)["input_ids"]
    positions = packing("position_ids", [7, 13])["position_ids"].expand(4, 1, 20)
    assert_close(model(tokens, position_ids=positions)[0][:, 7:], model(tokens[:, 7:])[0])


@both_marks
def test_a_mask_of_pairs_or_a_static_cache_serves_packed_documents_only_where_it_separates_them(marks):
    (stock, model), tokens = pair("deepseek_v3"), batch(1, 20)["input_ids"]
    numbers = torch.repeat_interleave(torch.tensor(LENGTHS))
    mask = {"attention_mask": (numbers == numbers[:, None]).tril()[None, None]}
    inputs = packing("position_ids", LENGTHS) | packing(marks, LENGTHS)
    assert_close(model(tokens, **inputs, **mask).logits, each_alone(stock, tokens))
    with pytest.raises(ValueError, match="packed documents would see each other"):
        pair("deepseek_v4")[1](tokens, **inputs, **mask)
    with pytest.raises(ValueError, match="packed documents would see each other"):
        model(tokens, **inputs, cache=StaticCache(model.config, 32))
