"""The check fails when it should."""

import json
from dataclasses import replace
from functools import partial

import pytest
import torch

pytest.importorskip("triton")

from tests.kernels.triton.compilation import cases
from tests.kernels.triton.compilation.check import ASCEND_PYTHON, CHIPS, compile_all, fault, library_kernels
from tests.kernels.triton.compilation.record import record

CHIP = "Ascend910B2"
ROUTE = partial(cases.gate, tokens=4096, hidden=None, experts=256, top_k=8)
needs_compiler = pytest.mark.skipif(not ASCEND_PYTHON.exists(), reason="`make ascend` installs the Ascend compiler")


def fault_of(launch):
    return fault(compile_all([launch], CHIP)[launch], CHIP)


@needs_compiler
def test_an_oversized_tile_fails():
    chip = CHIPS[CHIP]
    assert fault_of(record(ROUTE, torch.float32, chip)[0]) is None
    boastful = replace(chip, vector_bytes=16 * chip.vector_bytes)
    assert "ub overflow" in fault_of(record(ROUTE, torch.float32, boastful)[0])


@needs_compiler
def test_a_tile_that_fits_only_without_double_buffering_fails():
    chip = CHIPS[CHIP]
    boastful = replace(chip, operand_bytes=2 * chip.operand_bytes)
    launch = record(cases.CASES["experts-4096x2048"], torch.float32, boastful)[0]
    assert "retried" in fault_of(launch)


@needs_compiler
def test_a_gather_by_index_fails():
    signature = {"target": "*fp32", "source": "*fp32", "indices": "*i32"}
    launch = {
        "kernel": "faulty.gather",
        "signature": signature,
        "constants": {"COUNT": 64},
        "aligned": [],
        "options": {},
    }
    assert "steps through a tile" in fault_of(json.dumps(launch))


def test_kernels_are_told_from_their_helpers():
    kernels = library_kernels()
    assert {"gate.route", "sinkhorn.sinkhorn_backward", "dsa.key_gradients"} <= kernels
    assert not {"tiles.load_tile", "grouped_matmul.product"} & kernels
