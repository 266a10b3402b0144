"""Kernels that loop over vmap's samples themselves: one after another, or shared out among the threads."""

import pytest
import torch
from torch.func import grad, vmap

import hmops
from hmops.kernels.cpu.extension import native
from tests.kernels.cpu.products import isa, threads  # noqa: F401


def gate(hidden, weight):
    return hmops.mega_gate(hidden, weight, torch.zeros(9), top_k=2, routed_scaling_factor=1.5)[1]


def pre(x, phi):
    return hmops.mhc_pre(x, phi, torch.ones(3), torch.zeros(8), 2)[0]


def head(x, phi):
    return hmops.mhc_head(x, phi, torch.ones(1), torch.zeros(2), 2)


def round_trip(tokens, probs):
    permuted, rows = hmops.moe_token_permute(tokens, (probs > 0).long())
    return hmops.moe_token_unpermute(permuted.sin(), rows, probs)


# Up to 12 tokens, the projection sums in another order than that of all the samples' tokens together.
SHAPES = {gate: [(13, 20), (9, 20)], pre: [(2, 3, 20), (8, 20)], head: [(20,), (2, 20)], round_trip: [(5, 20), (5, 3)]}


@pytest.mark.parametrize("op", SHAPES)
@pytest.mark.parametrize("mapped", [(0, None), (None, 0), (0, 0)], ids=["tokens", "weights", "both"])
@pytest.mark.parametrize(("samples", "count"), [(3, 2), (9, 2), (21, 5)])
def test_gradients_equal_a_loop(op, mapped, samples, count):
    gradients = grad(lambda *args: op(*args).square().sum(), (0, 1))
    batches = [torch.randn(samples, *shape) for shape in SHAPES[op]]

    def arguments(index):
        return [batch[0 if axis is None else index] for batch, axis in zip(batches, mapped, strict=True)]

    with threads(count):
        found = vmap(gradients, mapped)(*arguments(slice(None)))
    looped = zip(*(gradients(*arguments(i)) for i in range(samples)), strict=True)
    torch.testing.assert_close(found, tuple(map(torch.stack, looped)), rtol=0, atol=0)


def test_the_last_samples_list_is_checked():
    rows = torch.arange(4).repeat(9, 1)
    rows[-1, 0] = 1
    with pytest.raises(ValueError, match="repeats or skips a row"):
        vmap(hmops.moe_token_unpermute, (None, 0))(torch.ones(4, 2), rows)


def test_a_list_that_all_samples_share_is_checked():
    with pytest.raises(ValueError, match="repeats or skips a row"):
        vmap(hmops.moe_token_unpermute, (0, None))(torch.ones(9, 4, 2), torch.tensor([0, 1, 1, 3]))


def test_a_fault_on_another_thread_reaches_the_caller():
    rows = torch.arange(4, dtype=torch.int32).repeat(9, 1)
    rows[-1, 0] = 4
    with threads(2), pytest.raises(ValueError, match="repeats or skips a row"):
        native.moe_token_unpermute(torch.ones(9, 4, 2), rows, None, torch.empty(9, 4, 2))
