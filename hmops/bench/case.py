"""What a workload is. Each family lists its own in `workloads.py`, and a user's op gets some from its `example`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

import hmops

BF16 = torch.bfloat16
Program = Callable[..., Tensor]


@dataclass
class Case:
    inputs: list[Tensor]  # all are differentiated
    ours: Program
    eager: Program
    per_token: int = 1  # how many of the first inputs hold tokens rather than parameters
    compiles: bool = True
    rivals: dict[str, Program] = field(default_factory=dict)

    def baselines(self) -> dict[str, Program]:
        baselines = {"eager": self.eager, **self.rivals}
        if self.compiles:
            baselines["compiled"] = torch.compile(self.eager, fullgraph=True, dynamic=False)
        return baselines


Builder = Callable[..., Case]  # the first argument, where it is given one, is the count of tokens


class Workloads(NamedTuple):
    """A field for each suite. The goals are for two AVX2 cores."""

    speed: Mapping[str, tuple[Builder, float]] = {}  # with the goal
    also_compiled: Sequence[str] = ()  # those of `speed` in which hmops is timed compiled too
    shapes: Mapping[str, Builder] = {}
    small: Sequence[Builder] = ()
    vmap: Mapping[str, Builder] = {}
    growth: Mapping[str, tuple[Builder, int, int]] = {}  # the tokens, and the work's growth at ten times as many
    peak: Mapping[str, tuple[Builder, int, int]] = {}  # the tokens, and the MiB allowed
    tangents: Mapping[str, tuple[Builder, float, float]] = {}  # with the goals of jvp and of jvp(grad), compiled


def same_call(plain: ModuleType, inputs: list[Tensor], run: Callable[..., Tensor], per_token: int = 1) -> Case:
    """`run` takes hmops or `plain` first."""
    return Case(inputs, lambda *args: run(hmops, *args), lambda *args: run(plain, *args), per_token)
