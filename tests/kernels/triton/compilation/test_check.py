"""The check fails when it should. `make cuda` runs the tests that have cuda in their name."""

import json
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch

pytest.importorskip("triton")

import hmops
from hmops.kernels.triton import gate
from hmops.kernels.triton.chips import Chip
from hmops.testing._catalogue import MODEL_SIZED
from tests.kernels.triton.compilation.check import ASCEND_PYTHON, CHIPS, compile_all, fault, idleness, library_kernels
from tests.kernels.triton.compilation.record import describe, launches_of, submissions, submissions_of

ASCEND, CUDA = "Ascend910B2", "sm_90"
CASES = {record.name: record for record in MODEL_SIZED}
ROUTE, GATE, MHC = CASES["mega_gate_route-256-sigmoid"], CASES["mega_gate-256-top8"], CASES["mhc_pre-4x4096"]
needs_compiler = pytest.mark.skipif(not ASCEND_PYTHON.exists(), reason="`make ascend` installs the Ascend compiler")


def faults_of(chip, *launches, dtype=torch.bfloat16):
    reports = compile_all(dict.fromkeys(launches), chip)
    return [fault(reports[launch], chip, dtype) for launch in launches]


def planted(name, pointers, **constants):
    signature = dict(zip(("target", "source", "indices"), pointers, strict=False))
    launch = {"kernel": f"faulty.{name}", "signature": signature, "constants": {"COUNT": 64, **constants}}
    return json.dumps(launch | {"aligned": [], "options": {}})


@needs_compiler
def test_ascend_refuses_an_oversized_tile():
    chip = CHIPS[ASCEND]
    boastful = replace(chip, vector_bytes=16 * chip.vector_bytes)
    sound, oversized = faults_of(ASCEND, *(launches_of(ROUTE, torch.float32, each)[0] for each in (chip, boastful)))
    assert sound is None
    assert "ub overflow" in oversized


@needs_compiler
def test_ascend_refuses_a_tile_that_fits_only_without_double_buffering():
    chip = CHIPS[ASCEND]
    boastful = replace(chip, operand_bytes=2 * chip.operand_bytes)
    launch = launches_of(CASES["grouped_matmul-4096x2048"], torch.float32, boastful)[0]
    assert "retried" in faults_of(ASCEND, launch, dtype=torch.float32)[0]


indexed = partial(planted, pointers=("*fp32", "*fp32", "*i32"))


@needs_compiler
def test_ascend_refuses_an_atomic_that_both_vector_cores_would_run():
    launches = (indexed("add_rows", MULTIPLIES=flag) for flag in (False, True))
    alone, beside_a_product = faults_of(ASCEND, *launches, dtype=torch.float32)
    assert alone is None
    assert "both vector cores" in beside_a_product


@needs_compiler
def test_ascend_refuses_a_gather_of_elements_but_not_of_rows():
    rows, columns = (indexed("gather_rows", TRANSPOSED=transposed) for transposed in (False, True))
    of_rows, *of_elements = faults_of(ASCEND, rows, columns, indexed("gather"), indexed("scatter"))
    assert of_rows is None
    assert all("steps through a tile" in reason for reason in of_elements)


@pytest.mark.parametrize(
    ("chip", "complaint"),
    [pytest.param(ASCEND, "in float32", marks=needs_compiler), (CUDA, "with no tensor-core instruction")],
    ids=["ascend", "cuda"],
)
def test_a_widened_product_is_refused(chip, complaint):
    with mock.patch.object(gate, "terms_of", lambda matrix, activations: matrix.unsqueeze(1)):
        d_weight = launches_of(GATE, torch.bfloat16, CHIPS[chip])[-1]
    narrow, mixed = (planted("two_products", ("*fp32", "*bf16"), SECOND=second) for second in ("narrow", "wide"))
    assert faults_of(chip, narrow, mixed, d_weight) == [None, *[f"has 1 products {complaint}"] * 2]


def test_cuda_refuses_a_spill():
    chip = CHIPS[CUDA]
    boastful = replace(chip, accumulator_bytes=4 * chip.accumulator_bytes)
    sound, oversized = faults_of(CUDA, *(launches_of(GATE, torch.bfloat16, each)[0] for each in (chip, boastful)))
    assert sound is None
    assert "spills" in oversized


def test_cuda_refuses_a_large_product_with_no_wgmma():
    def gradient_of_x(chip):
        return next(launch for launch in launches_of(MHC, torch.bfloat16, chip) if "project_backward" in launch)

    sound, low = faults_of(CUDA, gradient_of_x(CHIPS[CUDA]), gradient_of_x(replace(CHIPS[CUDA], least_rows=16)))
    assert sound is None
    assert low == "has a product of 131072 terms with no wgmma"


def test_cuda_refuses_a_launch_that_leaves_cores_idle():
    def idle():
        found = submissions_of(MHC, torch.bfloat16, CHIPS[CUDA])
        return {reason for submission in found if (reason := idleness(submission, CUDA))}

    assert not idle()
    with mock.patch.object(Chip, "parts_to_fill", return_value=1):
        assert idle() == {"has 32 programs for 132 cores"}


def test_cuda_compiles_the_selection_of_one_entry():
    """Triton makes that count a constant, as its interpreter does not."""
    indexer = [torch.empty(1, 8, *shape, device="meta") for shape in ((2, 16), (1, 16), (2,))]
    kernel, _, arguments = submissions(hmops.dsa_indexer, (*indexer, None, None, 1), CHIPS[CUDA])[-1]
    assert "select_entries" in (launch := describe(kernel, arguments))
    assert faults_of(CUDA, launch) == [None]


def test_kernels_are_told_from_their_helpers():
    kernels = library_kernels()
    assert {"gate.route", "sinkhorn.sinkhorn_backward", "dsa.key_gradients"} <= kernels
    assert not {"tiles.load_tile", "grouped_matmul.product"} & kernels
