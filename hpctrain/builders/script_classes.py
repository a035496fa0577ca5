"""Prefers the script's own import of a model's class, so that `isinstance` holds for the model."""

import re
import sys
from functools import reduce
from typing import Any

import numpy as np
from torch import Tensor

from hpctrain.base.run_names import without_run_names
from hpctrain.parallel.bytecode import operations
from hpctrain.parallel.variables import Variables
from hpctrain.settings.importing import is_library


def as_the_script_has_it(factory: Any) -> Any:
    """Return the script's twin of a class or function that a run has imported, or else the run's.

    The twin must have the same code and values as the run's copy, which is what loading will use.
    """
    name = getattr(factory, "__module__", None) or ""
    own, theirs = sys.modules.get(name), sys.modules.get(without_run_names(name))
    if theirs is own or getattr(theirs, "__file__", None) != getattr(own, "__file__", ""):
        return factory
    parts = getattr(factory, "__qualname__", "").split(".")
    found, twin = (reduce(lambda a, b: getattr(a, b, None), parts, one) for one in (own, theirs))
    if found is not factory or twin is None:
        return factory
    content = _content(factory)
    return twin if content is not None and content == _content(twin) else factory


def _content(factory: object) -> object:
    """Return the code and the values that a factory reaches.

    Return None if that code imports more of the user's files, which only the run's import copies.
    """
    variables = Variables({"factory": factory})
    code = {
        path: (operations(one.__code__), _shown((one.__defaults__, one.__kwdefaults__)))
        for path, one in variables.functions.items()
    }
    imported = (v for steps, *_ in code.values() for name, v in steps if name == "IMPORT_NAME")
    if not all(name and is_library(str(name).partition(".")[0]) for name in imported):
        return None
    held = [
        {key: _shown(value) for key, value in content.items() if not str(key).startswith("__")}
        for path, content in zip(variables.paths, variables.read(), strict=True)
        if "__builtins__" not in path
    ]
    return code, held


def _shown(value: object) -> str:
    """Return a value as text that is the same for both imports of one file."""
    text = repr(value.tolist() if isinstance(value, Tensor | np.ndarray) else value)
    return re.sub(r" at 0x\w+", "", without_run_names(text))
