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
    may_decline: Callable[[str, str], bool] | None = None  # whether a primitive is rightly declined for that reason
    only: str = ""  # a regular expression for the ids of the tests that it runs
    slow: bool = False  # an interpreter: keep the shapes small

    @property
    def limited(self):
        return self.may_decline is not None
