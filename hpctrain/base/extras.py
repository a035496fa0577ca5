"""Imports the optional packages that only some jobs need."""

import importlib
from types import ModuleType

from hpctrain.base.errors import InputError


def require_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Import a module, or refuse with a message that starts with `purpose` and names the extra."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(
            f"{purpose} needs {module.partition('.')[0]}. Install it with: "
            f"pip install 'hpctrain[{extra}]'"
        ) from None
