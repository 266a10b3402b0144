"""The vendor's limits as reasons to decline. Each gives None within the limit, so they chain with `or`."""

from typing import Any

import torch

HALVES = (torch.bfloat16, torch.float16)
POWERS_OF_TWO = (1, 2, 4, 8, 16, 32, 64, 128)


def one_of(name: str, value: Any, *allowed: Any) -> str | None:
    if value in allowed:
        return None
    choices = f"in {', '.join(map(str, allowed))}" if len(allowed) > 1 else f"= {allowed[0]}"
    return f"needs {name} {choices}, not {value}".replace("torch.", "")


def at_most(name: str, value: int, limit: int) -> str | None:
    return None if value <= limit else f"needs {name} up to {limit}, not {value}"


def multiple_of(name: str, value: int, step: int) -> str | None:
    return None if value % step == 0 else f"needs {name} a multiple of {step}, not {value}"
