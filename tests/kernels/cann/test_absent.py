"""An installation that cannot launch, or whose CANN lacks a kernel that torch_npu has an op for."""

import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode

import hmops
from hmops.core.dispatch import backends, choice
from hmops.kernels import cann
from tests.kernels.cann.calls import NAMED
from tests.kernels.cann.doubles import installed, write_kernel_list

CPU = torch.device("cpu")

# As op-plugin's op_api_common.h and MhcPreNpuOpapi.cpp word them, and CANN's own libraries below those.
NO_SYMBOL = "aclnnSwiGlu or aclnnSwiGluGetWorkspaceSize not in libopapi.so, or libopapi.so not found."
NO_BINARY = "call aclnnSwiGlu failed, error code is 561000\nEZ9999: Op SwiGlu does not has any binary."
ABSENCES = [
    NO_SYMBOL,
    NO_BINARY,
    "torch_npu.npu_mhc_pre requires CANN >= 9.0.0. inner_precise=1 additionally requires aclnnMhcPreV2.",
    "Get regInfo failed, The binary_info_config.json of socVersion [ascend910b] does not support opType [SwiGlu].",
    "call aclnnSwiGlu failed, detail:EZ9999: Inner Error!\nOp SwiGlu not support soc version ascend910b.",
]


@pytest.fixture(autouse=True)
def _cann_first(monkeypatch):
    monkeypatch.setitem(backends.ORDER, "cpu", ("cann", "cpu"))
    monkeypatch.setattr(choice, "_warned", set())


def failing(target, error, **options):
    def fail(*args, **kwargs):
        raise error

    return installed("A2", adapt=lambda name, op: fail if name == target else op, **options)


def test_it_is_available_once_it_has_launched():
    with installed("A2", probed=True) as calls:
        with FakeTensorMode():
            assert hmops.explain(hmops.swiglu, torch.ones(2, 4)).backend == "cann"
        assert cann.unavailable(CPU) is None
    assert calls == ["npu_swiglu"]


def test_it_is_unavailable_if_it_cannot_launch():
    with failing("npu_swiglu", RuntimeError(NO_BINARY), probed=True):
        assert cann.unavailable(CPU).startswith("cannot launch a kernel (RuntimeError: call aclnnSwiGlu failed")
        assert hmops.explain(hmops.moe_token_permute, torch.ones(2, 4), torch.ones(2, 1).long()).backend == "cpu"


def test_a_full_device_is_not_remembered_as_a_broken_one():
    with failing("npu_swiglu", torch.OutOfMemoryError(), probed=True):
        for _ in range(2):
            with pytest.raises(torch.OutOfMemoryError):
                cann.unavailable(CPU)


@pytest.mark.parametrize("text", ABSENCES)
def test_an_absent_kernel_is_tried_once_and_warned_of_once(text):
    x = torch.randn(3, 8)
    with failing("npu_swiglu", RuntimeError(text)) as calls, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for rows in (x, x, x[:2]):
            torch.testing.assert_close(hmops.swiglu(rows), torch.nn.functional.silu(rows[:, :4]) * rows[:, 4:])
        explanation = hmops.explain(hmops.swiglu, x)
    assert calls == ["npu_swiglu"]
    (warning,) = caught
    assert "runs on cpu, because cann needs npu_swiglu, which the installed CANN lacks" in str(warning.message)
    assert (explanation.backend, explanation.backward[0].backend) == ("cpu", "cann")
    assert "which the installed CANN lacks" in explanation.forward[0].declined["cann"]


def test_an_absent_kernel_raises_when_forced():
    with failing("npu_swiglu", RuntimeError(NO_SYMBOL)) as calls, hmops.backend("cann"):
        for rows in (3, 3, 2):
            with pytest.raises(hmops.BackendError, match=r"'cann' needs npu_swiglu, .* not in libopapi\.so"):
                hmops.swiglu(torch.ones(rows, 8))
    assert calls == ["npu_swiglu"]


@pytest.mark.parametrize(
    "text",
    [
        "call aclnnSwiGlu failed, error code is 161002",
        "aicore exception, error code 507015",
        f"The Inner error is reported as above. The process exits for this inner error.\n{NO_BINARY}",
    ],
)
def test_any_other_error_is_raised_and_not_remembered(text):
    error = RuntimeError(text)
    with failing("npu_swiglu", error):
        for _ in range(2):
            with pytest.raises(RuntimeError) as raised:
                hmops.swiglu(torch.ones(3, 8))
            assert raised.value is error


@pytest.mark.parametrize("main_grad", [torch.ones(2, 3, 4), torch.ones(4, 3, 2).permute(2, 1, 0)])
def test_main_grad_gets_its_sum_exactly_once(main_grad):
    weight = torch.ones(2, 3, 4, dtype=torch.bfloat16, requires_grad=True)
    weight.main_grad = main_grad.clone()
    with failing("npu_grouped_matmul_add_", RuntimeError(NO_SYMBOL)), pytest.warns(match="npu_grouped_matmul_add_"):
        hmops.grouped_matmul(weight.new_ones(7, 3), weight, None, [2, 7], gemm_fusion=True).sum().backward()
    assert weight.main_grad.flatten(1).tolist() == [[3] * 12, [6] * 12]


def reason_against_mhc_post():
    record = NAMED["mhc_post-4x256"]
    return hmops.explain(record.call, *record.args(torch.float16)).forward[0].declined.get("cann")


@pytest.mark.parametrize("custom", [None, "vendors/mine", "elsewhere"])
def test_the_lists_of_kernels_for_this_chip_decide(tmp_path, custom):
    write_kernel_list(tmp_path / "built-in", "A2", ["MhcPre"], "ops_transformer")
    write_kernel_list(tmp_path / "built-in", "950", ["MhcPost"], "ops_transformer")
    if custom:
        write_kernel_list(tmp_path / custom, "A2", ["MhcPost"])
    with installed("A2"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASCEND_OPP_PATH", str(tmp_path))
        patch.setenv("ASCEND_CUSTOM_OPP_PATH", f"{tmp_path}/elsewhere:")
        reason = reason_against_mhc_post()
    assert reason is None if custom else reason.count("mhc_post, which the installed CANN lacks for the A2") == 2


def test_without_a_list_the_op_is_tried(tmp_path):
    with installed("A2"), pytest.MonkeyPatch.context() as patch:
        patch.setenv("ASCEND_OPP_PATH", str(tmp_path))
        assert reason_against_mhc_post() is None
