"""Packages that only some jobs need."""

import importlib
from types import ModuleType

from hpctrain.base.errors import InputError


def require_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """The module, or one line that says what to install. `purpose` starts that line."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{purpose} needs {module.partition('.')[0]}. Install it with: "
            f"pip install 'hpctrain[{extra}]'"
        ) from None
