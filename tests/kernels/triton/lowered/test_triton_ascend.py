"""The real triton-ascend on a machine with no CANN, where its driver cannot start and its last stage fails."""

import json
from contextlib import nullcontext
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from triton.backends.compiler import GPUTarget
from triton.runtime import driver

from hmops.kernels.interface import Unusable
from hmops.kernels.triton import chips, launch, loading, probe
from tests.kernels.triton.compilation import worker
from tests.kernels.triton.compilation.record import describe
from tests.kernels.triton.lowered.binaries import CHIP, front_end

CPU = torch.device("cpu")
ARGUMENTS = {"target": torch.zeros(16), "rounds": 3, "WIDTH": 16, **chips.INTERPRETER.options}


def test_the_trial_kernel_compiles_as_far_as_any():
    trial = json.loads(describe(probe.count_up, ARGUMENTS))
    report = worker.plan_memory(front_end(probe.count_up, trial), CHIP, trial["options"])
    assert "error" not in report, report


@pytest.mark.filterwarnings("ignore::UserWarning")  # its own, about the missing compiler
def test_a_driver_that_cannot_start_is_a_reason_and_no_crash():
    with mock.patch.object(torch.cpu, "device", nullcontext, create=True):
        assert "0 active drivers" in probe.launch_failure.__wrapped__(CPU)


def test_a_compiler_that_fails_is_run_once_for_many_counts():
    stand_in = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("npu", "Ascend910B2", 0),
    )
    with (
        mock.patch.object(driver, "active", stand_in),
        mock.patch.object(loading, "_failures", {}),
        mock.patch.object(probe.count_up, "run", wraps=probe.count_up.run) as run,
    ):
        for rounds in (3, 5, 7):
            with pytest.raises(Unusable, match=r"MLIRCompilationError.*ToBinary"):
                loading.load(probe.count_up, (1,), CPU, ARGUMENTS | {"rounds": rounds})
    assert run.call_count == 1


def test_its_interpreter_declines_tensors_of_a_device():
    with mock.patch.multiple(launch, INTERPRETED=True, _CONSISTENT=True):
        assert "loses the strides" in launch.cannot_run_on(SimpleNamespace(type="npu"))
