"""Extending a module of torch that is slow to import, without importing it."""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def when_imported(name: str, callback: Callable[[], object]) -> None:
    """Call back as soon as the module `name` has been imported, which may be now."""
    if name in sys.modules:
        callback()
    else:
        _watcher.callbacks[name] = callback
        if _watcher not in sys.meta_path:
            sys.meta_path.insert(0, _watcher)


class _Watcher:
    """A finder that finds nothing itself. It stays on the path, which another thread may be walking."""

    def __init__(self) -> None:
        self.callbacks: dict[str, Callable[[], object]] = {}

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name not in self.callbacks:
            return None
        others = [finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            spec.loader = _ThenCallBack(spec.loader, self.callbacks[name])
        return spec


class _ThenCallBack:
    def __init__(self, loader: Any, callback: Callable[[], object]) -> None:
        self.loader, self.callback = loader, callback

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.callback()


_watcher = _Watcher()
