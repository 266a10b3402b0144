"""`linear_log_probs` across tiles, and its ignored tokens."""

import importlib

import pytest
import torch
import torch.nn.functional as F

import hmops
from hmops.ops.log_probs.cases import log_probs
from hmops.reference import log_probs as reference


@pytest.fixture
def small_tiles(on, monkeypatch):
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 64)
    if on.target.backend != "reference":
        products = importlib.import_module(f"hmops.kernels.{on.target.backend}.log_probs").PRODUCTS
        monkeypatch.setattr(products, "tile", (4, 8))


def call(hidden, weight, targets):
    return (hmops.linear_log_probs(hidden, weight, targets),)


def test_several_tiles_each_way(on, dtype, small_tiles):
    record = log_probs("", 6, 19, temperature=0.5)
    on.check(record.call, *record.args(dtype, tokens=9))


def test_it_is_the_negative_cross_entropy_also_for_logits_far_apart(on, small_tiles):
    hidden, weight = torch.tensor([[1.0], [-1.0], [0.0]]), 64 * torch.arange(-9.0, 10).unsqueeze(-1)
    targets = torch.tensor([17, 0, 3])
    (found,) = on.forward(call, hidden.to(on.dtype), weight.to(on.dtype), targets)
    torch.testing.assert_close(found, -F.cross_entropy(hidden @ weight.T, targets, reduction="none"))


def test_the_first_and_the_last_word(on, dtype):
    hidden, weight = torch.ones(2, 1), torch.tensor([[-1.0], [2.0], [-3.0]])
    (found,) = on.forward(call, hidden.to(dtype), weight.to(dtype), torch.tensor([0, 2]))
    torch.testing.assert_close(found, weight.flatten().log_softmax(0)[[0, 2]])


@pytest.mark.parametrize("targets", [[3, -100, 10], [-100] * 3])
def test_an_ignored_token_counts_for_nothing_even_as_nan(on, targets):
    hidden, weight, _ = log_probs("", 6, 11).args(on.dtype, tokens=3)
    targets = torch.tensor(targets)
    is_ignored = targets == -100
    hidden[is_ignored] = torch.nan
    cotangents = [torch.ones(3).masked_fill(is_ignored, torch.nan)]
    (found,), (d_hidden, d_weight) = on.vjp(call, hidden, weight, targets, cotangents=cotangents)
    assert not found[is_ignored].any()
    assert not d_hidden[is_ignored].any()
    assert d_weight.isfinite().all()
    assert bool(d_weight.any()) != bool(is_ignored.all())


def test_small_cotangents_survive_float16(on):
    if torch.float16 not in on.target.dtypes:
        pytest.skip("the target has no float16")
    hidden, weight, targets = log_probs("", 6, 11).args(torch.float16, tokens=3)
    operands = 2.0**-12 * hidden, 2.0**12 * weight, targets.clamp(min=0)
    on.check(call, *operands, cotangents=lambda outputs: [torch.full_like(outputs[0], 2.0**-22)])
