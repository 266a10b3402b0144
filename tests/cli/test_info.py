import sys
from types import SimpleNamespace

import torch

import hmops
from hmops.cli import info, main
from tests.kernels.cann.doubles import installed, package


def test_info_lists_versions_devices_and_backends(capsys, monkeypatch):
    monkeypatch.setenv("HMOPS_CHECK_VALUES", "1")
    with package("torch_npu", present=False):
        assert main(["info"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[0] == f"hmops {hmops.__version__}, torch {torch.__version__}"
    assert "HMOPS_CHECK_VALUES=1" in lines
    assert "npu: needs torch_npu, which is not installed" in lines
    assert lines[-2:] == ["  backend cann runs on npu tensors, not cpu", "  backend reference is available"]


def test_an_npu_is_described_with_its_cann():
    with installed("A3", device="npu"):
        npu = sys.modules["torch_npu"].npu
        npu.device_count, npu.utils = lambda: 16, SimpleNamespace(get_cann_version=lambda: "9.0.0")
        assert info.absence("npu") is None
        lines = info.hardware(SimpleNamespace(type="npu"))
        assert [next(lines), next(lines)] == ["npu: 16 x Ascend910_9391, CANN 9.0.0", "  backend cann is available"]
