"""Finds the user's code from `package.module:name` or `file.py:name`."""

import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any

from hpctrain.errors import InputError, near_choices
from hpctrain.settings.values import is_object


def find(setting: str, reference: str) -> Callable[..., Any]:
    """The function or class that `reference` names. `setting` is for messages."""
    if is_object(reference):
        raise InputError(
            f"This run was given its {setting} as a Python object, {reference}. Name it again: "
            f"{setting}=... in Python, or --{setting} file.py:name."
        )
    source, _, name = reference.rpartition(":")
    found: object
    try:
        found = _from_file(Path(source).absolute()) if source.endswith(".py") else _by_name(source)
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"Cannot import the {setting} {reference}: {type(error).__name__}: {error}"
        ) from None
    for part in name.split("."):
        if not hasattr(found, part):
            public = [key for key, v in vars(found).items() if callable(v) and key[0] != "_"]
            raise InputError(
                f"{source} has no {name!r} for {setting}. {near_choices(part, public)}"
            )
        found = getattr(found, part)
    if not callable(found):
        raise InputError(f"The {setting} {reference} must be a function or a class.")
    return found


def _by_name(name: str) -> ModuleType:
    if "" not in sys.path:  # `python -m hpctrain` looks here, so the `hpctrain` command must too
        sys.path.append("")
    return importlib.import_module(name)


@cache
def _from_file(path: Path) -> ModuleType:
    if not path.is_file():
        others = [file.name for file in path.parent.glob("*.py")]
        raise InputError(f"There is no file {path}. {near_choices(path.name, others)}".strip())
    name = path.stem if path.stem not in sys.modules else f"{path.stem}_{len(sys.modules)}"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))  # for the files beside it
    spec.loader.exec_module(module)
    return module


def require_call(setting: str, function: Any, *arguments: str) -> None:
    """Refuse a function or module that cannot be called with these."""
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*arguments)
    except TypeError as misfit:
        raise InputError(f"{setting} must take ({', '.join(arguments)}): {misfit}.") from None
    except ValueError:  # it has no signature
        return
