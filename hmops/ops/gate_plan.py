"""The gate's plan: its device, its workers and its stages."""

import functools
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class MegaGatePlan:
    """Immutable and independent of shapes. Results do not depend on it."""

    device: torch.device
    num_workers: int


def build_mega_gate_plan(device: torch.device | str, *, num_workers: int | None = None) -> MegaGatePlan:
    """The cached plan for `device`."""
    return _plan(torch.device(device), num_workers or torch.get_num_threads())


_plan = functools.cache(MegaGatePlan)
