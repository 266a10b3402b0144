"""Names for intermediate values, so that a replay can show them without a second copy of the formulas."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from torch import Tensor

Listener = Callable[[str, Tensor], None]
View = Callable[[Tensor], Tensor]


class _State(threading.local):
    def __init__(self) -> None:
        self.listener: Listener | None = None


_state = _State()


def stage(name: str, value: Tensor, view: View | None = None) -> Tensor:
    """`value` itself. A replay is shown it, through `view` if there is one."""
    if _state.listener is not None:
        _state.listener(name, value if view is None else view(value))
    return value


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    outer, _state.listener = _state.listener, listener
    try:
        yield
    finally:
        _state.listener = outer
