"""Products whose float32 operand is split into bfloat16 terms, and sums that are cut into parts."""

import math

import pytest
import torch

pytest.importorskip("triton")

import hmops
from hmops.kernels.triton import products
from tests.kernels.triton.targets import TARGETS
from tests.kernels.triton.test_tiles import TINY, indexer_loss, shrunk

pytestmark = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.id)
ROW = 1 + torch.arange(16) / 17
LARGEST = torch.finfo(torch.float32).max


def logits(on, hidden, weight):
    options = {"top_k": 1, "routed_scaling_factor": 1.0}
    return on.forward(hmops.mega_gate, hidden.bfloat16(), weight, torch.zeros(len(weight)), **options)[0]


def test_the_terms_keep_every_bit(on):
    weight = torch.randn(40, 16) * 2.0 ** torch.randint(-90, 120, (40, 16))
    weight[0, :3] = torch.tensor([LARGEST, -LARGEST, 1 + 2**-23])
    assert torch.equal(logits(on, torch.eye(16), weight), weight.mT)


def test_infinities_and_nans_come_out_as_in_float32(on):
    """1.0 has no lower terms, and rounding would give those of 0.999 the other sign."""
    nan_only_by_its_last_bit = torch.tensor([0x7F800001], dtype=torch.int32).view(torch.float32)
    values = torch.tensor([math.inf, -math.inf, math.nan, 0.0, 1.0, -0.999, 1e-20, LARGEST])
    weight, hidden = torch.cat([values, nan_only_by_its_last_bit])[:, None], values[:5, None]
    torch.testing.assert_close(logits(on, hidden, weight), hidden * weight.mT, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("weights_are_wide", [False, True])
def test_gate_in_parts(on, weights_are_wide):
    draw = on.draw(torch.bfloat16)
    operands = draw(70, 70), draw(5, 70, scale=0.2, wide=weights_are_wide), draw(5)
    with shrunk(**TINY, cores=4096):
        on.check(hmops.mega_gate, *operands, top_k=2, routed_scaling_factor=1.5)


@pytest.mark.parametrize("changes", [{"result_bytes": 256}, {"least_rows": 64}], ids=["in_halves", "transposed"])
def test_a_gpus_forms_of_a_product(on, changes):
    draw = on.draw(torch.bfloat16)
    with shrunk(**changes):
        on.check(hmops.mega_gate, draw(9, 75), draw(21, 75, scale=0.2), draw(21), top_k=2, routed_scaling_factor=1.5)


def test_mhc_in_parts(on):
    draw = on.draw(torch.bfloat16)
    parameters = draw(2, 66, scale=0.1, wide=True), draw(1, wide=True), draw(2, wide=True)
    with shrunk(cores=4096, operand_bytes=4096):
        on.check(hmops.mhc_head, draw(66, 66), *parameters, 2)


@pytest.mark.parametrize("cores", [1, 8])
def test_indexer_key_gradients_in_parts(on, cores):
    on.dtype = torch.bfloat16
    with shrunk(**TINY, cores=cores):
        indexer_loss(on, 20, 20, 32, 4, query_lengths=[20], key_lengths=[20])


def drift(total, rows):
    return float((total.cpu().double() / rows.double().sum(0) - 1).abs().max())


def test_a_bias_gradient_drifts_no_more_over_many_runs_than_over_one(on):
    def drift_over(tokens):
        rows = ROW.expand(tokens, 16)
        return drift(on.forward(hmops.grouped_matmul, torch.ones(1, tokens), rows, None, [tokens], 2), rows)

    assert drift_over(2**16) <= drift_over(2**8) + 2**-23


def test_a_bias_gradient_may_be_infinite(on):
    rows = torch.ones(600, 2).index_put((torch.tensor(0), torch.tensor(0)), torch.tensor(math.inf))
    assert on.forward(hmops.grouped_matmul, torch.ones(1, 600), rows, None, [600], 2).tolist() == [[[math.inf, 600]]]


def test_a_weight_gradient_drifts_no_more_over_many_parts_than_over_one(on):
    def drift_over(tokens):
        rows, total = ROW.expand(tokens, 16), on.place(torch.empty(1, 1, 16))
        with shrunk(cores=0):
            products.over_tokens(total, *on.place((torch.ones(1, 1, 1, tokens), rows[None, None])))
        return drift(total, rows)

    assert drift_over(2**16) <= drift_over(2**12) + 2**-22
