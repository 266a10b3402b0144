"""What is detected, what is imported, and in which order backends are tried."""

import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import hmops
from hmops.core.dispatch import backends
from hmops.core.dispatch.choice import choose
from hmops.core.primitive import registry
from hmops.kernels import cann
from hmops.kernels.cann import vendor
from hmops.kernels.interface import Kernel, Spec
from tests.kernels.cann.calls import NAMED, every_call, primitive_calls
from tests.kernels.cann.doubles import installed, omni_ops, ops_transformer_ops, package, torch_npu_ops

NPU = SimpleNamespace(type="npu")  # torch.device knows the name only once torch_npu is loaded
_NOT_ON_THE_950 = {"npu_sparse_lightning_indexer_grad_kl_loss", "npu_fused_linear_online_max_sum"}


def test_hmops_imports_neither_torch_npu_nor_triton(tmp_path):
    for name in ("torch_npu", "triton", "cann_ops_transformer", "omni_training_custom_ops"):
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} was imported')")
    script = f"import sys, torch; sys.path.insert(0, {str(tmp_path)!r}); import hmops, hmops.kernels.cann"
    result = subprocess.run(
        [sys.executable, "-c", script], cwd=Path(__file__).parents[3], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr


@pytest.mark.parametrize(
    ("name", "generation"),
    [
        ("Ascend910B2C", "A2"),
        ("Ascend910B4-1", "A2"),
        ("Ascend910_9362", "A3"),
        ("Ascend950DT_9581", "950"),
        ("Ascend910_9599", "950"),
    ],
)
def test_chips(name, generation):
    with installed(name, device="npu"):
        assert (vendor.chip(), cann.unavailable(NPU)) == (generation, None)


@pytest.mark.parametrize("name", ["Ascend910B", "Ascend910ProB", "Ascend310P3"])
def test_other_chips_are_declined(name):
    with installed(name, device="npu"):
        assert cann.unavailable(NPU) == f"needs an Ascend A2, A3 or 950, not {name}"


def test_it_needs_an_npu_and_torch_npu():
    assert cann.unavailable(torch.device("cuda")) == "runs on npu tensors, not cuda"
    with package("torch_npu", present=False):
        assert cann.unavailable(NPU) == "needs torch_npu, which is not installed"


@pytest.mark.parametrize("fault", ["raise OSError('libcust_opapi.so')", "import libcust_opapi"])
def test_a_broken_omni_is_a_reason_to_decline(fault, tmp_path, monkeypatch):
    (tmp_path / f"{vendor.OMNI}.py").write_text(fault)
    monkeypatch.syspath_prepend(tmp_path)
    with installed("A3"), hmops.backend("cann"):
        del sys.modules[vendor.OMNI]
        with pytest.raises(hmops.BackendError, match=f"needs {vendor.OMNI}, which fails to import .*libcust_opapi"):
            hmops.sinkhorn(torch.zeros(4, 4))


def test_each_chip_uses_the_ops_that_it_has():
    def reached(chip, **packages):
        with installed(chip, **packages) as names:
            primitives = {call.primitive.name for call in every_call()}
        return set(names), primitives

    def named(names, word):
        return {name for name in names if word in name}

    own, extension, omni = set(torch_npu_ops("A2")), set(ops_transformer_ops("A2")), set(omni_ops())
    assert reached("A3", ops_transformer=False)[0] == own - named(own, "sinkhorn")
    assert reached("950", omni=True)[0] == (own | extension) - named(extension, "mhc") - _NOT_ON_THE_950
    passed_over = named(own, "mhc") | named(omni, "post") | {"sparse_flash_mla_grad_metadata"}
    assert reached("A2", omni=True) == ((own | extension | omni) - passed_over, set(cann.kernels()))


@pytest.mark.parametrize("lacking", torch_npu_ops("950"))
def test_an_op_that_the_installed_version_lacks_is_a_reason_to_decline(lacking):
    chip = "A2" if lacking in _NOT_ON_THE_950 else "950"
    with installed(chip, adapt=lambda name, op: None if name == lacking else op, ops_transformer=False):
        if lacking == "npu_fused_linear_online_max_sum":  # the next kernel needs no op of the vendor's
            assert primitive_calls(NAMED["linear_log_probs-32x130"])[0].kernel.name == "tiles"
            return
        assert f"needs {lacking}, which the installed torch_npu lacks" in _reasons()


@pytest.mark.parametrize("lacking", omni_ops())
def test_torch_npu_stands_in_for_an_op_that_omni_lacks(lacking):
    packages = {"omni": True, "ops_transformer": False}
    with installed("A2", adapt=lambda name, op: None if name == lacking else op, **packages) as names:
        if "sinkhorn" in lacking:
            assert f"needs {lacking}, which the installed omni_training_custom_ops lacks" in _reasons()
        else:
            for record in ("mhc_pre-4x256", "mhc_post-4x256"):
                primitive_calls(NAMED[record])
            assert len({name for name in names if name.startswith("npu_mhc")}) == 1


def _reasons():
    with hmops.backend("cann"):
        return "\n".join(str(hmops.explain(record.call, *record.args(torch.float16))) for record in NAMED.values())


@pytest.mark.parametrize(
    ("device", "n", "tried"),
    [
        (NPU, 4, ["cann"]),
        (NPU, 3, ["cann", "triton"]),
        (NPU, 17, ["cann", "triton", "reference"]),
        (torch.device("cuda"), 4, ["triton"]),
        (torch.device("cuda"), 17, ["triton", "reference"]),
    ],
)
def test_the_order_of_backends(device, n, tried, monkeypatch):
    kernel = Kernel(print, lambda h_res: "needs n up to 16" if h_res.shape[-1] > 16 else None)
    triton = SimpleNamespace(unavailable=lambda device: None, kernels=lambda: {"sinkhorn": [kernel]})
    monkeypatch.setattr(backends, "load", {"cann": cann, "triton": triton}.get)
    call = {"h_res": Spec((5, n, n), torch.float32, device), "sinkhorn_iters": 20, "eps": 1e-6}
    with installed("950", device="npu"):
        choice, _ = choose(registry["hmops::sinkhorn"], "auto", call)
    assert [*choice.declined, choice.backend] == tried
