"""Refusing a user's kernel that changes its operands, which autograd and compiled graphs go on to use."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from hmops.core.torch_glue.torch_internals import version_of


def run_without_mutation(op: str, kernel: Callable[[dict[str, Any]], Any], values: dict[str, Any]) -> Any:
    """The kernel's results. Version counters see torch's ops and custom ops, but no store through a pointer."""
    versions = [(name, value, version_of(value)) for name, value in values.items() if isinstance(value, Tensor)]
    results = kernel(values)
    for name, tensor, version in versions:
        if version_of(tensor) != version:
            raise RuntimeError(
                f"{op}: a rule or kernel changed {name} in place, which would make other results wrong. "
                "Have it work on a clone."
            )
    return results
