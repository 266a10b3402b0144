from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

import torch


@dataclass(frozen=True)
class Target:
    """One way to run one backend. tests/kernels/<backend>/targets.py lists them as TARGETS."""

    id: str
    backend: str
    device: str = "cpu"
    dtypes: tuple[torch.dtype, ...] = (torch.float32, torch.bfloat16, torch.float16)
    setup: Callable[[], AbstractContextManager] = nullcontext  # entered around each test
    skip: str | None = None  # why this machine cannot run it
    limited: bool = False  # whether it may decline a valid call
    slow: bool = False  # an interpreter: keep the shapes small
