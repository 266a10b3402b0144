"""A Triton that cannot start, and kernels that cannot be compiled or loaded."""

import os
import subprocess
import sys
import warnings
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from tests.kernels.triton.targets import INTERPRETER

if INTERPRETER.skip:
    pytest.skip(INTERPRETER.skip, allow_module_level=True)

import triton
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import JITFunction

import hmops
from hmops.core.dispatch import backends, choice
from hmops.core.dispatch.execution import forget_plans
from hmops.core.dispatch.observers import observe
from hmops.kernels import triton as backend
from hmops.kernels.triton import chips, launch, loading, probe

CPU, X = torch.device("cpu"), torch.linspace(-2, 2, 32).view(4, 8)


class Toolchain:
    """Stands in for a compiler and a driver. What it accepts runs in the interpreter."""

    def __init__(self):
        self.compiled, self.error, self.function = [], None, 1
        self.spares = {"count_up"}

    def warmup(self, kernel):
        if kernel.__name__ in self.spares:
            return mock.MagicMock(function=1)
        self.compiled.append(kernel.__name__)
        if self.error:
            raise self.error
        return mock.MagicMock(function=self.function)


@pytest.fixture
def toolchain(monkeypatch):
    """The CPU as an accelerator whose first backend is triton."""
    toolchain = Toolchain()
    parameters = property(lambda kernel: JITFunction(kernel.fn, **kernel.kwargs).params)
    monkeypatch.setattr(InterpretedFunction, "params", parameters, raising=False)
    monkeypatch.setattr(InterpretedFunction, "warmup", lambda kernel, **_: toolchain.warmup(kernel))
    monkeypatch.setattr(torch.cpu, "device", nullcontext, raising=False)
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "cannot_run_on", lambda device: None)
    monkeypatch.setattr(loading, "_failures", {})
    monkeypatch.setattr(choice, "_warned", set())
    monkeypatch.setitem(backends.ORDER, "cpu", ("triton", "cpu"))
    probe.launch_failure.cache_clear(), forget_plans()
    yield toolchain
    probe.launch_failure.cache_clear(), forget_plans()


def backend_of_swiglu(x=X):
    with observe((calls := []).append):
        y = hmops.swiglu(x)
    gate, up = x.chunk(2, -1)
    torch.testing.assert_close(y, torch.nn.functional.silu(gate) * up)
    return calls[0].backend


def test_a_kernel_that_loads_is_used_and_loaded_once(toolchain):
    assert [backend_of_swiglu(), backend_of_swiglu()] == ["triton", "triton"]
    assert toolchain.compiled == ["swiglu"]


def test_a_driver_that_cannot_start_is_tried_once_and_left_out(toolchain):
    with mock.patch.object(chips, "chip_of", side_effect=RuntimeError("0 active drivers")) as start:
        assert [backend_of_swiglu(), backend_of_swiglu(X[:3])] == ["cpu", "cpu"]
        with hmops.backend("triton"), pytest.raises(hmops.BackendError, match=r"cannot launch.*0 active drivers"):
            hmops.swiglu(X)
    assert start.call_count == 1


def test_a_compiler_that_takes_nothing_leaves_triton_unavailable(toolchain):
    toolchain.spares, toolchain.error = set(), OSError("no bishengir-compile")
    assert "no bishengir-compile" in backend.unavailable(CPU)


def test_a_launch_that_does_nothing_leaves_triton_unavailable(toolchain):
    with mock.patch.object(InterpretedFunction, "run"):
        assert "wrong result" in backend.unavailable(CPU)


def test_explain_can_be_the_first_to_ask(toolchain):
    assert hmops.explain(hmops.swiglu, X).backend == "triton"


def test_a_triton_that_breaks_on_import_is_left_out(toolchain, monkeypatch):
    monkeypatch.setattr(triton, "jit", mock.Mock(side_effect=AttributeError("no ascend in libtriton")))
    monkeypatch.delitem(sys.modules, probe.__name__)
    monkeypatch.setattr(backend, "_import_failure", backend._import_failure.__wrapped__)
    assert backend.unavailable(CPU) == "cannot import triton (AttributeError: no ascend in libtriton)"
    assert backend_of_swiglu() == "cpu"


