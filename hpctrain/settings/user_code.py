"""Finds the user's code from `package.module:name` or `file.py:name`."""

import inspect
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from types import ModuleType
from typing import Any

from hpctrain.base.errors import InputError, near_choices
from hpctrain.base.run_names import without_run_names
from hpctrain.optim.spec_parser import lines_naming_code, read_optimizer_lines
from hpctrain.settings.checking import NAMING_CODE, absolute_code
from hpctrain.settings.files_read import Digests, recording
from hpctrain.settings.importing import Importer, SourceFile
from hpctrain.settings.values import is_object

_BUILT_IN = {"hpctrain:energy_and_forces"}
_IN_USE: ContextVar["Code | None"] = ContextVar("code", default=None)


@dataclass
class Code:
    """The code of one run: where each reference is imported from, and whether it may be.

    Attributes:
        copy: Imports from the copy in a run's folder.
        copied: The references that `copy` is for.
        allowed: The other references that may be imported, or None for all.
        obstacle: Why others may not, as the start of a message.
        originals: Imports those from the user's own files.
        used: The references that have been imported.
        files_read: The other files that the code has read, by the setting that it stands for.
    """

    copy: Importer | None = None
    copied: frozenset[str] = frozenset()
    allowed: frozenset[str] | None = None
    obstacle: str = ""
    originals: Importer = field(default_factory=Importer)
    used: set[str] = field(default_factory=set)
    files_read: dict[str, Digests] = field(default_factory=dict)

    @property
    def is_blank(self) -> bool:
        """Whether nothing has been imported or decided yet."""
        return not self.used and not self.copy and self.allowed is None

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """Make `find` look in this code for the duration of the block."""
        token = _IN_USE.set(self)
        try:
            yield
        finally:
            _IN_USE.reset(token)

    def building(self, setting: str) -> AbstractContextManager[None]:
        """Record the files that are read inside the block, for the code of this setting."""
        return recording(setting, self.files_read.setdefault(setting, {}))

    def all_files_read(self) -> Digests:
        return {path: one for files in self.files_read.values() for path, one in files.items()}

    def allow(self, given: Mapping[str, object]) -> None:
        """Let the run import what the user has named in these settings."""
        if self.allowed is not None:
            self.allowed |= references_in(given)

    def sources(self) -> dict[str, SourceFile]:
        """Return the files that the references in use have come from, by module name."""
        found = dict(self.copy.sources) if self.copy and self.used & self.copied else {}
        for name, source in self.originals.sources.items():
            if found.setdefault(name, source).content != source.content:
                raise InputError(
                    f"The run would have two versions of {source.path.name}: its own copy, and "
                    f"{source.path}. Give the new one another name."
                )
        return found

    def module_of(self, setting: str, reference: str) -> ModuleType:
        reference = absolute_code(setting, reference)
        source = reference.rpartition(":")[0]
        if self.copy and reference in self.copied:
            importer = self.copy
        elif self.allowed is None or reference in self.allowed | _BUILT_IN:
            importer = self.originals
        else:
            raise InputError(
                f"{self.obstacle} If you trust that code, name it yourself: --{setting} "
                f"file.py:name, or {setting}=... in Python."
            )
        with self.building(setting):
            if source.endswith(".py"):
                module = importer.import_file(Path(source))
            else:
                module = importer.import_name(source)
        self.used |= {reference} - _BUILT_IN
        return module


def references_in(settings: Mapping[str, Any]) -> frozenset[str]:
    """Return all references to code in the settings, which need not have been checked."""
    texts = list(_texts([settings.get(name) for name in (*NAMING_CODE, "metrics")]))
    lines = _optimizer_lines(settings)
    texts += lines_naming_code(lines).values()
    texts += re.findall(r"loss_function\s*=\s*(\S+)", " ".join(lines), re.IGNORECASE)
    named = (text.strip() for text in texts if ":" in text and not is_object(text))
    return frozenset(absolute_code("model", text) for text in named) - _BUILT_IN


def optimizer_calls(settings: Mapping[str, Any]) -> list[str]:
    """Return the optimizer's lines if any names code, since they then hold its arguments."""
    lines = _optimizer_lines(settings)
    return lines if lines_naming_code(lines) else []


def _optimizer_lines(settings: Mapping[str, Any]) -> list[str]:
    file = settings.get("optimizer_file")
    return [*_texts(settings.get("optimizer")), *(read_optimizer_lines(file) if file else ())]


def _texts(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)


def find(setting: str, reference: str) -> Callable[..., Any]:
    """Import the function or class that `reference` names, from the code in use if there is any."""
    if is_object(reference):
        raise InputError(
            f"This run was given its {setting} as a Python object, {reference}. Name it again: "
            f"{setting}=... in Python, or --{setting} file.py:name."
        )
    source, _, name = reference.rpartition(":")
    found: object
    try:
        found = (_IN_USE.get() or Code()).module_of(setting, reference)
    except InputError:
        raise
    except Exception as error:
        cause = without_run_names(f"{type(error).__name__}: {error}")
        raise InputError(f"Cannot import the {setting} {reference}: {cause}") from None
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


def require_call(setting: str, function: Any, *arguments: str) -> None:
    """Refuse a function or module that cannot be called with these arguments."""
    try:
        inspect.signature(getattr(function, "forward", function)).bind(*arguments)
    except TypeError as misfit:
        raise InputError(f"{setting} must take ({', '.join(arguments)}): {misfit}.") from None
    except ValueError:  # it has no signature
        return
