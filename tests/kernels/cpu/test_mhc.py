"""The edges of mHC's blocks, chunks and threads. tests/backends has the ops' contract."""

import pytest
import torch

import hmops
from hmops.testing import check_backends
from tests.kernels.cpu.products import each_dtype, isa, laid_out  # noqa: F401
from tests.kernels.cpu.splitting import check_on_threads
from tests.repeats import on_one_isa

# Tokens, n and D: more than one block and chunk, chunks that cut streams and streams that cut vectors.
SHAPES = [(50, 1, 1061), (5, 2, 1100), (53, 4, 301), (7, 5, 203), (34, 8, 45), (3, 16, 19)]


def pre_operands(tokens, n, depth, dtype=torch.float32, branches=3):
    rows, width = sum((n, n, n * n)[:branches]), n * depth
    x = laid_out(torch.randn(tokens, width).to(dtype), "rows")
    return x, torch.randn(rows, width) / width**0.5, torch.rand(branches), torch.randn(rows), n


def post_operands(tokens, n, depth, dtype=torch.float32):
    x, residual = (laid_out(torch.randn(tokens, width).to(dtype), "rows") for width in (depth, n * depth))
    return x, residual, torch.rand(tokens, n), laid_out(torch.rand(tokens, n, n), "transposed"), n


@each_dtype
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_blocks_and_chunks(dtype, shape):
    gamma = torch.randn(shape[1] * shape[2])
    check_backends(
        hmops.mhc_pre,
        pre_operands(*shape, dtype),
        {"gamma": gamma, "sinkhorn_iters": 2},
        backends=["cpu"],
        variants=False,
    )
    check_backends(hmops.mhc_head, pre_operands(*shape, dtype, branches=1), backends=["cpu"], variants=False)
    check_backends(hmops.mhc_post, post_operands(*shape, dtype), backends=["cpu"], variants=False)


@pytest.mark.parametrize(
    "shape", [(131, 4, 70), (3, 4, 1030), (50, 4, 530)], ids=["by tokens", "by columns", "by both"]
)
@on_one_isa
def test_threads(shape):
    check_on_threads(hmops.mhc_pre, *pre_operands(*shape), 2, gamma=torch.randn(shape[1] * shape[2]))
    check_on_threads(hmops.mhc_post, *post_operands(*shape))


def test_sinkhorn_on_threads():
    check_on_threads(hmops.sinkhorn, torch.randn(203, 4, 4))


@each_dtype
@pytest.mark.parametrize("n", [1, 2, 3, 4, 5, 8, 17])
@pytest.mark.parametrize("layout", ["rows", "transposed", "scattered"])
def test_sinkhorn_moves_matrices_across_lanes(dtype, n, layout):
    check_backends(
        hmops.sinkhorn, (laid_out(torch.randn(19, n, n).to(dtype), layout), 3), backends=["cpu"], variants=False
    )


def test_sinkhorn_divides_by_a_subnormal_sum():
    logits = torch.zeros(1, 4, 4).index_fill(2, torch.tensor(1), -92.0)
    torch.testing.assert_close(hmops.sinkhorn(logits, eps=0.0), torch.full((1, 4, 4), 0.25))


def test_sinkhorn_leaves_large_matrices_to_the_reference():
    with pytest.raises(hmops.BackendError, match="needs n up to 64, not 65"):
        hmops.sinkhorn(torch.zeros(1, 65, 65))
