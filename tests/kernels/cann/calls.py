"""Calls that between them reach every binding."""

import torch

import hmops
from hmops.cli.check_cases import CASES
from hmops.core import observers
from hmops.testing._catalogue import RECORDS
from hmops.testing._flat import gradients

NAMED = {record.name: record for record in (*RECORDS, *CASES)}


def primitive_calls(record, backend="cann", dtype=torch.float16):
    """Run forward and backward as far as `backend` serves them, and give what it was asked."""
    operands = record.args(dtype)
    for operand in operands[: record.differentiable]:
        operand.requires_grad_()
    calls = []
    with hmops.backend(backend), observers.observe(calls.append):
        try:
            outputs = record.call(*operands)
            gradients(outputs, operands, [torch.randn_like(out) if out.requires_grad else None for out in outputs])
        except hmops.BackendError:
            pass
    return [call for call in calls if call.backend == backend]


def every_call():
    return [call for record in NAMED.values() for call in primitive_calls(record)]
