"""Nothing is saved or computed that no gradient needs, and FlopCounterMode sees what is."""

import subprocess
import sys

import pytest
import torch
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import hmops
from hmops.bench.measure import training_step
from hmops.core.dispatch.observers import observe
from hmops.ops.gate.workloads import gate
from hmops.ops.grouped_matmul.workloads import gmm
from hmops.ops.mhc.workloads import mhc, mhc_head
from hmops.reference import grouped_matmul as reference
from hmops.testing._catalogue import RECORDS

BY_NAME = {record.name: record for record in RECORDS}


def flops(function):
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    ("name", "trained", "unsaved"),
    [
        ("grouped_matmul", 0, [0, 2]),
        ("grouped_matmul", 1, [1, 2]),
        ("grouped_matmul", 2, [0, 1, 2]),
        ("grouped_matmul-type2", 0, [0]),
        ("mega_gate", 0, [0]),
        ("mhc_post", 1, [0, 1, 2]),
        ("moe_token_unpermute", 0, [0]),
    ],
)
def test_an_input_that_only_frozen_gradients_read_is_not_saved(name, trained, unsaved):
    record, saved = BY_NAME[name], set()
    args = record.args()
    args[trained].requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.add(t.data_ptr()) or t.detach(), lambda t: t):
        record.call(*args)
    assert [i for i in range(record.differentiable) if args[i].data_ptr() not in saved] == unsaved


def test_an_unsaved_weight_still_gets_its_gradient_in_its_own_layout():
    weight = torch.randn(2, 3, 4).mT.requires_grad_()
    (d_weight,) = torch.autograd.grad(hmops.grouped_matmul(torch.ones(5, 4), weight, None, [2, 5]).sum(), weight)
    assert d_weight.stride() == weight.stride()


@pytest.mark.parametrize("is_leaf", [True, False])
def test_asking_for_one_gradient_computes_only_that(is_leaf):
    x, weight = (torch.randn(shape, requires_grad=True) for shape in [(5, 4), (2, 4, 3)])
    x, weight = (x, weight) if is_leaf else (x + 0, weight + 0)
    y = hmops.grouped_matmul(x, weight, None, [2, 5]).sum()
    for wanted, expected in ((x, "grouped_matmul"), (weight, "grouped_matmul_outer")):
        with observe((calls := []).append):
            torch.autograd.grad(y, wanted, retain_graph=True)
        assert [call.primitive.name for call in calls] == [expected]


def test_a_backward_kernel_is_asked_for_only_that_gradient():
    args = [arg.requires_grad_(arg.is_floating_point()) for arg in BY_NAME["mega_gate"].args()]
    with observe((calls := []).append):
        BY_NAME["mega_gate"].call(*args)[1].square().sum().backward(inputs=args[1])
    assert [output is not None for output in calls[-1].outputs] == [False, True]


@pytest.mark.parametrize(
    "build",
    [lambda: gate(9, 12, 10, 3), lambda: mhc(5, 3, 7), lambda: mhc_head(2), lambda: gmm(11, 3, (5, 4))],
    ids=["gate", "mhc", "head", "gmm"],
)
def test_flops_are_those_of_plain_torch(build):
    case = build()
    assert flops(training_step(case.ours, case.inputs)) == flops(training_step(case.eager, case.inputs)) > 0


def test_flops_are_counted_when_the_counter_is_imported_first():
    """As it is by torch's compiler. Here hmops came first."""
    program = """
import torch
from torch.utils.flop_counter import FlopCounterMode, flop_registry
import hmops
from hmops.core.primitive import registry

assert [name for name, primitive in registry.items() if primitive.op.overloadpacket not in flop_registry] == []
with FlopCounterMode(display=False) as counter:
    hmops.grouped_matmul(torch.ones(5, 3, device="meta"), torch.ones(2, 3, 4, device="meta"), None, [2, 5])
assert counter.get_total_flops() == 2 * 5 * 3 * 4
"""
    subprocess.run([sys.executable, "-c", program], check=True, timeout=120)


def test_flops_of_an_expert_layer():
    record = BY_NAME["moe_experts"]
    args = record.args(tokens=7)
    forward = 2 * (7 * 2) * (6 * 10 + 5 * 6)
    assert flops(lambda: record.call(*args)) == forward
    assert flops(lambda: record.call(*(arg.to("meta") for arg in args))) == forward
    assert flops(lambda: torch.vmap(record.call)(*(torch.stack([arg] * 3) for arg in args))) == 3 * forward
    args[0].requires_grad_()
    assert flops(lambda: record.call(*args)[0].sum().backward()) == 2 * forward
    args[2].requires_grad_(), args[3].requires_grad_()
    assert flops(lambda: record.call(*args)[0].sum().backward()) == 3 * forward


def test_flops_leave_out_rows_past_the_last_group_and_count_main_grad():
    x, weight = torch.ones(9, 4), torch.ones(2, 4, 3, requires_grad=True)
    weight.main_grad = torch.zeros(2, 4, 3)
    assert flops(lambda: hmops.grouped_matmul(x, weight, None, [2, 5], gemm_fusion=True).sum().backward()) == 2 * 120


@pytest.mark.parametrize(("lengths", "pairs"), [(None, 2 * 15), ([5, 2], 15 + 3)])
def test_flops_of_the_indexer_loss_count_the_visible_pairs(lengths, pairs):
    indexer = [torch.randn(2, 5, *shape, requires_grad=True) for shape in [(3, 4), (1, 4), (3,)]]
    teacher = torch.randn(2, 2, 5, 2, 6)
    options = {"scale": 1.0, "layout": "BSND", "query_lengths": lengths}
    found = flops(lambda: hmops.dsa_dense_indexer_kl_loss(*indexer, *teacher, None, None, None, **options).backward())
    assert found == 2 * pairs * (4 * 3 * 4 + 2 * 2 * 6)  # each product is made for its statistics, then for the loss


def test_no_tokens_run_no_loop_over_the_experts(monkeypatch):
    monkeypatch.setattr(reference, "each_group", None)
    weights = [torch.ones(shape, dtype=torch.bfloat16, requires_grad=True) for shape in [(3, 4, 6), (3, 3, 4)]]
    hidden, probs = torch.ones(0, 4, dtype=torch.bfloat16, requires_grad=True), torch.ones(0, 2)
    with torch.profiler.profile(profile_memory=True) as profile:
        hmops.moe_experts(hidden, torch.ones(0, 2).long(), probs, *weights).sum().backward()
    assert_close([weight.grad for weight in weights], [torch.zeros_like(weight) for weight in weights])
    assert max(event.self_cpu_memory_usage for event in profile.events()) == weights[0].nbytes
