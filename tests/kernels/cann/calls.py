"""Calls that between them reach every binding."""

from unittest import mock

import torch

import hmops
from hmops.core.dispatch import backends, choice, observers
from hmops.testing._catalogue import RECORDS, VENDOR_SIZED
from hmops.testing._flat import gradients

NAMED = {record.name: record for record in (*RECORDS, *VENDOR_SIZED)}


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
    return [call for call in calls if backend in ("auto", call.backend)]


def every_call():
    """The reference fills in for what cann declines, so that the rest of a record is still reached."""
    with mock.patch.dict(backends.ORDER, cpu=("cann",)), mock.patch.object(choice, "warn_once"):
        calls = [call for record in NAMED.values() for call in primitive_calls(record, "auto")]
        calls += primitive_calls(NAMED["mhc_pre-4x256"], "auto", torch.bfloat16)  # the fused op takes no float16
    return [call for call in calls if call.backend == "cann"]
