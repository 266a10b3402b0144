"""Loads the build of the kernels that suits this processor."""

import contextlib
import functools
import importlib
import os
from collections.abc import Iterator
from importlib.machinery import PathFinder
from types import SimpleNamespace

_PACKAGE = "hmops.kernels.cpu"

# The loaded build's functions: one for each HMOPS_EXPORT in src/.
native = SimpleNamespace(isa=None)


@functools.cache
def supported_isas() -> tuple[str, ...]:
    """The instruction sets that were built and that this processor has, fastest first."""
    if not _is_built("probe"):
        return ()
    present = importlib.import_module(f"{_PACKAGE}._probe").isas.split()
    return tuple(isa for isa in present if _is_built(isa))


def _is_built(name: str) -> bool:
    """`importlib.util.find_spec` raises for a module that another thread is in the middle of loading."""
    return PathFinder.find_spec(f"_{name}", importlib.import_module(_PACKAGE).__path__) is not None


def current_isa() -> str | None:
    """The instruction set in use, or None if the kernels are unavailable."""
    return None if load() else native.isa


@functools.cache
def load() -> str | None:
    """Fill `native`, or give the reason why that is impossible."""
    try:
        if not supported_isas():
            return "is not compiled: install hmops with pip where there is a C++ compiler, or run `make build`"
        isa = os.environ.get("HMOPS_CPU_ISA") or supported_isas()[0]
        if isa not in supported_isas():
            return f"cannot use HMOPS_CPU_ISA={isa}: this machine has {', '.join(supported_isas())}"
        _switch_to(isa)
    except ImportError as error:
        return f"failed to load: {error}"
    return None


@contextlib.contextmanager
def using(isa: str) -> Iterator[None]:
    """Run every thread's calls on another supported instruction set for a while."""
    previous = current_isa()
    if previous is None or isa not in supported_isas():
        raise ValueError(f"the cpu backend {load() or f'cannot use {isa} on this machine'}")
    _switch_to(isa)
    try:
        yield
    finally:
        _switch_to(previous)


def _switch_to(isa: str) -> None:
    members = vars(importlib.import_module(f"{_PACKAGE}._{isa}"))
    vars(native).update({name: value for name, value in members.items() if not name.startswith("_")}, isa=isa)
