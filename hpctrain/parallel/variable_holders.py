"""The objects that hold variables, such as modules, classes and closures, each read like a dict."""

import argparse
import site
import sys
import sysconfig
from collections import deque
from concurrent.futures import Executor
from contextlib import suppress
from functools import cache, partial
from operator import is_
from queue import Queue
from threading import Thread
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from torch import nn
from torch.jit import ScriptModule
from torch.optim.lr_scheduler import LambdaLR

from hpctrain.base.torch_compat import buffer_table, call_hooks, persistent_buffers

MOST_ITEMS = 256  # A longer container is taken for data.
ABSENT = object()
_THREADED = Thread, Executor, Queue


class Holder:
    """A dict, as a place for variables. Subclasses make other places look like one."""

    is_list = False

    def __init__(self, thing: Any) -> None:
        self._thing = thing

    def read(self) -> dict[Any, object]:
        return dict(self._thing)

    def write(self, key: Any, value: object) -> None:
        self._thing[key] = value

    def remove(self, key: Any) -> None:
        del self._thing[key]

    def restore(self, content: dict[Any, object]) -> None:
        now = self.read()
        for key in now.keys() - content.keys():
            self.remove(key)
        for key, value in content.items():
            if now.get(key, ABSENT) is not value:
                self.write(key, value)


class ModuleHolder(Holder):
    """A module's attributes, and its unsaved buffers, which may be caches that go with them."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__(vars(module))
        self._buffers = buffer_table(module)
        self._unsaved = self._buffers.keys() - persistent_buffers(module).keys()

    def read(self) -> dict[Any, object]:
        return self._thing | {name: self._buffers.get(name) for name in self._unsaved}

    def write(self, key: Any, value: Any) -> None:
        (self._buffers if key in self._unsaved else self._thing)[key] = value


class _List(Holder):
    is_list = True

    def read(self) -> dict[Any, object]:
        return dict(enumerate(self._thing))

    def write(self, key: Any, value: object) -> None:
        with suppress(IndexError):
            self._thing[key] = value

    def restore(self, content: dict[Any, object]) -> None:
        if not are_same(content, self.read()):
            self._thing.clear()
            self._thing.extend(content.values())


class _Class(Holder):
    def read(self) -> dict[Any, object]:
        return dict(vars(self._thing))

    def write(self, key: Any, value: object) -> None:
        setattr(self._thing, key, value)

    def remove(self, key: Any) -> None:
        delattr(self._thing, key)


class _Function(Holder):
    """A function's closure variables, and the globals that its code names."""

    def __init__(self, function: FunctionType) -> None:
        super().__init__(function.__globals__)
        code = function.__code__
        self._names = [name for name in _names_in(code) if name in self._thing]
        self._cells: dict[str, CellType] = dict(
            zip(code.co_freevars, function.__closure__ or (), strict=True)
        )

    def read(self) -> dict[Any, object]:
        found = {name: self._thing[name] for name in self._names if name in self._thing}
        for name, cell in self._cells.items():
            with suppress(ValueError):  # it is not set yet
                found[name] = cell.cell_contents
        return found

    def write(self, key: Any, value: object) -> None:
        if key in self._cells:
            self._cells[key].cell_contents = value
        elif key in self._names:
            self._thing[key] = value

    def remove(self, key: Any) -> None:
        if key in self._cells:
            del self._cells[key].cell_contents


def holder_of(thing: object) -> Holder | None:
    if isinstance(thing, dict):
        return Holder(thing) if len(thing) <= MOST_ITEMS else None
    if isinstance(thing, list | deque):
        return _List(thing) if len(thing) <= MOST_ITEMS else None
    if isinstance(thing, FunctionType):
        return _Function(thing) if _is_users_file(thing.__code__.co_filename) else None
    if isinstance(thing, type):
        return _Class(thing) if _is_users_module(thing.__module__) else None
    if isinstance(thing, ModuleType):
        return Holder(vars(thing)) if _is_users_module(thing.__name__) else None
    if isinstance(thing, nn.Module):
        return Holder(vars(thing)) if isinstance(thing, ScriptModule) else ModuleHolder(thing)
    return Holder(vars(thing)) if _is_followed(thing) else None


def _is_followed(thing: object) -> bool:
    """Return whether an object holds the user's settings or state, and no thread works on it."""
    module = str(type(thing).__module__)
    if callable(thing):  # such as a loss or a transform from a library
        is_open = not _is_of_the_platform(module)
    else:
        is_open = isinstance(thing, SimpleNamespace | argparse.Namespace) or _is_users_module(
            module
        )
    if not (is_open and type(getattr(thing, "__dict__", None)) is dict):
        return False
    return not any(isinstance(value, _THREADED) for value in vars(thing).values())


def fixed_parts(thing: object) -> list[tuple[Any, object]]:
    """Return what an object leads to other than through its variables, such as its class."""
    if isinstance(thing, MethodType):
        return [("__self__", thing.__self__), ("__func__", thing.__func__)]
    if isinstance(thing, partial):
        return [("func", thing.func), ("args", thing.args), ("keywords", thing.keywords)]
    if isinstance(thing, staticmethod | classmethod):
        return [("__func__", thing.__func__)]
    if isinstance(thing, property):
        return [("fget", thing.fget)]
    if isinstance(thing, FunctionType):
        return [
            ("__defaults__", thing.__defaults__),
            ("__wrapped__", vars(thing).get("__wrapped__")),
        ]
    if isinstance(thing, tuple):
        return list(enumerate(thing[:MOST_ITEMS]))
    if isinstance(thing, type):
        return [("__bases__", thing.__bases__)]
    if isinstance(thing, LambdaLR):
        return list(enumerate(thing.lr_lambdas))
    if isinstance(thing, nn.Module):
        hooks = [hook for table in call_hooks([thing]) for hook in table.values()]
        return [*thing.named_children(), ("__class__", type(thing)), *enumerate(hooks)]
    return [("__class__", type(thing))]


def _names_in(code: CodeType) -> list[str]:
    inner = (_names_in(one) for one in code.co_consts if isinstance(one, CodeType))
    return [*code.co_names, *(name for names in inner for name in names)]


def _is_of_the_platform(module: str) -> bool:
    package = module.partition(".")[0]
    return package in ("hpctrain", "torch", "numpy") or package in sys.stdlib_module_names


def _is_users_module(name: str) -> bool:
    file = getattr(sys.modules.get(name), "__file__", None) or ""
    return not _is_of_the_platform(name) and _is_users_file(file)


@cache
def _is_users_file(name: str) -> bool:
    """Return whether a file belongs to none of Python, an installed library and hpctrain."""
    ours = sys.modules["hpctrain"].__path__[0] + "/"
    libraries = sysconfig.get_path("stdlib"), site.getusersitepackages(), *site.getsitepackages()
    return not (name.startswith((ours, "<frozen", *libraries)) or "/site-packages/" in name)


def are_same(old: dict[Any, object], new: dict[Any, object]) -> bool:
    return len(old) == len(new) and all(map(is_, old.values(), new.values()))
