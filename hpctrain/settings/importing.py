"""Imports the user's source files for one run, apart from those of all other runs.

An `Importer` is a package with a random name, and the user's modules lie inside it. They have an
`__import__` of their own, so `import layers` finds this run's file even in a later call of
`forward`. Installed libraries are imported as usual.
"""

import builtins
import copyreg
import hashlib
import importlib
import importlib.util
import os
import re
import sys
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from importlib.machinery import ModuleSpec, PathFinder
from itertools import count
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from hpctrain.base.errors import InputError, near_choices
from hpctrain.base.run_names import RUN_PREFIX

_LIBRARY_FOLDERS = {"site-packages", "dist-packages"}
_IMPORTERS: dict[str, "Importer"] = {}
_ADDED_FOLDERS: list[tuple[str, "Importer"]] = []  # the entries of sys.path that runs have added


class SourceFile(NamedTuple):
    """A source file as it was when a run imported it.

    Attributes:
        path: Where the user keeps the file.
        read_from: That path, or the path of a run's copy.
    """

    path: Path
    content: bytes
    read_from: Path

    @property
    def digest(self) -> str:
        return hashlib.sha256(self.content).hexdigest()

    @property
    def is_package(self) -> bool:
        return self.path.name == "__init__.py"


class Importer:
    """The user's modules of one run. It can be pickled, and so goes to other ranks.

    Attributes:
        sources: By module name. A file is read once, and never if it is given at the start.
    """

    def __init__(self, sources: Mapping[str, SourceFile] | None = None, package: str = "") -> None:
        self.sources = dict(sources or {})
        self._package = package or RUN_PREFIX + os.urandom(4).hex()
        self._is_own: dict[tuple[str, Path | None], bool] = {}
        _IMPORTERS[self._package] = self
        if _Finder not in sys.meta_path:
            sys.meta_path.insert(0, _Finder)

    def __reduce__(self) -> tuple[object, ...]:
        return _received, (self.sources, self._package)

    def import_file(self, path: Path) -> ModuleType:
        self._prepare_lookups()
        if (name := self._name_of(path)) is None:
            if not path.is_file():
                others = [file.name for file in path.parent.glob("*.py")]
                hint = near_choices(path.name, others)
                raise InputError(f"There is no file {path}. {hint}".strip())
            name = self._add_file(path)
        if (folder := str(path.parent)) not in sys.path:
            sys.path.append(folder)  # for libraries that import a file beside it by name
            _ADDED_FOLDERS.append((folder, self))
        return importlib.import_module(f"{self._package}.{name}")

    def import_name(self, name: str) -> ModuleType:
        self._prepare_lookups()
        if "" not in sys.path:  # `python -m hpctrain` looks here, so the command must too
            sys.path.append("")
        return self._import_module(None, name)

    def spec_of(self, full_name: str) -> ModuleSpec | None:
        """Return a module's spec, or None to leave it to Python's finders, as for compiled ones."""
        _, _, name = full_name.partition(".")
        if not name:
            return ModuleSpec(full_name, None, is_package=True)
        parent, _, last = name.rpartition(".")
        if name not in self.sources and parent in self.sources:
            folder = self.sources[parent].path.parent
            if path := _source_path(PathFinder.find_spec(last, [str(folder)])):
                self.sources[name] = _read(path)
        if not (source := self.sources.get(name)):
            return None
        loader: Any = self
        # `__file__` names the original, since code looks for its data files there.
        spec = ModuleSpec(full_name, loader, origin=str(source.path), is_package=source.is_package)
        spec.has_location = True
        if source.is_package:
            spec.submodule_search_locations = [str(source.path.parent)]
        return spec

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        name = module.__name__.partition(".")[2]
        source = self.sources[name]
        folder = source.path.parents[name.count(".") + source.is_package]
        if not source.path.exists():
            module.__file__ = str(source.read_from)
        own_import = {"__import__": partial(self._import, folder)}
        vars(module)["__builtins__"] = vars(builtins) | own_import
        code = compile(source.content, source.read_from, "exec", dont_inherit=True)
        exec(code, vars(module))
        for kind in list(vars(module).values()):
            is_own_class = isinstance(kind, type) and kind.__module__ == module.__name__
            if is_own_class and "__call__" in dir(kind) and not issubclass(kind, type):
                copyreg.pickle(kind, self._reduce)

    def _reduce(self, instance: object) -> Any:
        """Pickle a model or another callable behind this importer, which can find its class."""
        recipe = instance.__reduce_ex__(2)
        if isinstance(recipe, str):
            return recipe
        return _rebuilt, (self, *recipe[:2]), *recipe[2:]

    def _prepare_lookups(self) -> None:
        """Take the folders of other runs off `sys.path`, and let Python see new files."""
        for folder, importer in list(_ADDED_FOLDERS):
            if importer is not self:
                # By identity, since the script may have added the same folder.
                sys.path[:] = [entry for entry in sys.path if entry is not folder]
                _ADDED_FOLDERS.remove((folder, importer))
        importlib.invalidate_caches()

    def _name_of(self, path: Path) -> str | None:
        return next((name for name, one in self.sources.items() if one.path == path), None)

    def _add_file(self, path: Path) -> str:
        """Add a file under a new name. With relative imports it is added as part of its package."""
        dots = re.findall(rb"^\s*from\s+(\.+)\w*[\w.]*\s+import", path.read_bytes(), re.MULTILINE)
        depth = max(map(len, dots), default=0)
        while 0 < depth < len(path.parents) and (path.parents[depth] / "__init__.py").is_file():
            depth += 1
        files = [folder / "__init__.py" for folder in reversed(path.parents[:depth])]
        name = ""
        for file in (*files, path):
            place = file.parent if file in files else file
            new_name = f"{name}.{place.stem}" if name else self._free_name(place)
            name = self._name_of(file) or new_name
            self.sources.setdefault(name, _read(file))
        return name

    def _import(
        self,
        folder: Path,
        name: str,
        globals: Mapping[str, object] | None = None,
        locals: Mapping[str, object] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        """Stand in for `__import__` in the modules that lie in `folder`."""
        top = name.partition(".")[0]
        is_from_c = fromlist == []  # C code, such as pickle's, then looks in sys.modules
        if not (level or is_from_c) and self._owns(top, folder):
            module = __import__(f"{self._package}.{name}", globals, locals, fromlist or ())
            return module if fromlist else sys.modules[f"{self._package}.{top}"]
        module = __import__(name, globals, locals, fromlist or (), level)
        if module is importlib:
            module = ModuleType("importlib")
            vars(module)["__getattr__"] = partial(getattr, importlib)
            vars(module)["import_module"] = partial(self._import_module, folder)
        return module

    def _import_module(
        self, folder: Path | None, name: str, package: str | None = None
    ) -> ModuleType:
        """Stand in for `importlib.import_module` in the modules that lie in `folder`."""
        top = name.partition(".")[0]
        is_own = top and self._owns(top, folder)
        return importlib.import_module(f"{self._package}.{name}" if is_own else name, package)

    def _owns(self, name: str, folder: Path | None) -> bool:
        """Return whether a top-level module is the user's, and if so add it to the sources."""
        if (name, folder) not in self._is_own:
            known = self.sources.get(name)
            if not known or known.read_from == known.path:
                path = _users_file(name, folder)
                if path and not known:
                    self.sources[name] = _read(path)
                elif path and known and _is_rival(path, folder, known):
                    raise InputError(
                        f"The run's code imports both {known.path} and {path} as {name}. "
                        "Rename one."
                    )
            if name not in self.sources and name not in sys.modules:
                return False  # The code may yet add its folder to sys.path.
            self._is_own[name, folder] = name in self.sources
        return self._is_own[name, folder]

    def _free_name(self, path: Path) -> str:
        """Return a module name for a file: its own, unless that hides a library or a file."""
        stem = re.sub(r"\W|^(?=\d)", "_", path.stem)
        names = (stem if number == 1 else f"{stem}_{number}" for number in count(1))
        return next(n for n in names if n not in self.sources and not is_library(n))


class _Finder:
    """The entry of `sys.meta_path` for all importers."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        importer = _IMPORTERS.get(name.partition(".")[0])
        return importer.spec_of(name) if importer else None


def all_importers() -> list[Importer]:
    """Return the importers, which another process must unpickle before the user's objects."""
    return [importer for importer in _IMPORTERS.values() if importer.sources]


def _rebuilt(_: Importer, make: Callable[..., object], arguments: Sequence[object]) -> object:
    return make(*arguments)


def _received(sources: Mapping[str, SourceFile], package: str) -> Importer:
    importer = _IMPORTERS.get(package) or Importer(package=package)
    importer.sources = {**sources, **importer.sources}
    return importer


def _read(path: Path) -> SourceFile:
    """Read a source file. The missing `__init__.py` of a namespace package counts as empty."""
    return SourceFile(path, path.read_bytes() if path.exists() else b"", path)


def _users_file(name: str, folder: Path | None) -> Path | None:
    """Find a top-level module's file in `folder` or on `sys.path`. A library gives None."""
    if is_library(name):
        return None
    specs = [PathFinder.find_spec(name, [str(folder)]) if folder else None, _usual_spec(name)]
    # As in Python, a plain folder is taken only if no module has its name.
    by_rank = sorted(filter(None, specs), key=lambda spec: spec.origin is None)
    return _source_path(by_rank[0]) if by_rank else None


def _is_rival(path: Path, folder: Path | None, known: SourceFile) -> bool:
    """Return whether a file in `folder` differs from the one that the run has under its name."""
    is_beside = folder == path.parents[path.name == "__init__.py"]
    return is_beside and path != known.path and _read(path).content != known.content


def is_library(name: str) -> bool:
    """Return whether a top-level module is installed, compiled, or the running program."""
    if name in ("hpctrain", "__main__", *sys.stdlib_module_names) or name.startswith(RUN_PREFIX):
        return True
    if not (spec := _usual_spec(name)):
        return name in sys.modules
    if not _source_path(spec):
        return True
    folders = [Path(folder) for folder in spec.submodule_search_locations or ()]
    if any(map(is_installed, folders or [Path(spec.origin or "")])):
        return True
    return spec.origin is not None and any(any(folder.glob("*.so")) for folder in folders)


def is_installed(path: Path) -> bool:
    """Return whether a file or folder belongs to Python or to an installed library."""
    folders = (sysconfig.get_path(kind) for kind in ("stdlib", "purelib", "platlib"))
    return bool(_LIBRARY_FOLDERS & set(path.parts)) or any(map(path.is_relative_to, folders))


def _usual_spec(name: str) -> ModuleSpec | None:
    try:
        return importlib.util.find_spec(name)
    except ValueError:  # A program has put the module into sys.modules by hand.
        return None


def _source_path(spec: ModuleSpec | None) -> Path | None:
    if spec and spec.origin:
        path = Path(spec.origin).absolute()
        return path if path.suffix == ".py" and path.is_file() else None
    folders = list(spec.submodule_search_locations or ()) if spec else []
    return Path(folders[0], "__init__.py").absolute() if folders else None
