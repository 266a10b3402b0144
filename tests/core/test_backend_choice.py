import os
import subprocess
import sys
import threading
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import hmops
from hmops.core.dispatch.observers import observe


def backends_of(run):
    with observe((calls := []).append):
        run()
    return [call.backend for call in calls]


def logits(dtype=torch.float32):
    return torch.randn(3, 4, 4, dtype=dtype, requires_grad=True)


def test_the_cpu_kernels_are_the_default():
    assert backends_of(lambda: hmops.sinkhorn(logits()).sum().backward()) == ["cpu", "cpu"]


def test_float64_goes_to_the_reference_with_no_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert backends_of(lambda: hmops.sinkhorn(logits(torch.float64))) == ["reference"]


def test_a_forced_backend_that_cannot_serve_raises():
    with hmops.backend("cpu"), pytest.raises(hmops.BackendError, match=r"sinkhorn.*'cpu' has no float64 kernels"):
        hmops.sinkhorn(logits(torch.float64))
    with hmops.backend("cann"), pytest.raises(hmops.BackendError, match="'cann'"):
        hmops.sinkhorn(logits())
    with pytest.raises(ValueError, match="unknown backend 'gpu', expected one of"):
        hmops.backend("gpu")


@pytest.mark.parametrize("compiler", [None, "aot_eager", "inductor"])
def test_backward_after_the_block_stays_forced(compiler):
    function = torch.compile(hmops.sinkhorn, backend=compiler, fullgraph=True) if compiler else hmops.sinkhorn
    for forced, expected in (("auto", "cpu"), ("reference", "reference"), ("auto", "cpu")):
        with hmops.backend(forced), observe((calls := []).append):
            y = function(logits())
        assert [calls[0].backend, *backends_of(y.sum().backward)] == [expected] * 2


def test_forcing_inside_a_compiled_function():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def twice(x):
        with hmops.backend("reference"):
            x = hmops.sinkhorn(x)
        return hmops.sinkhorn(x)

    assert backends_of(lambda: twice(logits()).sum().backward()) == ["reference", "cpu", "cpu", "reference"]
    assert hmops.explain(hmops.sinkhorn, logits()).backend == "cpu"


def test_a_checkpoint_recomputed_after_the_block_keeps_its_backward_forced():
    with hmops.backend("reference"):
        y = checkpoint(hmops.sinkhorn, logits(), use_reentrant=False)
    assert backends_of(y.sum().backward)[-1] == "reference"


def test_forcing_nests_and_is_confined_to_its_thread():
    seen = []
    thread = threading.Thread(target=lambda: seen.append(hmops.explain(hmops.sinkhorn, logits()).backend))
    with hmops.backend("reference"):
        with hmops.backend("auto"):
            seen.append(hmops.explain(hmops.sinkhorn, logits()).backend)
        thread.start()
        thread.join()
        seen.append(hmops.explain(hmops.sinkhorn, logits()).backend)
    assert seen == ["cpu", "cpu", "reference"]


def test_the_environment_forces_too():
    program = "import hmops, torch; print(hmops.explain(hmops.sinkhorn, torch.ones(2, 2)).backend)"
    environment = os.environ | {"HMOPS_BACKEND": "reference"}
    assert subprocess.check_output([sys.executable, "-c", program], env=environment, text=True) == "reference\n"


def test_explain_names_every_primitive_and_reason_and_runs_nothing():
    args = torch.randn(2, 8), torch.randn(8, 8), torch.randn(3), torch.randn(8)
    with observe((calls := []).append):
        explanation = hmops.explain(hmops.mhc_pre, *args, num_stream=2)
    assert calls == []
    assert [(c.primitive, c.backend) for c in explanation.forward] == [
        ("hmops::mhc_pre", "cpu"),
        ("hmops::sinkhorn", "cpu"),
    ]
    assert [c.primitive for c in explanation.backward] == ["hmops::mhc_pre_backward", "hmops::sinkhorn_backward"]
    assert set(explanation.forward[0].declined) == {"triton", "cann", "reference"}
    assert "reference: could run it, but cpu comes first" in str(explanation)


def test_explain_reports_a_forced_backend_that_cannot_serve():
    with hmops.backend("cpu"):
        explanation = hmops.explain(hmops.sinkhorn, logits(torch.float64))
    assert explanation.backend is None
    assert explanation.forward[0].declined["cpu"] == "has no float64 kernels"


def test_a_torch_without_a_private_name_fails_at_import():
    program = "import torch; del torch._C._is_fwd_grad_enabled; import hmops"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "ImportError: hmops relies on a private name" in run.stderr
