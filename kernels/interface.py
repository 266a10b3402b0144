"""What a backend hands to the core, and what it is told about a call.

A backend package has two functions: `unavailable(device)` gives the reason why it cannot run there, or None, and
`kernels()` maps each primitive's name to its `Kernel`s, best first. If some are for certain chips only, `chip()` names
the one that is present. docs/internals/architecture.md has the whole protocol.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch


class Spec(NamedTuple):
    """A tensor's shape and dtype, without its data. Shape rules receive these and return them."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device | None = None

    @property
    def ndim(self) -> int:
        return len(self.shape)


class Kernel(NamedTuple):
    """The functions name the primitive's arguments that they want, in any order.

    `run` returns its results, or fills them in if it has a parameter `out`. `declines` sees Specs in place of tensors,
    and gives the reason why `run` cannot serve the call, or None. `defers` likewise gives the reason why a later
    backend's kernel, if there is one, would be cheaper. With `takes_samples`, vmap's axis stays in front of every
    tensor, for one call instead of a loop. A built-in op's value checks must then read only its
    `host_inputs`.

    `chips` are those that it is written for, or empty for all of its backend's. `rounds_inside` says that it holds
    intermediate results in the call's narrowest dtype, for which checks and replays then allow. `name` tells it from
    the backend's other kernels for the op.

    `result_form` is for a kernel that may give other results than the reference's, where the op allows several
    equivalent ones. It takes the reference's outputs as a tuple and gives them as this kernel would, for checks and
    replays to compare. `reads_lists` says that it brings the primitive's `host_inputs` to the host, wherever they lie,
    so that no device graph can hold it.
    """

    run: Callable[..., Any]
    declines: Callable[..., str | None] | None = None
    takes_samples: bool = False
    defers: Callable[..., str | None] | None = None
    chips: tuple[str, ...] = ()
    rounds_inside: bool = False
    name: str = ""
    result_form: Callable[..., Any] | None = None
    reads_lists: bool = False


class Unusable(RuntimeError):
    """A kernel has found, only as it ran, that this installation cannot serve the call. It has changed no argument.

    The message follows the backend's name, as in "failed to compile ...". The call then goes to the next kernel.
    """
