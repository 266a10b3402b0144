# mypy: allow-untyped-defs
"""One trial launch. Triton imports well where its driver cannot start, or its compiler or C++ headers are missing."""

import functools

import torch
from torch.utils._python_dispatch import _disable_current_modes

import triton
import triton.language as tl
from hmops.kernels.graph_capture import refuse_trial_under_capture
from hmops.kernels.interface import Unusable
from hmops.kernels.triton.launch import launch
from hmops.kernels.triton.loading import is_out_of_memory, summary

_WIDTH, _ROUNDS = 16, 3


@triton.jit
def count_up(target, rounds, WIDTH: tl.constexpr):
    total = tl.zeros((WIDTH,), tl.float32)
    for _ in range(rounds):  # as every kernel has a loop, which Triton 3.2's interpreter cannot run on NumPy 2.4
        total += 1
    tl.store(target + tl.arange(0, WIDTH), total)


@functools.cache
def launch_failure(device: torch.device) -> str | None:
    refuse_trial_under_capture("triton", device)
    with _disable_current_modes():  # `explain` may ask from among fake tensors
        target = torch.zeros(_WIDTH, dtype=torch.float32, device=device)
        try:
            launch(count_up, (1,), target, _ROUNDS, _WIDTH)
        except Unusable as error:
            return str(error)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            target.cpu()  # a fault of the device is no fault of Triton's, and this raises it
            return f"cannot launch a kernel ({summary(error)})"
        return None if target.cpu().tolist() == [_ROUNDS] * _WIDTH else "got a wrong result from a trial kernel"
