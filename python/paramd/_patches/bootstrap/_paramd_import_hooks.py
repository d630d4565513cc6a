"""Calls functions when modules are imported, and imports nothing before that."""

from __future__ import annotations

import importlib
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any


class ImportHooks:
    """A finder for the front of `sys.meta_path`. Functions are named as "module:function".

    Args:
        after_import: The function to call after each module has run. If it fails, so does the
            import. If the function's own package caused the import, the call comes after it.
        stand_ins: The function that fills a package's modules if the package is not installed, and
            the version to show. It gets an empty module, and raises ImportError if it has no such.
    """

    def __init__(
        self, after_import: Mapping[str, str], stand_ins: Mapping[str, tuple[str, str]]
    ) -> None:
        self._after_import = after_import
        self._stand_ins = stand_ins
        self._missing: set[str] = set()
        self._own_packages = {_package(name.split(":")[0]) for name in after_import.values()}
        self._thread = _ThreadState()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        package = _package(name)
        if name != package and package in self._missing:
            return self._stand_in(name)
        if not (
            name in self._after_import or name in self._stand_ins or package in self._own_packages
        ):
            return None
        spec = self._ask_other_finders(name, path, target)
        # A plain folder of that name, which may hold configs, has no loader.
        if spec is not None and spec.loader is not None:
            self._missing.discard(name)
            spec.loader = _WatchedLoader(spec.loader, self._execute)  # type: ignore[assignment]
        elif name in self._stand_ins:
            self._missing.add(name)
            return self._stand_in(name)
        return spec

    def _ask_other_finders(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None
    ) -> ModuleSpec | None:
        # An earlier finder has declined already, or is the one that is asking us.
        finders: list[Any] = sys.meta_path
        for finder in finders[finders.index(self) + 1 :]:
            if hasattr(finder, "find_spec"):
                spec: ModuleSpec | None = finder.find_spec(name, path, target)
                if spec is not None:
                    return spec
        return None

    def _stand_in(self, name: str) -> ModuleSpec:
        fill, version = self._stand_ins[_package(name)]

        def execute(module: ModuleType) -> None:
            vars(module)["__version__"] = version
            _load(fill)(module)

        loader: Any = SimpleNamespace(create_module=lambda _: None, exec_module=execute)
        return ModuleSpec(name, loader, is_package=True)

    def find_distributions(self, context: Any = None) -> list[Any]:
        """Lets importlib.metadata find a stand-in by name, as a check for the package does."""
        if (name := str(getattr(context, "name", None))) not in self._stand_ins:
            return []
        spec = self._ask_other_finders(name, None, None)
        if spec is not None and spec.loader is not None:
            return []
        from importlib.metadata import Distribution

        files = {"METADATA": f"Name: {name}\nVersion: {self._stand_ins[name][1]}\n"}
        members = {"read_text": staticmethod(files.get), "locate_file": staticmethod(Path)}
        return [type("StandIn", (Distribution,), members)()]

    def _execute(self, loader: Any, module: ModuleType) -> None:
        name, thread = module.__name__, self._thread
        is_own = _package(name) in self._own_packages
        thread.own_imports += is_own
        try:
            loader.exec_module(module)
        finally:
            thread.own_imports -= is_own
        if name in self._after_import:
            thread.due.append(self._after_import[name])
        while thread.due and not thread.own_imports:
            try:
                _load(thread.due.pop(0))()
            except RuntimeError as error:  # Transformers' lazy imports would hide its message.
                raise ImportError(str(error)) from error


class _ThreadState(threading.local):
    def __init__(self) -> None:
        self.own_imports = 0  # How many modules of the functions' packages are being imported.
        self.due: list[str] = []


class _WatchedLoader:
    """Takes a loader's place until the module runs."""

    def __init__(self, loader: Any, execute: Callable[[Any, ModuleType], None]) -> None:
        self._loader = loader
        self._execute = execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        module.__loader__ = self._loader
        if module.__spec__ is not None:
            module.__spec__.loader = self._loader
        self._execute(self._loader, module)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _load(name: str) -> Any:
    module, function = name.split(":")
    return getattr(importlib.import_module(module), function)
