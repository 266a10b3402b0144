"""Optional dependencies, imported on first use."""

import importlib
from types import ModuleType


def safetensors() -> ModuleType:
    _require("numpy", "diagnostics")  # safetensors.torch uses it without declaring it
    return _require("safetensors.torch", "diagnostics")


def pyplot() -> ModuleType:
    return _require("matplotlib.pyplot", "plot")


def _require(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(f"this needs {module.partition('.')[0]}: pip install 'hmops[{extra}]'") from error
