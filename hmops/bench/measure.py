"""Clocks and scales."""

import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import torch
from torch import Tensor

import hmops
from hmops.bench.case import Case, Program

MIB = 2**20
_SHORTEST_SAMPLE = 0.02  # seconds; a quicker call is repeated within one sample


def median_seconds(contenders: Mapping[str, Callable[[], Any]], device: torch.device, rounds: int) -> dict[str, float]:
    """The contenders take turns, so that a slow spell of the machine falls on all of them."""

    def clock(run: Callable[[], Any], repeats: int) -> float:
        start = time.perf_counter()
        for _ in range(repeats):
            run()
        if device.type != "cpu":
            torch.accelerator.synchronize(device)
        return (time.perf_counter() - start) / repeats

    warm = {name: min(clock(run, 1) for _ in range(2)) for name, run in contenders.items()}
    repeats = {name: max(1, int(_SHORTEST_SAMPLE / seconds)) for name, seconds in warm.items()}
    samples = [{name: clock(run, repeats[name]) for name, run in contenders.items()} for _ in range(rounds)]
    return {name: statistics.median(sample[name] for sample in samples) for name in contenders}


def training_step(program: Program, inputs: list[Tensor]) -> Callable[[], tuple[Tensor, ...]]:
    """Forward and backward, with the same cotangent for every program."""
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    cotangents: list[Tensor] = []

    def step() -> tuple[Tensor, ...]:
        output = program(*leaves)
        if not leaves:
            return (output,)
        if not cotangents:
            cotangents.append(torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).to(output))
        return output, *torch.autograd.grad(output, leaves, cotangents)

    return step


def relative_error(found: Any, expected: Any) -> float:
    pairs = [(a.detach().cpu().double(), b.detach().cpu().double()) for a, b in zip(found, expected, strict=True)]
    return torch.stack([(a - b).norm() / b.norm().clamp(min=1e-6) for a, b in pairs]).max().item()


def saved_bytes(program: Program, inputs: list[Tensor]) -> int:
    """What forward keeps alive for backward, the inputs included, each buffer counted once."""
    storages = {}

    def pack(tensor: Tensor) -> Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        program(*(tensor.detach().requires_grad_() for tensor in inputs))
    return sum(storages.values())


def peak_growth(build: Callable[..., Case], tokens: int, device: torch.device, backend: str = "auto") -> int:
    """The bytes by which one step raises the peak, in a new process, whose allocator has nothing to reuse."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(partial(_peak_growth, build, tokens, device, backend)).result()


def can_measure_peak(device: torch.device) -> bool:
    return device.type != "cpu" or sys.platform == "linux"


def _peak_growth(build: Callable[..., Case], tokens: int, device: torch.device, backend: str) -> int:
    with device:
        warm_up, case = build(64), build(tokens)
    with hmops.backend(backend):
        training_step(warm_up.ours, warm_up.inputs)()  # loading code is no part of the op's memory
        before = _reset_peak(device)
        training_step(case.ours, case.inputs)()
    return _peak(device) - before


def _reset_peak(device: torch.device) -> int:
    if device.type == "cpu":
        with open("/proc/self/clear_refs", "w") as control:
            control.write("5")
    else:
        torch.get_device_module(device).reset_peak_memory_stats(device)
    return _peak(device)


def _peak(device: torch.device) -> int:
    if device.type != "cpu":
        return torch.get_device_module(device).max_memory_allocated(device)
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))
