"""The examples run, and do what they say."""

import re
import runpy
from pathlib import Path

import torch
from torch.testing import assert_close

from tests.integrations.test_balancer import biases
from tests.integrations.tiny import gradients

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_finetune_with_lora(capsys):
    model = runpy.run_path(str(EXAMPLES / "finetune_with_lora.py"))["main"]()
    printed = capsys.readouterr().out
    text, indexer = torch.tensor([[*map(float, row)] for row in re.findall(r"text loss (.*), .* (.*)", printed)]).T
    assert text[1] == text[0]
    assert text[3] < text[2] - 0.5
    assert indexer[1] < 0.75 * indexer[0]
    assert indexer[3] < indexer[2]
    assert biases(model).any()
    assert int(re.search(r"(\d+)% above", printed)[1]) < 30


def test_per_sample_gradients():
    example = runpy.run_path(str(EXAMPLES / "per_sample_gradients.py"))
    tokens = example["text"][2:3]
    expected = gradients(example["model"], input_ids=tokens, labels=tokens)
    del expected["loss"]
    assert_close({name: example["gradients"][name][2] for name in expected}, expected)
