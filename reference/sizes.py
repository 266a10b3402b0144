"""The larger and the smaller of two sizes, with no guard if either is symbolic.

Dynamo does that for Python's own max and min, and in torch 2.9 it cannot trace torch.sym_max of two constants.
"""

from typing import Any

import torch


def larger(a: Any, b: Any) -> Any:
    return max(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_max(a, b)


def smaller(a: Any, b: Any) -> Any:
    return min(a, b) if torch.compiler.is_dynamo_compiling() else torch.sym_min(a, b)