@pytest.mark.parametrize("failure", [{"error": triton.TritonError("ub overflow")}, {"function": 0}])
def test_a_failing_kernel_warns_once_and_is_not_compiled_for_each_token_count(toolchain, failure):
    vars(toolchain).update(failure)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert {backend_of_swiglu(torch.randn(tokens, 8)) for tokens in range(33, 48)} == {"cpu"}
    (warning,) = caught
    assert "runs on cpu, because triton failed to compile or load swiglu" in str(warning.message)
    with hmops.backend("triton"), pytest.raises(hmops.BackendError, match=r"ub overflow|refused the binary"):
        hmops.swiglu(torch.randn(33, 8))
    assert toolchain.compiled == ["swiglu"]

    toolchain.error, toolchain.function = None, 1
    assert backend_of_swiglu(X.half()) == "triton"


def test_main_grad_gets_its_sum_once_from_the_next_backend(toolchain):
    toolchain.error = triton.TritonError("ub overflow")
    main_grad = torch.ones(1, 4, 4)
    with pytest.warns(UserWarning, match="failed to compile"):
        torch.ops.hmops.grouped_matmul_accumulate_(main_grad, X, X.T, torch.tensor([8]), 0)
    torch.testing.assert_close(main_grad[0], 1 + X @ X.T)


@pytest.mark.parametrize("spares", [set(), {"count_up"}], ids=["probe", "kernel"])
@pytest.mark.parametrize("error", [MemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")])
def test_running_out_of_memory_is_raised_and_not_remembered(toolchain, error, spares):
    toolchain.error, toolchain.spares = error, spares
    with pytest.raises(type(error)) as raised:
        hmops.swiglu(X)
    assert raised.value is error
    toolchain.error = None
    assert backend_of_swiglu() == "triton"


def test_a_fault_of_the_device_is_raised(toolchain):
    assert backend.unavailable(CPU) is None
    fault = toolchain.error = RuntimeError("an illegal memory access")
    with mock.patch.object(torch.cpu, "synchronize", side_effect=fault), pytest.raises(RuntimeError) as on_loading:
        hmops.swiglu(X)
    toolchain.error = None
    with mock.patch.object(InterpretedFunction, "run", side_effect=fault), pytest.raises(RuntimeError) as on_launching:
        hmops.swiglu(X)
    assert on_loading.value is on_launching.value is fault


@pytest.mark.parametrize(
    ("chip", "version", "declined"), [("950", "3.2.0", True), ("950", "3.2.1", False), ("A3", "3.2.0", False)]
)
def test_the_950_needs_a_triton_ascend_that_compiles_for_it(monkeypatch, chip, version, declined):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch.vendor, "chip", lambda: chip)
    monkeypatch.setattr(launch.importlib.metadata, "distributions", lambda name: [SimpleNamespace(version=version)])
    monkeypatch.setitem(triton.backends.backends, "ascend", None)
    reason = launch.cannot_run_on(SimpleNamespace(type="npu"))
    assert reason == ("needs triton-ascend 3.2.1 or newer on the 950" if declined else None)


def test_real_triton_compiles_the_trial_kernel_once_and_then_launches_it(tmp_path):
    """For a GPU, through a driver that only records. Triton chooses between compiler and interpreter on import."""
    script = """
import contextlib, torch, triton
from unittest import mock
from triton.backends.compiler import GPUTarget
from hmops.kernels.triton import chips, probe

triton.runtime.driver.set_active(driver := mock.Mock())
driver.get_current_device.return_value = 0
driver.get_current_target.return_value = GPUTarget("cuda", 90, 32)
driver.utils.get_device_properties.return_value = {"max_shared_mem": 1024}
driver.utils.load_binary.return_value = 1, 1, 0, 0, 1024
torch.cpu.device, chips.INTERPRETER = contextlib.nullcontext, chips.gpu(1, 1024)
reason = probe.launch_failure(torch.device("cpu"))
assert "wrong result" in reason, reason
assert driver.utils.load_binary.call_count == driver.launcher_cls.return_value.call_count == 1
"""
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)
