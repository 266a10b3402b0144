"""Compiling launches in the right environment, and judging the reports."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

from hmops.kernels.triton import chips

ROOT = Path(__file__).resolve().parents[4]
ASCEND_PYTHON = ROOT / os.environ.get("ASCEND_VENV", ".venv-ascend") / "bin" / "python"
CACHE = ROOT / "build" / "triton"
# Shared memory for one program. sm_86 has the least of any GPU that the backend accepts.
SHARED_BYTES = {"sm_90": 232448, "sm_86": 101376}
CHIPS = {
    "Ascend910B2": chips.ascend(24),
    "Ascend910_9391": chips.ascend(24),
    "Ascend950PR_9599": chips.ascend(32),
    "sm_90": chips.gpu(132, SHARED_BYTES["sm_90"]),
    "sm_86": chips.gpu(84, SHARED_BYTES["sm_86"]),
}


def compile_all(launches, chip, jobs=1):
    """A report for each launch."""
    CACHE.mkdir(parents=True, exist_ok=True)
    python = sys.executable if chip in SHARED_BYTES else ASCEND_PYTHON
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    environment |= {"TRITON_CACHE_DIR": str(CACHE), "TRITON_DISABLE_LINE_INFO": "1"}
    command = [python, "-I", Path(__file__).with_name("worker.py"), chip, str(jobs), CACHE]
    output = subprocess.check_output(command, input="\n".join(launches), env=environment, text=True)
    return dict(zip(launches, map(json.loads, output.splitlines()), strict=True))


def fault(report, chip):
    """Why a report fails the check, or None."""
    if "error" in report:
        return report["error"]
    if report.get("retries"):
        return f"overflowed, and was retried {report['retries']} times without double buffering"
    if report.get("scalar_loops"):
        return f"steps through a tile with {report['scalar_loops']} scalar loads or stores"
    if report["peak"].get("shared", 0) > SHARED_BYTES.get(chip, 0):
        return f"needs {report['peak']['shared']} bytes of shared memory"
    return None


def library_kernels():
    """The device functions that no other calls."""
    defined, called = set(), set()
    for path in (ROOT / "kernels" / "triton" / "device").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.FunctionDef):
                defined.add((path.stem, node.name))
            elif isinstance(node, ast.Call) and isinstance(node.func, ast.Name):
                called.add(node.func.id)
    return {f"{module}.{name}" for module, name in defined if name not in called}
