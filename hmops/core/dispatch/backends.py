"""The backends, their order on each device, and the switch that forces one."""

import importlib
import os
import sys
import threading
from contextvars import ContextVar
from types import ModuleType

import torch

from hmops.core.torch_glue.torch_internals import hidden_from_dynamo

AUTO = "auto"
REFERENCE = "reference"
RULE = "rule"  # in place of a backend's name: a `jvp`, `hvp` or fusion rule, whose ops choose their own
BUILT_IN = ("cpu", "triton", "cann")
ORDER = {"cpu": ("cpu",), "cuda": ("triton",), "npu": ("cann", "triton")}

known_names = {AUTO, REFERENCE, *BUILT_IN}


class BackendError(RuntimeError):
    """The forced backend cannot serve a call."""


# The open `backend` blocks of this thread or asyncio task, innermost last.
_blocks: ContextVar[tuple["backend", ...]] = ContextVar("hmops.backend", default=())
_DEFAULT = os.environ.get("HMOPS_BACKEND") or AUTO
_this_module = sys.modules[__name__]


def __getattr__(name: str) -> str:
    """Dynamo cannot read a ContextVar, but it reads a module's attributes for real, and guards on them."""
    if name != "outside_the_trace":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return blocks[-1]._name if (blocks := _blocks.get()) else _DEFAULT


class _Forced(threading.local):
    def __init__(self) -> None:
        self.traced_blocks: tuple[str, ...] = ()  # those inside the code that Dynamo is tracing

    @property
    def name(self) -> str:
        if not torch.compiler.is_dynamo_compiling():
            return blocks[-1]._name if (blocks := _blocks.get()) else _DEFAULT
        return self.traced_blocks[-1] if self.traced_blocks else _this_module.outside_the_trace


forced = _Forced()


class backend:
    """Force every op called in this thread or asyncio task, and its backward, onto one backend.

    `name` is "cpu", "triton", "cann", "reference", one given to `register_kernel`, or "auto" to force none.
    A call that the backend cannot serve raises `BackendError`.
    """

    def __init__(self, name: str) -> None:
        if name not in known_names:
            raise ValueError(unknown_backend(name))
        self._name = name

    @hidden_from_dynamo  # compiled as a frame of its own, it would miss the eager code after a graph break
    def __enter__(self) -> None:
        if torch.compiler.is_dynamo_compiling():
            forced.traced_blocks += (self._name,)
        else:
            _blocks.set((*_blocks.get(), self))

    @hidden_from_dynamo
    def __exit__(self, *exception: object) -> None:
        if torch.compiler.is_dynamo_compiling():
            forced.traced_blocks = forced.traced_blocks[:-1]
        elif self in (blocks := _blocks.get()):  # else another task entered it
            last = len(blocks) - 1 - blocks[::-1].index(self)
            _blocks.set(blocks[:last] + blocks[last + 1 :])


def unknown_backend(name: str) -> str:
    return f"unknown backend {name!r}, expected one of {', '.join(sorted(known_names))}"


def load(name: str) -> ModuleType:
    """A built-in backend's package. Loading on first use keeps torch_npu and triton out of `import hmops`."""
    return importlib.import_module(f"hmops.kernels.{name}")
