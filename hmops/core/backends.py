"""The backends, their order on each device, and the switch that forces one."""

import importlib
import os
import threading
from types import ModuleType

AUTO = "auto"
REFERENCE = "reference"
BUILT_IN = ("cpu", "triton", "cann")
ORDER = {"cpu": ("cpu",), "cuda": ("triton",), "npu": ("cann", "triton")}

known_names = {AUTO, REFERENCE, *BUILT_IN}


class BackendError(RuntimeError):
    """The forced backend cannot serve a call."""


class _Forced(threading.local):
    def __init__(self) -> None:
        self.name = os.environ.get("HMOPS_BACKEND") or AUTO


forced = _Forced()


class backend:
    """Force every op called in this thread, and its backward, onto one backend.

    `name` is "cpu", "triton", "cann", "reference", one given to `register_kernel`, or "auto" to force none.
    A call that the backend cannot serve raises `BackendError`.
    """

    def __init__(self, name: str) -> None:
        if name not in known_names:
            raise ValueError(unknown_backend(name))
        self._name = name
        self._outer: list[str] = []

    def __enter__(self) -> None:
        self._outer.append(forced.name)
        forced.name = self._name

    def __exit__(self, *exception: object) -> None:
        forced.name = self._outer.pop()


def unknown_backend(name: str) -> str:
    return f"unknown backend {name!r}, expected one of {', '.join(sorted(known_names))}"


def load(name: str) -> ModuleType:
    """A built-in backend's package. Loading on first use keeps torch_npu and triton out of `import hmops`."""
    return importlib.import_module(f"hmops.kernels.{name}")
