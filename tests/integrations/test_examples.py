"""The examples run, and do what they say."""

import re
import runpy
from pathlib import Path

import torch
from torch.testing import assert_close

from hmops.integrations.transformers import patch_report
from tests.integrations.test_balancer import biases
from tests.integrations.tiny import gradients

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_finetune_with_lora(capsys):
    runpy.run_path(str(EXAMPLES / "finetune_with_lora.py"), run_name="__main__")
    printed = capsys.readouterr().out
    text, indexer = torch.tensor([[*map(float, row)] for row in re.findall(r"text loss (.*), .* (.*)", printed)]).T
    assert text[1] == text[0]
    assert text[3] < text[2] - 0.5
    assert indexer[1] < 0.75 * indexer[0]
    assert indexer[3] < indexer[2]
    assert (text[4], indexer[4]) == (text[3], indexer[3])  # reloaded
    assert int(re.search(r"(\d+)% above", printed)[1]) < 30


def test_post_train_with_trl():
    sft, grpo = runpy.run_path(str(EXAMPLES / "post_train_with_trl.py"))["main"]()
    first, *_, last = [entry for entry in sft.state.log_history if "loss" in entry]
    assert last["loss"] < first["loss"] - 0.5
    assert last["expert_imbalance"] < first["expert_imbalance"]
    indexer = [value for name, value in sft.model.named_parameters() if "indexer" in name and "lora_B" in name]
    assert len(indexer) == 3
    assert all(value.any() for value in indexer)

    # GRPO's reference is what SFT learned, and the policy starts there.
    tokens = torch.arange(14)[None]
    assert_close(grpo.ref_model(tokens).logits, sft.model.eval()(tokens).logits, rtol=1e-4, atol=1e-4)
    assert "patched" in patch_report(grpo.ref_model)
    first, *_, last = [entry for entry in grpo.state.log_history if "kl" in entry]
    assert first["kl"] < 1e-8 < last["kl"]
    assert not torch.equal(biases(grpo.model), biases(grpo.ref_model))


def test_finetune_a_packed_checkpoint(capsys):
    runpy.run_path(str(EXAMPLES / "finetune_packed_checkpoint.py"), run_name="__main__")
    printed = capsys.readouterr().out
    before, after, reloaded = map(float, re.findall(r": loss (.*)", printed))
    assert reloaded == after < before - 0.5
    packed, decoded = map(int, re.search(r"take (\d+) bytes, and would take (\d+)", printed).groups())
    assert packed / decoded == (1 / 2 + 1 / 32) / 2


def test_per_sample_gradients():
    example = runpy.run_path(str(EXAMPLES / "per_sample_gradients.py"))
    tokens = example["text"][2:3]
    expected = gradients(example["model"], input_ids=tokens, labels=tokens)
    del expected["loss"]
    assert_close({name: example["gradients"][name][2] for name in expected}, expected)
