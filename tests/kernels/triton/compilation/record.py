"""Launches as plain data, from running the real ops and the real launch code on meta tensors."""

import json
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from hmops.core.dispatch.execution import DispatchPlan
from hmops.core.dispatch.observers import KernelCall
from hmops.core.primitive import registry, unwrap
from hmops.kernels import triton as backend
from hmops.kernels.triton import chips, launch
from hmops.testing._tangents import tangent_calls

_POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.int8: "*i8",
    torch.int32: "*i32",
    torch.int64: "*i64",
}


class _RunKernels(TorchDispatchMode):
    """Meta tensors would otherwise stop at the shape rules."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.name() not in registry:
            return op(*args, **(kwargs or {}))
        primitive, batch_dims = registry[op.name()], (kwargs or {}).get("batch_dims", 0)
        args = primitive.with_defaults(args)
        plan = DispatchPlan(primitive, args, "triton", batch_dims)
        outputs = plan.run(args)
        self.calls.append(KernelCall(primitive, "triton", args, outputs, batch_dims, plan.chosen))
        return unwrap(outputs)


class Submission(NamedTuple):
    kernel: Any
    grid: tuple[int, ...]
    arguments: dict[str, Any]


def _unspecialised(kernel):
    is_interpreted = hasattr(kernel, "rewrite")
    return (kernel.kwargs["do_not_specialize"] if is_interpreted else kernel.do_not_specialize) or ()


def describe(kernel, arguments):
    """All that triton specialises a kernel on, as a string that is equal for launches which share a binary."""
    signature, constants, aligned = {}, {}, []
    for name in kernel.arg_names:
        value, specialises = arguments[name], name not in _unspecialised(kernel)
        if name.isupper() or value is None or (specialises and isinstance(value, int) and value == 1):
            constants[name] = value
        elif isinstance(value, float):
            signature[name] = "fp32"
        else:
            is_tensor = isinstance(value, torch.Tensor)
            signature[name] = _POINTERS[value.dtype] if is_tensor else "i32" if value < 2**31 else "i64"
            if specialises and (value.storage_offset() * value.element_size() if is_tensor else value) % 16 == 0:
                aligned.append(name)
    options = {name: value for name, value in arguments.items() if name not in kernel.arg_names}
    description = {"signature": signature, "constants": constants, "aligned": aligned, "options": options}
    return json.dumps({"kernel": launch.name_of(kernel), **description})


@contextmanager
def deterministic():
    mode = torch.get_deterministic_debug_mode()
    torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        torch.set_deterministic_debug_mode(mode)


def submissions(function, args, chip, tangents=False):
    """What the forward and backward of a function of meta tensors hand to triton, and if asked their tangents."""
    found = []

    def submit(kernel, grid, device, arguments):
        found.append(Submission(kernel, grid, arguments))

    with (
        mock.patch.object(backend, "unavailable", return_value=None),
        mock.patch.object(chips, "chip_of", return_value=chip),
        mock.patch.object(launch, "submit", submit),
        mock.patch.object(launch, "INTERPRETED", False),
        _RunKernels() as running,
    ):
        outputs = [output for output in function(*args) if output.requires_grad]
        torch.autograd.backward(outputs, [torch.empty_like(output) for output in outputs])
        for call in list(running.calls) if tangents else ():
            for tangent, operands in tangent_calls(call, "triton", torch.empty_like):
                tangent.op(*operands, batch_dims=call.batch_dims)
    return found


def submissions_of(record, dtype, chip, tokens=chips.USUAL_TOKENS):
    args = record.args(dtype, "meta", tokens)
    leaves = [arg.requires_grad_(i < record.differentiable) for i, arg in enumerate(args)]
    return submissions(record.call, leaves, chip, tangents=True)


def on_every_path(record, dtype, chip, tokens):
    """`submissions_of`. The sparse ops have others in deterministic mode, and where fused kernels decline."""
    found = submissions_of(record, dtype, chip, tokens)
    if record.name.startswith(("dsa_sparse_attention", "dsa_kl_loss")):
        for each in (chip, replace(chip, fused_dtypes=())):
            found += submissions_of(record, dtype, each, tokens)
            with deterministic():
                found += submissions_of(record, dtype, each, tokens)
    return found


def launches_of(record, dtype, chip, tokens=chips.USUAL_TOKENS):
    """Each as `describe` gives it."""
    return [describe(kernel, arguments) for kernel, _, arguments in submissions_of(record, dtype, chip, tokens)]
