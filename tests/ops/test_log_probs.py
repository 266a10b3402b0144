"""`linear_log_probs`: its formula, its complaints, its FLOPs, and its memory under every derivative."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import hmops
from hmops.kernels.cpu.log_probs import PRODUCTS as CPU_PRODUCTS
from hmops.ops.log_probs.cases import log_probs
from hmops.reference import log_probs as reference
from tests.ops.test_economy import flops
from tests.transforms.subject import Subject
from tests.transforms.test_second_order import PRODUCTS, TRANSPOSED, forward_mode, peak_bytes


def test_it_is_the_negative_cross_entropy():
    hidden, weight, targets = torch.randn(2, 3, 4), torch.randn(7, 4), torch.tensor([[0, 6, 2], [2, 1, 5]])
    found = hmops.linear_log_probs(hidden, weight, targets, ignore_index=2, temperature=0.5)
    assert_close(found, -F.cross_entropy(2 * weight @ hidden.mT, targets, ignore_index=2, reduction="none"))
    assert hmops.linear_log_probs(hidden[0, 0].half(), weight, targets[0, 0].int()).dtype == torch.float32


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"targets": torch.tensor([0, 7])}, "targets holds 7, expected numbers from 0 to 6, or -100"),
        ({"targets": torch.tensor([-1, 0])}, "targets holds -1"),
        ({"targets": torch.zeros(3).long()}, r"targets has shape \[3\]"),
        ({"targets": torch.zeros(2)}, "targets has dtype"),
        ({"weight": torch.ones(4, 7)}, r"weight has shape \[4, 7\]"),
        ({"weight": torch.ones(0, 4)}, "weight has no rows"),
        ({"temperature": 0}, "temperature is 0"),
        ({"temperature": torch.nan}, "temperature is nan"),
    ],
)
def test_a_bad_argument_is_named(change, complaint):
    call = {"hidden_states": torch.ones(2, 4), "weight": torch.ones(7, 4), "targets": torch.tensor([0, 1])}
    with pytest.raises((ValueError, TypeError), match=f"linear_log_probs: {complaint}"):
        hmops.linear_log_probs(**call | change)


def test_flops_leave_out_ignored_tokens_and_a_frozen_weight():
    hidden, weight, targets = torch.ones(3, 4, requires_grad=True), torch.ones(7, 4), torch.tensor([0, -100, 1])
    for products in (3, 4):
        assert flops(lambda: hmops.linear_log_probs(hidden, weight, targets).sum().backward()) == products * 2 * 56
        weight.requires_grad_()


def per_sample_gradients(op, argnums):
    gradients = torch.vmap(torch.func.grad(op.loss, argnums), (0, None, 0))
    return lambda hidden, weight, targets: gradients(hidden.view(2, -1, 4), weight, targets.view(2, -1))


@pytest.mark.parametrize("way", [per_sample_gradients, forward_mode, *PRODUCTS, *TRANSPOSED])
def test_no_derivative_holds_the_logits(way, monkeypatch):
    tokens, vocabulary = 512, 1000
    monkeypatch.setattr(reference, "CHUNK_ELEMENTS", 1 << 15)
    monkeypatch.setattr(CPU_PRODUCTS, "tile", (128, 256))
    op = Subject(log_probs("", 4, vocabulary))
    program, args = way(op, op.argnums), op.args(tokens=tokens)
    op.check(program, args, tolerance=2e-4)
    assert peak_bytes(program, args) < 4 * tokens * vocabulary
