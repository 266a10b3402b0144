import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from hmops.kernels.cpu import supported_isas

ROOT = Path(__file__).parents[3]


def run(*command):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.parametrize("isa", supported_isas())
def test_the_vector_layer(isa, tmp_path):
    cmake = shutil.which("cmake", path=Path(sys.executable).parent) or "cmake"
    options = "-DCMAKE_BUILD_TYPE=Release", "-DHMOPS_TEST_PROGRAMS=ON", f"-DHMOPS_ISAS={isa}"
    run(cmake, "-S", ROOT, "-B", tmp_path, *options)
    run(cmake, "--build", tmp_path, "--target", f"check_vectors_{isa}")
    assert "is right" in run(tmp_path / "programs" / f"check_vectors_{isa}")
