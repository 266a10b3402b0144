"""Each architecture's warps, stages and tiles, for the kernels that do not take their chip's usual ones.

They were chosen to compile without spills at 16-bit heads of 512 + 64, not by timing. A fused kernel runs only on an
architecture that lists it.
"""

from collections.abc import Mapping
from typing import NamedTuple


class Schedule(NamedTuple):
    """The largest tile of a kernel's heads, slots or keys, and channels. Warps and stages default to the chip's."""

    heads: int = 64
    slots: int = 64
    width: int = 512
    warps: int | None = None
    stages: int | None = None

    def options(self) -> dict[str, int]:
        named = {"num_warps": self.warps, "num_stages": self.stages}
        return {name: value for name, value in named.items() if value is not None}


Schedules = Mapping[str, Schedule]  # by "module.kernel"

# Whole rows, since each gathered piece of a row is a transfer of its own.
ASCEND: Schedules = {
    "gathered.dots": Schedule(heads=128),
    "gathered.weigh": Schedule(),
    "gathered.scatter": Schedule(heads=128),
    "gathered.window_gradients": Schedule(width=128),
    "key_sums.add_terms": Schedule(slots=16),
    "key_sums.sum_terms": Schedule(),
}

_ANY_GPU: Schedules = {
    "gathered.dots": Schedule(width=64),
    "gathered.weigh": Schedule(width=128),
    "gathered.scatter": Schedule(heads=32, width=64),  # atomics' addresses need registers
    "gathered.window_gradients": Schedule(heads=32, width=32),  # narrow, since a band has few tiles of keys
    "key_sums.sum_terms": Schedule(warps=4),
    "selection.select_entries": Schedule(slots=2048),
}
_SM_80: Schedules = {
    "dsa.query_gradients": Schedule(stages=1),
    "gathered.window_gradients": Schedule(heads=32, width=32, stages=1),
    "fused_attention.attend": Schedule(heads=32, slots=32),
    "fused_attention.query_gradients": Schedule(heads=32, slots=16),
    "fused_attention.key_gradients": Schedule(heads=16, slots=32),
    "fused_loss.teacher_masses": Schedule(heads=32, slots=32),
    "fused_loss.divergence": Schedule(slots=32, width=128),
}
_SM_90: Schedules = {
    "dsa.key_gradients": Schedule(stages=1),
    "dsa.query_gradients": Schedule(stages=1),
    "fused_attention.attend": Schedule(),
    "fused_attention.query_gradients": Schedule(slots=32),
    "fused_attention.key_gradients": Schedule(heads=32),
    "fused_loss.teacher_masses": Schedule(),
    "fused_loss.divergence": Schedule(width=128),
}
_SM_100: Schedules = {
    "dsa.attention_lse": Schedule(stages=1),  # triton 3.5 fails on more
    "dsa.divergence": Schedule(slots=16, stages=1),
    "fused_attention.attend": Schedule(slots=32),
    "fused_attention.query_gradients": Schedule(slots=16),
    "fused_attention.key_gradients": Schedule(heads=16),
    "fused_loss.teacher_masses": Schedule(),
    "fused_loss.divergence": Schedule(width=128),
}
_GPUS = {"sm_80": _SM_80, "sm_86": _SM_80, "sm_89": _SM_80, "sm_90": _SM_90, "sm_100": _SM_100}


def of_gpu(architecture: str) -> Schedules:
    return {**_ANY_GPU, **_GPUS.get(architecture, {})}
