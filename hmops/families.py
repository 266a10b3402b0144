"""Finding what each family of ops keeps in a file of a given name, so that nothing has to list the families."""

import importlib.util
import pkgutil
from pathlib import Path
from types import ModuleType

from hmops.kernels.interface import Kernel

_PACKAGE = Path(__file__).parent
FAMILIES = tuple(module.name for module in pkgutil.iter_modules([str(_PACKAGE / "ops")]) if module.ispkg)


def modules_named(name: str) -> list[ModuleType]:
    """Such as "cases", from each family that has the file."""
    return _import_those_present([f"ops.{family}.{name}" for family in FAMILIES])


def kernels_of(backend: str) -> dict[str, list[Kernel]]:
    """By the primitive's name, from each family's file in the backend's folder. That gives one kernel or a list."""
    modules = _import_those_present([f"kernels.{backend}.{family}" for family in FAMILIES])
    entries = [entry for module in modules for entry in module.KERNELS.items()]
    return {name: [listed] if isinstance(listed, Kernel) else listed for name, listed in entries}


def _import_those_present(names: list[str]) -> list[ModuleType]:
    return [importlib.import_module(f"hmops.{name}") for name in names if importlib.util.find_spec(f"hmops.{name}")]
