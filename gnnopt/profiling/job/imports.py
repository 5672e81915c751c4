"""Acts when the script imports a package, so that all it does beforehand, such as setting variables, still counts."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class Importing:
    """A finder that finds nothing itself. `before` and `after` each give what to call, by the name of a module."""

    def __init__(self, before: dict[str, Callable[[], None]], after: dict[str, Callable[[], None]]) -> None:
        self._before, self._after = before, after
        for name in [name for name in after if name in sys.modules]:
            after.pop(name)()
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._before and name not in self._after:
            return None
        others = (x for x in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(x, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec and spec.loader:
            spec.loader = _Loader(self, spec, spec.loader)  # type: ignore[assignment]
        return spec

    def load(self, name: str, loader: Any, module: ModuleType) -> None:
        if name in self._before:
            self._before[name]()
        loader.exec_module(module)
        if name in self._after:
            self._after.pop(name)()


class _Loader:
    """Stands in only until the module runs. A script that merely looks for a package sets nothing off."""

    def __init__(self, importing: Importing, spec: ModuleSpec, real: Any) -> None:
        self._importing, self._spec, self._real = importing, spec, real

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._spec.loader = self._real
        self._importing.load(self._spec.name, self._real, module)
