"""Whether Inductor can run here, and a small training step with which `hmops check` tries it."""

import os
import shutil
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

import hmops
from hmops.core.dispatch import backends, observers

_TOKENS, _WIDTH, _STREAMS, _EXPERTS, _TOP_K = 32, 128, 4, 4, 2
# Graphs warm up on the first step and record the second. A replay of stale groups would show in the others.
_GROUP_ENDS = [8, 32], [16, 32], [1, 20], [31, 32], [0, 9]
_TOLERANCE = 2**-5  # of a result's largest element. The kernels are the same, but some add in no fixed order.


def why_no_inductor(device: torch.device) -> str | None:
    if not shutil.which(os.environ.get("CXX", "g++")):  # someone who installed a wheel may have none
        return "Inductor needs a C++ compiler"
    if device.type == "cpu":
        return None
    if os.environ.get("TRITON_INTERPRET") == "1":
        return "Inductor does not run under TRITON_INTERPRET=1"
    reason = backends.load("triton").unavailable(device)
    return reason and f"Inductor writes Triton, and that backend {reason}"


class Step(NamedTuple):
    results: dict[str, Tensor]
    calls: int  # of our ops from Python, and so not from a graph


class Outcome(NamedTuple):
    fault: str | None
    replayed: int  # how many of the last step's calls
    calls: int


def compare_with_eager(device: torch.device, mode: str) -> Outcome:
    """Runs a few steps under torch.compile's `mode`, each with other operands and groups."""
    torch.compiler.reset()
    compiled = torch.compile(_block, fullgraph=True, mode=mode)
    pairs = list(zip(_steps(_block, device), _steps(compiled, device), strict=True))
    faults = (
        f"{name} differs from eager code's by up to {gap:.3g} in step {number}"
        for number, (eager, step) in enumerate(pairs, 1)
        for name, expected in eager.results.items()
        if not (gap := (step.results[name] - expected).abs().max()) <= _TOLERANCE * expected.abs().max()
    )
    eager, last = pairs[-1]
    return Outcome(next(faults, None), eager.calls - last.calls, eager.calls)


def _block(streams: Tensor, weights: dict[str, Tensor], host_ends: Tensor) -> Tensor:
    """The experts' groups stay on the device. The projection's are on the host, and it overwrites a main_grad."""
    x, h_post, h_res, residual = hmops.mhc_pre(streams, weights["phi"], weights["alpha"], weights["beta"], _STREAMS)
    x = hmops.grouped_matmul(2 * x, weights["projection"], None, host_ends, gemm_fusion=True)
    _, shares, experts = hmops.mega_gate(x, weights["gate"], weights["bias"], top_k=_TOP_K, routed_scaling_factor=1.0)
    x = hmops.moe_experts(x, experts, shares, weights["gate_up"], weights["down"])
    return hmops.mhc_post(x, residual, h_post, h_res, _STREAMS)


def _steps(block: Callable[..., Tensor], device: torch.device) -> Iterator[Step]:
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int, scale: float = _WIDTH**-0.5, dtype: torch.dtype = torch.bfloat16) -> Tensor:
        return (scale * torch.randn(shape, generator=generator)).to(device, dtype).requires_grad_()

    branches = _STREAMS * (_STREAMS + 2)
    trained = {
        "phi": draw(branches, _STREAMS * _WIDTH, dtype=torch.float32),
        "alpha": draw(3, dtype=torch.float32),
        "beta": draw(branches, dtype=torch.float32),
        "projection": draw(2, _WIDTH, _WIDTH),
        "gate": draw(_EXPERTS, _WIDTH),
        "gate_up": draw(_EXPERTS, _WIDTH, 2 * _WIDTH),
        "down": draw(_EXPERTS, _WIDTH, _WIDTH),
    }
    weights = trained | {"bias": torch.zeros(_EXPERTS, device=device)}
    main_grad = torch.zeros(2, _WIDTH, _WIDTH, device=device)
    vars(trained["projection"]).update(main_grad=main_grad, overwrite_main_grad=True)
    for ends in _GROUP_ENDS:
        streams, cotangent = (draw(_TOKENS, _STREAMS * _WIDTH, scale=1) for _ in range(2))
        calls: list[observers.KernelCall] = []
        with observers.observe(calls.append):
            y = block(streams, weights, torch.tensor(ends))
            gradients = torch.autograd.grad(y, [streams, *trained.values()], cotangent.detach())
        results = {"the output": y, "main_grad": main_grad}
        results |= {f"{name}'s gradient": found for name, found in zip(["x", *trained], gradients, strict=True)}
        yield Step(
            {name: found.detach().to("cpu", torch.float32, copy=True) for name, found in results.items()}, len(calls)
        )
