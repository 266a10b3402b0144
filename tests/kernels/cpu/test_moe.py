"""The edges of the permutation's sorts, sums and threads. tests/backends has the ops' contract."""

import pytest
import torch

import hmops
from hmops.testing import check_backends
from tests.kernels.cpu.products import each_dtype, isa, laid_out  # noqa: F401
from tests.kernels.cpu.splitting import check_on_threads
from tests.repeats import on_one_isa


@pytest.mark.parametrize(
    "experts", [[3], [-1], [-2, -1, 0, 5], [0, 10**6], [-(2**63), 0, 2**63 - 2], [0, 2**63 - 1]], ids=str
)
def test_any_integers_are_sorted_stably(experts):
    indices = torch.tensor(experts)[torch.randint(len(experts), (3, 20))].T
    _, rows = hmops.moe_token_permute(torch.ones(20, 1), indices)
    assert torch.equal(rows.long(), indices.where(indices >= 0, 2**63 - 1).flatten().argsort(stable=True).argsort())


@each_dtype
@pytest.mark.parametrize("top_k", [1, 8, 9, 17])
def test_sums_of_few_and_many_rows_longer_than_a_chunk(dtype, top_k):
    permuted = laid_out(torch.randn(3 * top_k, 1061).to(dtype), "rows")
    args = permuted, torch.randperm(3 * top_k), torch.rand(3, top_k)
    check_backends(hmops.moe_token_unpermute, args, backends=["cpu"], variants=False)


@pytest.mark.parametrize("layout", ["rows", "transposed"])
@on_one_isa
def test_threads(layout):
    rows = laid_out(torch.randn(3 * 211, 330), layout)
    check_on_threads(hmops.moe_token_permute, rows[:211], torch.randint(9, (211, 3)))
    check_on_threads(hmops.moe_token_unpermute, rows, torch.randperm(3 * 211), torch.rand(211, 3))
    check_on_threads(hmops.swiglu, rows[:70], limit=1.5)


@pytest.mark.parametrize("order", [[0, 2], [-1, 0], [1, 1]], ids=str)
def test_backward_refuses_an_order_that_is_no_permutation(order):
    rows, order, indices = torch.ones(2, 3), torch.tensor(order).int(), torch.zeros(2, 1).long()
    with pytest.raises(ValueError, match="moe_token_permute: sorted_indices repeats or skips a row"):
        torch.ops.hmops.moe_token_permute_backward(rows, order, rows, indices, [True], backend="cpu")
    with pytest.raises(ValueError, match="moe_token_unpermute: sorted_indices repeats or skips a row"):
        torch.ops.hmops.moe_token_unpermute_backward(rows, rows, order, None, [True, False], backend="cpu")
