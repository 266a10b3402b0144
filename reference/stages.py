"""Names for intermediate values, so that a replay can show them without a second copy of the formulas."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

Listener = Callable[[str, Tensor, int | None], None]
View = Callable[[Tensor], Tensor]


class _State(threading.local):
    def __init__(self) -> None:
        self.listener: Listener | None = None
        self.first_row: int | None = None


_state = _State()


def stage(name: str, value: Tensor, view: View | None = None) -> Tensor:
    """`value` itself. A replay is shown it under the stage's `name`, through `view` if there is one."""
    if _state.listener is not None:
        _state.listener(name, value if view is None else view(value), _state.first_row)
    return value


@contextmanager
def piece_from(first_row: int) -> Iterator[None]:
    """The stages inside cover only some of the call's rows, from this one on."""
    _state.first_row = first_row
    try:
        yield
    finally:
        _state.first_row = None


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    outer, _state.listener = _state.listener, listener
    try:
        yield
    finally:
        _state.listener = outer
