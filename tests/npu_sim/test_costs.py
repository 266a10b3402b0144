"""How often the host waits for the device, and which backend is tried first."""

import pytest
import torch

import hmops
from hmops.core.dispatch import observers
from hmops.ops.slots import count_slots
from hmops.reference.grouped_matmul import group_ends
from hmops.testing._catalogue import Draw
from hmops.testing._flat import gradients
from tests.backends.records import dsa_loss, dsa_operands
from tests.kernels.cann.calls import NAMED
from tests.npu_sim import audit
from tests.npu_sim.stack import simulated


@pytest.fixture(autouse=True)
def _an_a2():
    with simulated("A2"):
        assert hmops.explain(hmops.swiglu, ones(1, 2)).backend == "cann"  # which gets the trial launches over with
        yield


def ones(*shape):
    return torch.ones(shape, dtype=torch.bfloat16, device="npu")


@pytest.mark.parametrize("name", NAMED)
def test_only_lengths_for_the_vendors_indexer_cost_a_sync(name):
    record = NAMED[name]
    operands = record.args(torch.bfloat16, "npu")
    for operand in operands[: record.differentiable]:
        operand.requires_grad_()
    with audit.recorded() as found, observers.observe((calls := []).append):
        outputs = record.call(*operands)
        gradients(outputs, operands, [out.detach() if out.requires_grad else None for out in outputs])
    reading = "dsa_dense_indexer_lse", "dsa_dense_indexer_kl_loss"
    expected = sum(call.backend == "cann" and call.primitive.name in reading for call in calls)
    found = [finding for finding in found if not finding.file.endswith("sinkhorn_bypass.py")]  # one trial a process
    assert [finding.fault for finding in found] == [f"{audit.SYNC} for a download"] * expected
    assert (expected > 0) == ("dense_indexer" in name and "128" in name)


@pytest.mark.parametrize("backend", ["cann", "triton"])
def test_lists_on_the_host_cost_none(backend):
    operands = dsa_operands(Draw(torch.bfloat16, "npu", 0), (3,), (3,), vendor=True)
    with audit.recorded() as found, hmops.backend(backend):
        dsa_loss(*(operand[None] for operand in operands), [2], [3], layout="BSND")
        dsa_loss(*operands, [1, 3], [1, 3])
        hmops.grouped_matmul(ones(3, 4), ones(2, 4, 5), None, [1, 2])
        hmops.moe_token_unpermute(ones(2, 4), torch.tensor([1, 0]))
    assert found == []


@pytest.mark.parametrize("name", ["dsa_sparse_attention-2x512-mla", "dsa_sparse_attention-2x512"])
@pytest.mark.parametrize("lengths_on", ["cpu", "npu"])
def test_the_vendors_sparse_attention_comes_first_and_costs_none(name, lengths_on):
    record = NAMED[name]
    *operands, ends = record.args(torch.bfloat16, "npu")
    ends = ends.to(lengths_on)
    with audit.recorded() as found, observers.observe((calls := []).append):
        record.call(*operands, ends)
    assert (found, [call.backend for call in calls]) == ([], ["cann"])


def test_the_cheaper_backend_comes_first():
    def first(op, *args, **kwargs):
        return hmops.explain(op, *args, **kwargs).backend

    def product(inner, device):
        return first(hmops.grouped_matmul, ones(3, inner), ones(1, inner, 4), None, torch.tensor([3], device=device))

    def lse(rows, tokens):
        operands = (ones(1).expand(rows, tokens, *axes) for axes in ((8, 128), (1, 128), (8,)))
        return first(hmops.dsa_dense_indexer_lse, *operands, layout="BSND")

    assert [first(hmops.swiglu, ones(2, 4), limit=limit) for limit in (None, 10.0)] == ["cann", "triton"]
    assert [product(128, "cpu"), product(129, "npu"), product(128, "npu")] == ["cann", "cann", "triton"]
    assert [lse(3, 1024), lse(4, 1025), lse(4, 1024)] == ["cann", "cann", "triton"]


@pytest.mark.parametrize("kind", [0, 1])
def test_group_ends_are_the_cpus(kind):
    lists = torch.randint(-(2**33), 2**33, (2, 1500))
    assert torch.equal(group_ends(lists.to("npu"), kind, 2**41).cpu(), group_ends(lists, kind, 2**41))


def test_slot_counts_are_exact_past_float32():
    indices = torch.ones(2**24 + 1, dtype=torch.int64, device="npu")
    assert count_slots(indices, 3).tolist() == [0, 2**24 + 1, 0]


@pytest.mark.parametrize("stray", [4, -2, 2**40])
def test_an_index_out_of_range_gives_nan_and_touches_no_other_token(stray):
    x, weights, gate_up, down, indices = NAMED["moe_experts"].args(torch.bfloat16, "npu")
    expected = hmops.moe_experts(x, indices, weights, gate_up, down).cpu()
    indices[2, 0] = stray
    expected[2] = torch.nan
    torch.testing.assert_close(hmops.moe_experts(x, indices, weights, gate_up, down).cpu(), expected, equal_nan=True)


def test_lengths_on_the_host_under_compile_and_vmap():
    def loss(lengths, *operands):
        return dsa_loss(*operands, lengths, lengths, layout="BSND")

    lengths = torch.tensor([[2], [3]])
    operands = dsa_operands(Draw(torch.float32, "npu", 0), (1, 3), (1, 3), vendor=False)
    expected = torch.stack([loss(row, *(operand.cpu() for operand in operands)) for row in lengths])
    compiled = torch.compile(loss, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(compiled(lengths[0], *operands).cpu(), expected[0])
    with audit.recorded():  # a count for each sample has to be uploaded
        torch.testing.assert_close(torch.vmap(lambda row: loss(row, *operands))(lengths).cpu(), expected)


@pytest.mark.parametrize("backend", ["triton", "reference"])
def test_a_given_expert_out_of_range_gives_nan_weights(backend):
    options = {"top_k": 1, "routed_scaling_factor": 1.0, "expert_indices": torch.tensor([[-1], [2], [2**32]]).to("npu")}
    with hmops.backend(backend):
        weights, indices = hmops.mega_gate_route(ones(3, 4), ones(4), **options)
    assert (weights.cpu().isnan().tolist(), indices.cpu().tolist()) == ([[True], [False], [True]], [[0], [2], [3]])


def test_the_balance_losses_cost_no_sync():
    logits, indices, mask = ones(2, 3, 4), ones(2, 3, 2).long(), ones(2, 3).bool()
    with audit.recorded() as found:
        loss = hmops.sequence_balance_loss(logits, indices, mask=mask) + hmops.router_z_loss(logits, mask=mask)
    assert found == []
    torch.testing.assert_close(loss.cpu(), 1 + torch.ones(4).logsumexp(0) ** 2)


@pytest.mark.parametrize("backend", ["cann", "triton"])
def test_a_target_out_of_range_gives_nan_and_no_sync(backend):
    targets, hidden = torch.tensor([1, 5, -100, -1]).to("npu"), ones(4, 3).requires_grad_()
    with audit.recorded() as found, hmops.backend(backend):
        log_probs = hmops.linear_log_probs(hidden, ones(5, 3), targets)
        log_probs.sum().backward()
    assert found == []
    assert log_probs.isnan().tolist() == hidden.grad[:, 0].isnan().tolist() == [False, True, False, True]
