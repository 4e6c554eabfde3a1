"""Patching a library without being the one to import it."""

import sys
from collections.abc import Callable, Sequence
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, patch: Callable[[ModuleType], None]) -> None:
    """Calls `patch` on the module: now if it is loaded, or else as soon as it is. It need not exist."""
    if name in sys.modules:
        patch(sys.modules[name])
    elif not any(isinstance(each, _Watcher) and each.name == name for each in sys.meta_path):
        sys.meta_path.insert(0, _Watcher(name, patch))


class _Watcher(MetaPathFinder):
    """Has the other finders find one module, and wraps the loader that they chose."""

    def __init__(self, name: str, patch: Callable[[ModuleType], None]) -> None:
        self.name, self._patch = name, patch

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name:
            return None
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec is not None:
            spec.loader = _PatchingLoader(spec.loader, self._patch)  # type: ignore[assignment]
        return spec


class _PatchingLoader:
    def __init__(self, loader: Any, patch: Callable[[ModuleType], None]) -> None:
        self._loader, self._patch = loader, patch

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self._loader.exec_module(module)
        self._patch(module)
