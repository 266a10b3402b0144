"""The bindings against the torch_npu wheel that `make torch-npu-wheel` downloads."""

import json
import os
import re
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from tests.kernels.cann.doubles import omni_ops

ROOT = Path(__file__).parents[3]


@pytest.fixture
def wheel():
    for path in ROOT.glob("build/torch_npu/torch_npu-*.whl"):
        return path
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return give_up("there is no torch_npu wheel: run `make torch-npu-wheel`")


def test_every_bound_op_fits_its_real_schema_and_shape_function(wheel):
    command = [sys.executable, "-m", "tests.kernels.cann.trace_wheel", wheel]
    environment = os.environ | {"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"}  # an installed torch_npu owns the same names
    trace = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert trace.returncode == 0, trace.stderr
    checked = json.loads(trace.stdout)

    source = "".join(path.read_text(encoding="utf-8") for path in ROOT.glob("kernels/cann/**/*.py"))
    assert set(checked) == set(re.findall(r"\bnpu_\w+", source)) - set(omni_ops())
    without_shapes = {name for name, against in checked.items() if against == "schema"}
    assert without_shapes == {
        "npu_mhc_pre_backward",
        "npu_mhc_sinkhorn_backward",
        "npu_mhc_post_backward",
        "npu_fused_linear_online_max_sum",
    }


@pytest.mark.parametrize(
    ("module", "function"),
    [
        ("__init__", "get_device_name(device_name=None)"),
        ("__init__", "is_available()"),
        ("__init__", "device_count()"),
        ("utils", 'get_cann_version(module="CANN")'),
    ],
)
def test_the_device_queries_exist(wheel, module, function):
    with zipfile.ZipFile(wheel) as archive:
        assert f"\ndef {function}" in archive.read(f"torch_npu/npu/{module}.py").decode()
