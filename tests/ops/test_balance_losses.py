import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import hmops
from hmops.testing import check_grads, check_transforms

SCORES = {
    "sigmoid": torch.sigmoid,
    "softmax": partial(F.softmax, dim=-1),
    "sqrtsoftplus": lambda z: F.softplus(z).sqrt(),
}


def routing(*tokens):
    logits = torch.randn(*tokens, 6)
    return logits, logits.topk(2).indices


def by_the_formula(logits, indices, scoring_func):
    scores, (tokens, experts) = SCORES[scoring_func](logits), logits.shape
    mean_shares = (scores / scores.sum(-1, keepdim=True)).mean(0)
    return sum(experts * (indices == e).sum() / (2 * tokens) * mean_shares[e] for e in range(experts))


@pytest.mark.parametrize("scoring_func", SCORES)
def test_values(scoring_func):
    logits, indices = routing(3, 5)
    indices[0, 0, 0] = -1
    flat = logits.flatten(0, 1), indices.flatten(0, 1)
    each = [by_the_formula(*sequence, scoring_func) for sequence in zip(logits, indices, strict=True)]
    assert_close(hmops.sequence_balance_loss(logits, indices, scoring_func=scoring_func), sum(each) / 3)
    assert_close(hmops.switch_balance_loss(*flat, scoring_func=scoring_func), by_the_formula(*flat, scoring_func))
    gate = hmops.nn.MegaGate(hidden_size=1, num_experts=6, top_k=2, scoring_func=scoring_func)
    best = logits.topk(2).indices
    expected = hmops.sequence_balance_loss(logits, best, scoring_func=scoring_func)
    assert_close(gate.balance_loss(flat[0], sequence_length=5), expected)
    assert_close(gate.balance_loss(flat[0]), by_the_formula(flat[0], best.flatten(0, 1), scoring_func))


def test_even_routing_gives_one_and_the_loss_is_wide():
    logits = torch.zeros(3, 6, dtype=torch.bfloat16)
    assert_close(hmops.switch_balance_loss(logits, torch.arange(6).view(3, 2)), torch.tensor(1.0))
    assert_close(hmops.router_z_loss(logits), torch.tensor(math.log(6) ** 2))


def test_padding_counts_for_nothing_even_if_it_holds_nan():
    (logits, indices), mask = routing(3, 5), torch.arange(5) < torch.tensor([[5], [0], [2]])
    each = [by_the_formula(logits[b, :n], indices[b, :n], "sqrtsoftplus") for b, n in ((0, 5), (2, 2))]
    logits[~mask], indices[~mask] = torch.nan, 99
    losses = (
        hmops.sequence_balance_loss(logits.requires_grad_(), indices, mask=mask),
        hmops.router_z_loss(logits, mask=mask),
    )
    assert_close(losses, (sum(each) / 2, logits[mask].logsumexp(-1).square().mean()))
    (gradient,) = torch.autograd.grad(sum(losses), logits)
    assert gradient[mask].all()
    assert not gradient[~mask].any()


def test_no_tokens_give_zero():
    assert hmops.switch_balance_loss(*routing(0)) == hmops.sequence_balance_loss(*routing(0, 3)) == 0
    assert hmops.router_z_loss(torch.ones(0, 6)) == 0


def test_transforms():
    def losses(logits, indices, mask):
        return hmops.sequence_balance_loss(logits, indices, mask=mask) + hmops.router_z_loss(logits, mask=mask)

    args = *routing(2, 3), torch.tensor([[1, 1, 0], [1, 0, 1]]).bool()
    check_grads(losses, args)
    check_transforms(losses, args)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"logits": torch.ones(3, 6)}, r"logits has shape \[3, 6\], expected \[B, S, E\]"),
        ({"expert_indices": torch.ones(6, 2).long()}, "expert_indices has shape"),
        ({"expert_indices": torch.full((2, 3, 2), 6)}, "expert_indices is out of range"),
        ({"mask": torch.ones(2, 3)}, "mask has dtype"),
        ({"scoring_func": "relu"}, "scoring_func is 'relu'"),
    ],
)
def test_bad_arguments(changes, complaint):
    valid = dict(zip(("logits", "expert_indices"), routing(2, 3), strict=True))
    with pytest.raises((TypeError, ValueError), match=f"sequence_balance_loss: {complaint}"):
        hmops.sequence_balance_loss(**valid | changes)
