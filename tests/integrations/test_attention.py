"""The patched attention: padding, packed documents, caches, its two latent forms, and what it leaves to stock."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from hmops.core.dispatch import choice
from hmops.integrations.transformers import patch
from tests.integrations.test_patch import assert_same_step, hmops_calls
from tests.integrations.tiny import batch
from tests.integrations.zoo import SPARSE, padded, pair

WIDE_LATENT = {"kv_lora_rank": 64}  # whose absorbed form pays only from 54 tokens on
LENGTHS = [7, 1, 9, 3]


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


def packing(marks, lengths):
    if marks == "cu_seq_lens_q":
        return {"cu_seq_lens_q": torch.tensor([0, *lengths]).cumsum(0).int()}
    return {"position_ids": torch.cat([torch.arange(length) for length in lengths])[None]}


@pytest.mark.parametrize("marks", ["position_ids", "cu_seq_lens_q"])
@pytest.mark.parametrize(
    ("kind", "changes"), [("deepseek_v4", {}), ("glm_moe_dsa", {}), ("hy_v4", WIDE_LATENT)], ids=["v4", "glm", "hy"]
)
def test_packed_documents_equal_each_alone(kind, changes, marks):
    (stock, patched), tokens = pair(kind, **changes), batch(1, sum(LENGTHS))["input_ids"]
    outputs = patched(tokens, **packing(marks, LENGTHS))
    expected = torch.cat([stock(document).logits for document in tokens.split(LENGTHS, 1)], 1)
    assert_close(outputs.logits, expected)
    assert outputs.cache is None
    seed = torch.randn_like(expected)
    gradients = [
        torch.autograd.grad(logits, list(model.parameters()), seed, materialize_grads=True)
        for logits, model in ((outputs.logits, patched), (expected, stock))
    ]
    assert_close(*gradients, rtol=1e-4, atol=1e-4)


def test_pooled_documents_equal_stock():
    """GLM-5-Next's linear attention reads across documents, so there is no document alone to compare with."""
    assert_same_step(*reversed(pair("glm5_next")), **batch(1, 20), **packing("cu_seq_lens_q", LENGTHS), use_cache=False)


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
def test_positions_with_a_gap_are_one_document(kind):
    positions = torch.arange(12) + 5 * (torch.arange(12) > 6)
    assert_same_step(*reversed(pair(kind)), **batch(), position_ids=positions[None])


@pytest.mark.parametrize("kind", SPARSE)
def test_the_default_cache_can_be_continued(kind):
    inputs = padded(16, [(0, 16), (2, 16)])
    tokens, mask = inputs["input_ids"], inputs["attention_mask"]

    def continued(model):
        cache = model(tokens[:, :11], attention_mask=mask[:, :11]).cache
        return model(tokens[:, 11:], attention_mask=mask, cache=cache).logits

    assert_close(*map(continued, pair(kind)))


class LargestArray(TorchDispatchMode):
    """The most elements of any tensor that an operator returns. What a kernel needs inside is its own tests' matter."""

    size = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        self.size = max([self.size, *(leaf.numel() for leaf in tree_leaves(result) if isinstance(leaf, torch.Tensor))])
        return result


@pytest.mark.parametrize(
    ("kind", "stage", "layout"),
    [("deepseek_v4", "dense", "padded"), ("deepseek_v4", None, "packed"), ("deepseek_v32", "sparse", "padded")],
)
def test_no_array_grows_faster_than_the_length(kind, stage, layout):
    model = patch(pair(kind, index_n_heads=2)[1], indexer_loss=stage)

    def largest(length):
        inputs = padded(length, [(3, length - 5)])
        if layout == "packed":
            inputs = batch(1, length) | packing("position_ids", [9, length - 9])
        with LargestArray() as arrays:
            model(**inputs).loss.backward()
        return arrays.size

    assert largest(1024) <= 2 * largest(512) < 512 * 512


def with_a_hole():
    inputs = padded()
    inputs["attention_mask"][0, 4:6] = 0
    return inputs


@pytest.mark.parametrize(
    ("changes", "inputs", "reason"),
    [
        ({"attention_dropout": 0.5}, batch, "attention_dropout"),
        ({}, lambda: batch() | {"output_attentions": True}, "output_attentions"),
        ({}, with_a_hole, "padding between real tokens"),
    ],
    ids=["dropout", "weights", "hole"],
)
@pytest.mark.parametrize("kind", ["deepseek_v4", "hy_v4"])
def test_what_the_ops_cannot_serve_runs_the_stock_code(kind, changes, inputs, reason, monkeypatch):
    monkeypatch.setattr(choice, "_warned", set())
    (stock, patched), inputs = pair(kind, **changes), inputs()
    torch.manual_seed(1)
    expected = stock(**inputs)
    torch.manual_seed(1)
    with pytest.warns(UserWarning, match=f"transformers' own attention because .*{reason}"):
        actual = patched(**inputs)
    assert_close((actual.logits, actual.attentions), (expected.logits, expected.attentions))
    with pytest.raises(ValueError, match=f"indexer_loss needs the sparse attention.*{reason}"):
        patch(patched, indexer_loss="sparse")(**inputs)


def test_the_indexer_loss_refuses_a_filled_cache():
    model, inputs = patch(pair("deepseek_v32")[1], indexer_loss="sparse"), batch()
    with pytest.raises(ValueError, match="because a cache is given"):
        model(**inputs, cache=model(**inputs).cache)


@pytest.mark.parametrize("kind", SPARSE)
def test_under_autocast_the_cache_has_the_stock_dtypes(kind):
    inputs = batch()

    def dtypes(model):
        with torch.autocast("cpu"):
            layers = model(**inputs).cache.layers
        return [states.dtype for layer in layers for states in getattr(layer, "compressed_states", {}).values()]

    stock, patched = pair(kind)
    assert dtypes(patched) == dtypes(stock) != []


def test_hooks_inside_the_attention_see_the_stock_values():
    inputs, seen = padded(), []
    for model in pair("deepseek_v4"):
        compressor = model.model.layers[1].self_attn.compressor
        compressor.register_forward_hook(lambda _, __, outputs: seen.append(outputs))
        model(**inputs)
    assert_close(*seen)


def test_recording_hidden_states_keeps_the_sparse_attention():
    model = pair("deepseek_v4")[1]
    assert attends_sparsely(model, **batch(), output_hidden_states=True)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
def test_lora_on_every_projection(dropout):
    """Dropout differs from token to token, so that no matrix can be absorbed."""
    config = LoraConfig(r=2, target_modules=["q_b_proj", "kv_b_proj"], init_lora_weights=False, lora_dropout=dropout)
    stock = get_peft_model(pair("deepseek_v32")[0], config)
    patched, inputs = patch(copy.deepcopy(stock)), padded()
    assert attends_sparsely(patched, **inputs) == (dropout == 0)
    assert_same_step(patched.train(dropout == 0), stock.train(dropout == 0), **inputs)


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
