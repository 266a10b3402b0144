"""Compiling launches in the right environment, and judging the reports."""

import ast
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import torch

from hmops.kernels.triton import chips

ROOT = Path(__file__).resolve().parents[4]
ASCEND_PYTHON = ROOT / os.environ.get("ASCEND_VENV", ".venv-ascend") / "bin" / "python"
CACHE = ROOT / "build" / "triton"
# Shared memory for one program. sm_86 has the least of any GPU that the backend accepts.
SHARED_BYTES = {"sm_80": 166912, "sm_90": 232448, "sm_100": 232448, "sm_86": 101376}
MULTIPROCESSORS = {"sm_80": 108, "sm_90": 132, "sm_100": 148, "sm_86": 84}
TENSOR_MEMORY_COLUMNS = 512  # on sm_100
LARGE = 2**20  # elements
LARGE_PRODUCT = 2**17  # a tile's rows × columns × depth
CHIPS = {
    "Ascend910B2": chips.ascend(24),
    "Ascend910_9391": chips.ascend(24),
    **{name: chips.gpu(cores, SHARED_BYTES[name], name) for name, cores in MULTIPROCESSORS.items()},
}


def compile_all(launches, chip, jobs=1, triton=None):
    """A report for each launch. `triton` is a folder with another release for CUDA than the installed one."""
    CACHE.mkdir(parents=True, exist_ok=True)
    python = sys.executable if chip in SHARED_BYTES else ASCEND_PYTHON
    environment = {name: value for name, value in os.environ.items() if name not in ("TRITON_INTERPRET", "PYTHONPATH")}
    environment |= {"PYTHONPATH": str(triton)} if triton else {}
    environment |= {"TRITON_CACHE_DIR": str(CACHE), "TRITON_DISABLE_LINE_INFO": "1"}
    command = [python, "-s", Path(__file__).with_name("worker.py"), chip, str(jobs), CACHE]
    output = subprocess.check_output(command, input="\n".join(launches), env=environment, text=True)
    return dict(zip(launches, map(json.loads, output.splitlines()), strict=True))


def fault(report, chip, dtype=None):
    """Why a report fails the check, or None. `dtype` is that of the case's activations."""
    if "error" in report:
        return report["error"]
    if report.get("retries"):
        return f"overflowed, and was retried {report['retries']} times without double buffering"
    if report.get("scalar_loops"):
        return f"steps through a tile with {report['scalar_loops']} scalar loads or stores"
    if report.get("doubled_atomics"):
        return "has an atomic that both vector cores would run"
    if dtype == torch.bfloat16 and report["slow_products"]:
        where = "with no tensor-core instruction" if chip in SHARED_BYTES else "in float32"
        return f"has {report['slow_products']} products {where}"
    if chip == "sm_90" and dtype == torch.bfloat16 and report["without_wgmma"] >= LARGE_PRODUCT:
        return f"has a product of {report['without_wgmma']} terms with no wgmma"
    if report.get("spilled"):
        return f"spills {report['spilled']} bytes of registers in each thread"
    if report["peak"].get("shared", 0) > SHARED_BYTES.get(chip, 0):
        return f"needs {report['peak']['shared']} bytes of shared memory"
    if report["peak"].get("tensor_memory", 0) > TENSOR_MEMORY_COLUMNS:
        return f"needs {report['peak']['tensor_memory']} columns of tensor memory"
    return None


def idleness(submission, chip):
    """Why a launch over a large tensor leaves more than a tenth of the chip's cores idle, or None."""
    largest = max(value.numel() for value in submission.arguments.values() if isinstance(value, torch.Tensor))
    programs, cores = math.prod(submission.grid), CHIPS[chip].cores
    return f"has {programs} programs for {cores} cores" if largest >= LARGE and programs < 0.9 * cores else None


def for_other_chips(chip):
    """Kernels that run only where they have a schedule, and have none on this chip."""
    optional = {name for name in library_kernels() if name.startswith("fused")}
    optional |= {"selection.select_entries", "key_sums.add_terms"}
    return optional - set(CHIPS[chip].schedules)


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
