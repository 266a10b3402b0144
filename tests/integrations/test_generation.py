"""A continued cache runs on the ops that train, and stays one that the stock code can read."""

import pytest
import torch
from torch.testing import assert_close
from transformers import StaticCache

from hmops.integrations.transformers import patch
from tests.integrations.test_attention import WIDE_LATENT
from tests.integrations.test_patch import hmops_calls
from tests.integrations.tiny import batch
from tests.integrations.zoo import SPARSE, padded, pair
from tests.repeats import repeats


@torch.no_grad()
def in_steps(models, tokens, lengths, mask=None, cache=None):
    """The logits, with the models taking turns at one cache."""
    logits, stop = [], 0
    for turn, length in enumerate(lengths):
        start, stop = stop, stop + length
        seen = None if mask is None else mask[:, :stop]
        outputs = models[turn % len(models)](tokens[:, start:stop], attention_mask=seen, cache=cache)
        cache = outputs.cache
        logits.append(outputs.logits)
    return torch.cat(logits, 1)


@pytest.mark.parametrize("kind", SPARSE)
@repeats("V3.2, which has the same attention", lambda kind: kind in ("glm_moe_dsa", "hy_v4"))
def test_a_cache_is_continued_as_stock_continues_it(kind):
    (stock, patched), inputs = pair(kind), padded(22, [(0, 22), (2, 22), (5, 19)])
    inputs["attention_mask"][0, 8:11] = 0
    arguments = inputs["input_ids"], [3, 1, 1, 7, 1, 4, 5], inputs["attention_mask"]
    expected = in_steps([stock], *arguments)
    calls = hmops_calls(lambda: assert_close(in_steps([patched], *arguments), expected))
    assert calls["dsa_sparse_attention"] == 7 * hmops_calls(lambda: patched(**inputs))["dsa_sparse_attention"]
    assert_close(in_steps([patched, stock], *arguments), expected)


@pytest.mark.parametrize("options", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}], ids=["reordered", "cropped"])
def test_a_cache_that_generation_edits(options):
    prompt = batch(1, 5)["input_ids"].repeat(1, 3)
    expected, actual = (model.eval().generate(prompt, max_new_tokens=8, **options) for model in pair("deepseek_v4"))
    assert torch.equal(actual, expected)


@pytest.mark.parametrize("kind", SPARSE)
@repeats("V3.2, which has the same attention", lambda kind: kind in ("glm_moe_dsa", "hy_v4"))
def test_generation_with_a_static_cache_runs_on_the_ops(kind):
    (stock, patched), prompts = pair(kind), padded(4, [(0, 4), (2, 4)])
    options = {"max_new_tokens": 6, "cache_implementation": "static", "attention_mask": prompts["attention_mask"]}
    options |= {"output_logits": True, "return_dict_in_generate": True}
    models = stock, patch(patched, strict=True)
    expected, actual = (model.eval().generate(prompts["input_ids"], **options).logits for model in models)
    assert_close(actual, expected)


@pytest.mark.parametrize("kind", ["deepseek_v4", "deepseek_v32"])
@repeats("generation with a static cache", lambda kind: kind == "deepseek_v32")
def test_a_static_cache_is_continued_as_a_dynamic_one(kind):
    (stock, patched), inputs = pair(kind), padded(22, [(0, 22), (2, 22), (5, 19)])
    arguments = inputs["input_ids"], [3, 1, 7, 1, 5, 5], inputs["attention_mask"]
    expected = in_steps([stock], *arguments)
    for models in ([patch(patched, strict=True)], [patched, stock]):
        assert_close(in_steps(models, *arguments, cache=StaticCache(stock.config, max_cache_len=25)), expected)


@pytest.mark.parametrize(("kind", "changes"), [("deepseek_v4", {}), ("deepseek_v32", WIDE_LATENT)], ids=["v4", "v32"])
def test_sampled_log_probabilities_are_the_training_forwards_in_bfloat16(kind, changes):
    model, tokens = pair(kind, **changes)[1].bfloat16(), batch(2, 40)["input_ids"]
    sampled, trained = in_steps([model], tokens, [16] + [1] * 24), model(tokens).logits
    assert (sampled.float().log_softmax(-1) - trained.float().log_softmax(-1))[:, 16:].abs().mean() < 1e-3


@pytest.mark.parametrize("kind", SPARSE)
def test_under_autocast_the_cache_has_the_stock_dtypes(kind):
    inputs = batch()

    def dtypes(model):
        with torch.autocast("cpu"):
            layers = model(**inputs).cache.layers
        return [states.dtype for layer in layers for states in getattr(layer, "compressed_states", {}).values()]

    stock, patched = pair(kind)
    assert dtypes(patched) == dtypes(stock) != []
