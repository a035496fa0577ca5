"""Public names that import their module on first use, so that torch loads only when needed."""

import importlib
from collections.abc import Callable
from typing import Any


def exporting(package: str, modules: dict[str, str]) -> Callable[[str], Any]:
    """A module-level `__getattr__` that finds each name in its module."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(modules[name]), name)

    return find
