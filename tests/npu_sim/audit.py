"""What hmops must not ask of an NPU: a host sync, an op that torch_npu lacks, or one that runs on the AI CPU."""

import functools
import re
import sys
import zipfile
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import torch

ROOT = Path(__file__).parents[2]
SYNC = "waits for the device"

_FLOATS = {torch.float32, torch.float16, torch.bfloat16}
_UP_TO_INT32 = {*_FLOATS, torch.int32, torch.int8, torch.uint8}
# The dtypes that stay on the AI Core of an A2 or A3, from the op_api sources in CANN's ops-math and ops-nn.
_ON_THE_AI_CORE = {
    "_cummax_helper": set(),
    "searchsorted": set(),
    "sort": _FLOATS,
    "cumsum": {*_FLOATS, torch.int32},
    "sign": {*_FLOATS, torch.int32},
    "floor_divide": _UP_TO_INT32,
    "scatter": _UP_TO_INT32,
    "scatter_add": _UP_TO_INT32,
}
# The tests and the test kit, which make operands and read results back, as any user may.
_NOT_AUDITED = re.compile(r"tests/|hmops/(testing/|cli/|tolerance/|ops/\w+/\w*cases\.py)")


class Finding(NamedTuple):
    file: str
    line: int
    fault: str

    def __str__(self):
        return f"{self.file}:{self.line} {self.fault}"


_findings = []
_compiled_blocks = []


@functools.cache
def implemented_ops():
    """The aten ops that the torch_npu wheel registers. It runs any other on the CPU, after a sync."""
    wheels = list(ROOT.glob("build/torch_npu/torch_npu-*.whl"))
    if not wheels:
        raise FileNotFoundError("the simulated NPU needs torch_npu's wheel: run `make torch-npu-wheel`")
    with zipfile.ZipFile(wheels[0]) as wheel:
        text = wheel.read("torch_npu/csrc/aten/npu_native_functions_by_codegen.yaml").decode()
    return set(re.findall(r"^(?:- |- func: |  func: )([\w.]+)(?:\(|$)", text.partition("\nsupported:")[2], re.M))


def note_sync(cause):
    _note(f"{SYNC} for {cause}")


def note_op(op, operands, results):
    name = op.name().removeprefix("aten::")
    family = op.overloadpacket.__name__.rstrip("_")
    if name not in implemented_ops():
        _note(f"uses {name}, which torch_npu lacks")
    elif family in _ON_THE_AI_CORE and (dtype := (results or operands)[0].dtype) not in _ON_THE_AI_CORE[family]:
        _note(f"sends {name} of {dtype} to the AI CPU")
    elif any(tensor.dtype == torch.float64 and not tensor.is_cpu for tensor in (*operands, *results)):
        _note(f"uses {name} in float64, which the AI Core lacks")


def _note(fault):
    if place := _audited_caller() or (_compiled_blocks and ("a compiled graph", 0)):
        _findings.append(Finding(*place, fault))


def _audited_caller():
    """The line of hmops that asked. The reference answers for itself only where a kernel or an op borrows from it."""
    frame, in_reference = sys._getframe(), None
    while frame := frame.f_back:
        file = _in_checkout(frame.f_code.co_filename)
        if file is None or file in ("tests/npu_sim/audit.py", "tests/npu_sim/device.py"):
            continue
        if file.startswith("reference/"):
            in_reference = in_reference or (file, frame.f_lineno)
        elif _NOT_AUDITED.match(file) or (in_reference and file.startswith("hmops/core/")):
            return None
        else:
            return in_reference or (file, frame.f_lineno)
    return None


@functools.cache
def _in_checkout(filename):
    path = Path(filename).resolve()
    file = path.relative_to(ROOT).as_posix() if path.is_relative_to(ROOT) else ""
    return file if file.startswith(("hmops/", "kernels/", "reference/", "tests/")) else None


@contextmanager
def of_compiled_code():
    """A graph's ops have no line of hmops above them. So in this block every op is audited, whoever asked for it."""
    _compiled_blocks.append(None)
    try:
        yield
    finally:
        _compiled_blocks.pop()


@contextmanager
def recorded():
    """Takes the findings of a block away from any `enforced` around it."""
    start, found = len(_findings), []
    try:
        yield found
    finally:
        found += _findings[start:]
        del _findings[start:]


@contextmanager
def enforced(*may_sync):
    """Fails if the block has a finding, other than a sync in one of these files."""
    with recorded() as found:
        yield
    faults = {str(finding) for finding in found if not (finding.file in may_sync and finding.fault.startswith(SYNC))}
    assert not faults, "\n".join(sorted(faults))
