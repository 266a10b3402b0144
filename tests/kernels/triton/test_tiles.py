"""Shapes that span several tiles and end inside one. The chip is shrunk so that small operands are enough."""

from dataclasses import replace
from unittest import mock

import pytest
import torch

import hmops
from hmops.kernels.triton import chips
from tests.kernels.triton.targets import TARGETS

TINY = {
    "vector_programs": 2,
    "matrix_programs": 3,
    "vector_bytes": 12 * 1024,
    "accumulator_bytes": 1024,
    "operand_bytes": 4096,
}
pytestmark = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.id)


def shrunk(**changes):
    real = chips.chip_of
    return mock.patch.object(chips, "chip_of", lambda device: replace(real(device), **changes))


@pytest.fixture
def tiny():
    """Matrix tiles of 16 × 16 × 16, and vector tiles of 128 or 256 elements."""
    with shrunk(**TINY):
        yield


@pytest.mark.parametrize(("experts", "scoring_func"), [(32, "sqrtsoftplus"), (33, "softmax")])
def test_gate(on, tiny, experts, scoring_func):
    draw = on.draw()
    vision = {"vision_bias": draw(experts), "image_mask": draw.integers(2, 17).bool()}
    options = {"top_k": 3, "routed_scaling_factor": 1.5, "scoring_func": scoring_func}
    on.check(hmops.mega_gate, draw(17, 18), draw(experts, 18, scale=0.3), draw(experts), **vision, **options)


@pytest.mark.parametrize("transposed", [False, True])
def test_grouped_matmul(on, tiny, transposed):
    draw = on.draw()
    x, weight = (draw(17, 70).mT, draw(5, 33, 17).mT) if transposed else (draw(70, 17), draw(5, 17, 33))
    on.check(hmops.grouped_matmul, x, weight, draw(5, 33), [16, 0, 17, 1, 15], 0, 1)


@pytest.mark.parametrize(
    ("n", "width", "tokens", "changes"), [(1, 130, 2, TINY), (2, 17, 70, {}), (5, 33, 1, TINY), (9, 3, 2, {})]
)
def test_mhc(on, n, width, tokens, changes):
    def layer(x, phi, alpha, beta, gamma):
        y, h_post, h_res, residual = hmops.mhc_pre(x, phi, alpha, beta, n, sinkhorn_iters=2, gamma=gamma)
        return hmops.mhc_post(y, residual, h_post, h_res, n)

    draw, rows = on.draw(), n * n + 2 * n
    with shrunk(**changes):
        on.check(layer, draw(tokens, n * width), draw(rows, n * width, scale=0.1), draw(3), draw(rows), draw(n * width))


def test_sinkhorn_reuses_its_history_for_each_tile(on, tiny):
    on.check(hmops.sinkhorn, on.draw()(41, 3, 3), 4)


def indexer_loss(on, queries, keys, index_width, width, **options):
    def loss(*tensors):
        return hmops.dsa_dense_indexer_kl_loss(*tensors, None, None, None, scale=0.3, **options)

    draw = on.draw()
    student = draw(queries, 2, index_width, scale=0.5), draw(keys, 1, index_width), draw(queries, 2, scale=0.3)
    on.check(loss, *(tensor.requires_grad_() for tensor in student), draw(queries, 2, width), draw(keys, 1, width))


@pytest.mark.parametrize(
    ("query_ends", "key_ends"),
    [([33], [33]), ([16, 16, 35], [32, 33, 51]), ([20, 37], [3, 37])],
    ids=["square", "more-keys", "more-queries"],
)
def test_indexer_loss_across_tiles_and_bands(on, tiny, query_ends, key_ends):
    indexer_loss(on, query_ends[-1] + 1, key_ends[-1] + 1, 5, 17, query_lengths=query_ends, key_lengths=key_ends)


def test_indexer_gradients_in_smaller_tiles_than_the_scores(on):
    with shrunk(matrix_programs=3, vector_bytes=48 * 1024):  # 32 × 32 for the scores, 16 × 16 for the gradients
        indexer_loss(on, 41, 50, 64, 4, query_lengths=[3, 41], key_lengths=[5, 50])


def test_indexer_loss_in_oblong_tiles_like_a_gpus(on):
    with shrunk(wide_depth=16, wide_area=8192):  # 32 × 16 scores, and heads in three or four parts
        indexer_loss(on, 35, 37, 50, 33, query_lengths=[35], key_lengths=[37])


def test_indexer_loss_in_tiles_that_wgmma_takes(on):
    """Scores of 64 × 16. The gradients sum over 64 keys or queries, transposed."""
    draw, lengths = on.draw(torch.bfloat16), {"query_lengths": [3, 70], "key_lengths": [5, 90]}
    student = draw(70, 1, 5, scale=0.5), draw(90, 1, 5), draw(70, 1, scale=0.3)
    with shrunk(least_rows=64, accumulator_bytes=32 * 1024):
        on.check(
            lambda *tensors: hmops.dsa_dense_indexer_kl_loss(*tensors, None, None, None, scale=0.3, **lengths),
            *(tensor.requires_grad_() for tensor in student), draw(70, 1, 4), draw(90, 1, 4),
        )  # fmt: skip


def test_moe(on, tiny):
    def layer(tokens, probs, indices):
        permuted, order = hmops.moe_token_permute(tokens, indices)
        return hmops.moe_token_unpermute(hmops.swiglu(permuted, limit=1.3), order, probs)

    draw = on.draw()
    on.check(layer, draw(3, 2 * 257), draw(3, 2), draw.integers(4, 3, 2))


def test_the_limits_are_declined_with_a_reason(on, tiny):
    def refusal(op, *args, **options):
        with hmops.backend("triton"), pytest.raises(hmops.BackendError) as error:
            op(*on.place(args), **options)
        return str(error.value)

    ones, scale = torch.ones, {"routed_scaling_factor": 1.0}
    assert "at most 128 experts, not 129" in refusal(hmops.mega_gate_route, ones(1, 129), ones(129), top_k=1, **scale)
    assert "top_k of at most 32, not 33" in refusal(hmops.mega_gate_route, ones(1, 64), ones(64), top_k=33, **scale)
    assert "n of at most 16, not 17" in refusal(hmops.sinkhorn, ones(17, 17))
    indexer = ones(1, 1, 1, 257), ones(1, 1, 1, 257), ones(1, 1, 1)
    assert "at most 256, not 257" in refusal(hmops.dsa_dense_indexer_lse, *indexer, layout="BSND")


def test_backward_has_the_limits_of_forward(on, tiny):
    """Each is chosen by itself, so a forward that fell back does not keep its backward away."""
    ones = torch.ones
    route = ones(1, 2), None, torch.tensor([[0, 1]]), ones(1, 2)
    options = ones(129), None, None, 2, 1.0, "sigmoid", True, 1, 1, 1, None
    calls = {
        torch.ops.hmops.mega_gate_route_backward: (*route, ones(1, 129), *options, [True]),
        torch.ops.hmops.mega_gate_backward: (None, *route, ones(1, 4), ones(129, 4), *options, [True, True]),
    }
    for op, args in calls.items():
        with pytest.raises(hmops.BackendError, match="at most 128 experts, not 129"):
            op(*on.place(args), backend="triton")
