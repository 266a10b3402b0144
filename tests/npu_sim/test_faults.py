"""Each check of the simulation fails on a fault that is planted for it."""

import sys

import pytest
import torch

import hmops
from hmops.kernels import transfer
from hmops.kernels.cann import grouped_matmul, moe
from hmops.kernels.triton import operands
from hmops.reference import grouped_matmul as reference
from tests.npu_sim import audit, demo
from tests.npu_sim.stack import simulated


def run_in_a_binding(expression, monkeypatch):
    """Evaluates it as though it stood in cann's SwiGLU."""
    planted = eval(compile(f"lambda x, limit: ({expression}, x)[-1]", moe.__file__, "eval"), {"torch": torch})
    monkeypatch.setattr(moe, "_clamped", planted)
    with simulated("A2"):
        hmops.swiglu(torch.ones(2, 4, device="npu"))


@pytest.mark.parametrize(
    ("expression", "complaint"),
    [
        ("x.sum().item()", "waits for the device for _local_scalar_dense"),
        ("x.tolist()", "waits for the device for a download"),
        ("x.nonzero()", "waits for the device for nonzero"),
        ("x[x > 0]", "waits for the device for indexing by a mask"),
        ("torch.ones(2).to('npu', non_blocking=True)", "waits for the device for an upload"),
        ("torch.npu.synchronize()", "waits for the device for synchronize"),
        ("torch.special.bessel_j0(x)", "uses special_bessel_j0.out, which torch_npu lacks"),
        ("x.cummax(0)", "sends _cummax_helper of torch.float32 to the AI CPU"),
        ("x.int().cumsum(0)", "sends cumsum of torch.int64 to the AI CPU"),
        ("x.int().argsort(stable=True)", "sends sort.stable of torch.int32 to the AI CPU"),
        ("x.long().scatter_add(0, x.long(), x.long())", "sends scatter_add of torch.int64 to the AI CPU"),
        ("x.double() + 1", "uses add.Tensor in float64"),
    ],
)
def test_the_audit_names_the_line_and_the_fault(expression, complaint, monkeypatch):
    with pytest.raises(AssertionError, match=f"kernels/cann/moe.py:1 {complaint}"):
        run_in_a_binding(expression, monkeypatch)


def test_the_audit_passes_their_good_forms(monkeypatch):
    upload = "torch.ones(2).pin_memory().to('npu', non_blocking=True)"
    run_in_a_binding(f"x.argsort(), x.int().cumsum(0, dtype=torch.int32), {upload}", monkeypatch)


def product(group_list):
    return hmops.grouped_matmul(torch.ones(3, 4, device="npu"), torch.ones(2, 4, 5, device="npu"), None, group_list)


def test_what_a_kernel_borrows_from_the_reference_is_audited(monkeypatch):
    slow = eval(compile("lambda values, adds: values.cummax(-1).values", reference.__file__, "eval"))
    monkeypatch.setattr(reference, "scan_by_reductions", slow)
    complaint = r"reference/grouped_matmul\.py:1 sends _cummax"
    with pytest.raises(AssertionError, match=complaint), simulated("A2"), hmops.backend("cann"):
        product(torch.tensor([1, 3], device="npu"))


@pytest.mark.parametrize(("backend", "module"), [("cann", grouped_matmul), ("triton", operands)])
def test_a_list_that_is_left_on_the_host_is_refused(backend, module, monkeypatch):
    assert module.upload is transfer.upload
    monkeypatch.setattr(module, "upload", lambda tensor, device: tensor)
    with simulated("A2"), hmops.backend(backend), pytest.raises(RuntimeError, match="got a tensor on the host"):
        product([1, 3])


def test_devices_do_not_mix():
    with pytest.raises(RuntimeError, match="on the same device"):
        torch.ones(2, device="npu") + torch.ones(2)


def test_the_demo_does_not_follow_the_cpu_with_a_wrong_backward():
    with simulated("A2"), audit.recorded():
        torch_npu = sys.modules["torch_npu"]
        right = torch_npu.npu_grouped_matmul

        def with_negated_weight_gradients(*args, **options):
            return [-y if options["group_type"] == 2 else y for y in right(*args, **options)]

        torch_npu.npu_grouped_matmul = with_negated_weight_gradients
        on_npu = demo.run_demo("npu", 2)
    with pytest.raises(AssertionError, match="the language loss is"):
        demo.assert_follows(on_npu, demo.run_demo("cpu", 2))
