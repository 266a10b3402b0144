"""What is launched, and what happens with lists that the host has not checked."""

import itertools
import json
import os
import subprocess
import sys
from collections import namedtuple

import pytest
import torch

pytest.importorskip("triton")

import hmops
from hmops.kernels import triton as backend
from hmops.kernels.interface import Spec
from hmops.kernels.triton.launch import name_of
from hmops.ops.gate.cases import gate
from hmops.reference import grouped_matmul
from hmops.reference.dsa import dense_chunked
from hmops.testing._catalogue import MODEL_SIZED, RECORDS
from tests.backends.records import each_of
from tests.kernels.triton.compilation.check import CHIPS, ROOT, library_kernels
from tests.kernels.triton.compilation.record import launches_of, on_every_path
from tests.kernels.triton.targets import TARGETS

each_target = pytest.mark.parametrize("target", TARGETS, ids=lambda target: target.id)


def launched(record, tokens):
    return [
        json.loads(launch)["kernel"] for launch in launches_of(record, torch.bfloat16, CHIPS["Ascend910B2"], tokens)
    ]


def test_route_and_route_grad_are_one_launch_each():
    assert launched(gate("route", None, 384, 6, vision=True), 100_000) == ["gate.route", "gate.route_backward"]


def test_the_cases_reach_every_kernel_with_no_host_sync():
    """Meta tensors have no values, so reading one on the host would raise."""
    calls = itertools.product(RECORDS, (CHIPS["Ascend910B2"], CHIPS["sm_90"]))
    found = (found for record, chip in calls for found in on_every_path(record, torch.bfloat16, chip, 7))
    assert {name_of(submission.kernel) for submission in found} == library_kernels()


@pytest.mark.parametrize("chip", ["Ascend910B2", "sm_90"])
@each_of((*RECORDS, *MODEL_SIZED))
def test_no_token_count_compiles_a_new_kernel(record, chip):
    """Where the count is also an operand's row stride, Triton tells 1, multiples of 16 and the rest apart."""

    def binaries(count):
        return set(launches_of(record, torch.bfloat16, CHIPS[chip], count))

    is_a_stride = any(arg.ndim > 1 and arg.shape[-1] == 4099 for arg in record.args(device="meta", tokens=4099))
    for counts in ([16, 4096], [2, 17, 4097]) if is_a_stride else [[1, 16, 17, 4096]]:
        first, *others = filter(None, map(binaries, counts))  # too few tokens to fill a group launch nothing
        assert others == [first] * len(others)


def test_every_primitive_has_a_kernel():
    """A tangent may run on its rule."""
    built_in = [primitive for primitive in hmops.core.primitive.registry.values() if primitive.is_built_in]
    assert {p.name for p in built_in if not p.is_tangent} <= set(backend.kernels()) <= {p.name for p in built_in}


def run_unchecked(on, name, outputs, **call):
    """The kernel alone, as on an accelerator, writing between guards."""
    padded = {key: torch.full((3, *shape), 7.0, device=on.target.device) for key, shape in outputs.items()}
    out = namedtuple("Outputs", padded)(*(full[1] for full in padded.values()))
    call = on.place(call)
    specs = {key: Spec(v.shape, v.dtype, v.device) if isinstance(v, torch.Tensor) else v for key, v in call.items()}
    kernel = next(each for each in backend.kernels()[name] if not (each.declines and each.declines(**specs)))
    kernel.run(out=out, **call)
    assert all((full[::2] == 7).all() for full in padded.values())
    return [full[1].cpu() for full in padded.values()]


@each_target
@pytest.mark.parametrize("group_list_type", [0, 1])
@pytest.mark.parametrize("entries", [[5, 2, 99], [-4, 3, -(2**63)], [2, 2**63 - 1, 2**63 - 1]])
def test_bad_group_lists_are_clamped(on, entries, group_list_type):
    draw, groups = on.draw(), {"group_list": torch.tensor(entries), "group_list_type": group_list_type}
    call = {"x": draw(9, 4), "weight": draw(3, 4, 5), "bias": None, **groups}
    (y,) = run_unchecked(on, "grouped_matmul", {"y": (9, 5)}, **call)
    torch.testing.assert_close(y, grouped_matmul.grouped_matmul(**call))
    call = {"x": draw(4, 9), "weight": draw(9, 5), **groups}
    (y,) = run_unchecked(on, "grouped_matmul_outer", {"y": (3, 4, 5)}, **call)
    torch.testing.assert_close(y, grouped_matmul.grouped_matmul_outer(**call))


@each_target
def test_bad_lengths_are_clamped(on):
    draw = on.draw()
    call = {"index_query": draw(1, 9, 2, 4), "index_key": draw(1, 8, 1, 4), "head_weights": draw(1, 9, 2)}
    call |= {"query_lengths": torch.tensor([[4, -1, 2**40]]), "key_lengths": torch.tensor([[5, 2, 99]])}
    actual = run_unchecked(on, "dsa_dense_indexer_lse", dict.fromkeys(("maximum", "exp_sum"), (1, 1, 9)), **call)
    expected = [torch.empty(1, 1, 9), torch.empty(1, 1, 9)]
    dense_chunked.dsa_dense_indexer_lse(out=expected, **call)
    torch.testing.assert_close(actual, expected)


@each_target
@pytest.mark.parametrize("integers", [torch.int32, torch.int64])
def test_the_sort_is_exact_where_float32_is_not(on, integers):
    info = torch.iinfo(integers)
    centres = torch.tensor([2, 2**24, 2**30 + 7, info.max // 3, info.max - 100, info.max - 2], dtype=integers)
    indices = (centres[:, None] + torch.tensor([2, -2, 1, 0, -1, 1], dtype=integers)).flatten()[torch.randperm(36)]
    _, rows = on.forward(hmops.moe_token_permute, torch.ones(36, 1), indices[:, None])
    assert rows.tolist() == indices.argsort(stable=True).argsort().tolist()


@each_target
def test_bad_row_indices_are_clamped(on):
    call = {"permuted_tokens": on.draw()(3, 5), "sorted_indices": torch.tensor([99, 1, -5]), "probs": None}
    (y,) = run_unchecked(on, "moe_token_unpermute", {"y": (3, 5)}, **call)
    assert torch.equal(y, call["permuted_tokens"].flip(0))


def test_triton_is_imported_late_and_must_then_be_interpreting():
    script = """
import os, sys, torch
from hmops.kernels.triton import unavailable
assert "only under TRITON_INTERPRET=1" in unavailable(torch.device("cpu"))
assert "triton" not in sys.modules
import triton
os.environ["TRITON_INTERPRET"] = "1"
assert "before triton is imported" in unavailable(torch.device("cpu"))
"""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    subprocess.run([sys.executable, "-c", script], env=environment, cwd=ROOT, check=True)
