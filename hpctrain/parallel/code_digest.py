"""Digests of the user's functions, and of the plain values that they read, for a resume to compare.

The probe sees four rows at one step, and so misses an edit that bears on other rows or epochs.
These digests see such an edit, and the probe sees what is neither Python code nor a plain value.
"""

import hashlib
import re
import secrets
import sys
import time
from collections.abc import Container, Iterator, Mapping
from typing import Any

from hpctrain.parallel.bytecode import operations, words_in
from hpctrain.parallel.variables import Path, Variables, is_plain

_PYTHON = sys.implementation.cache_tag  # Each version compiles in its own way.
_DEVICE = re.compile(r"(cpu|cuda|mps|xpu)(:\d+)?")
_DAY = 86_400


class CodeDigest:
    """The user's code and its values as they are now, which should be before training.

    Args:
        may_change: The settings that a resume may change, by name. A variable that follows one of
            them, such as a script's number of epochs, may change too.
    """

    def __init__(self, variables: Variables, may_change: Mapping[str, object]) -> None:
        self._may_change, self._now = may_change, time.time()
        self._functions = {
            path: function
            for path, function in variables.functions.items()
            if variables.is_named(path)
        }
        self._words: set[str] = set()  # A constructor's values count where they are stored.
        for function in self._functions.values():
            if function.__name__ != "__init__":
                self._words |= words_in(function.__code__, only_read=True)
        self._variables = {
            path: value
            for path, value in variables.plain_values().items()
            if _name_of(path) in self._words and variables.is_named(path)
        }

    def stored(self, untouched: Container[Path]) -> dict[str, Any]:
        """Return the salted digests. Of the variables, only the `untouched` ones count."""
        salt = secrets.token_hex(8)
        entries = {
            _digest(salt, key): [_digest(salt, form) for form in forms]
            for key, _, forms in self._entries()
            if key not in self._variables or key in untouched
        }
        return {"salt": salt, "entries": entries}

    def changes_since(self, stored: Mapping[str, Any] | None) -> list[str]:
        """Return in words what differs from the stored digests, among what both sides have."""
        if not stored:
            return []
        changes = []
        for key, description, forms in self._entries():
            theirs = stored["entries"].get(_digest(stored["salt"], key))
            if theirs and not any(_digest(stored["salt"], form) in theirs for form in forms):
                changes.append(description)
        return list(dict.fromkeys(changes))

    def _entries(self) -> Iterator[tuple[Path, str, list[object]]]:
        """Yield each entry's key, its description, and the forms of which one must match."""
        for path, function in self._functions.items():
            name = function.__qualname__.rpartition("<locals>.")[2]
            yield (*path, _PYTHON), f"the code of {name}", [operations(function.__code__)]
            defaults = dict(enumerate(function.__defaults__ or ())) | (
                function.__kwdefaults__ or {}
            )
            for key, value in defaults.items():
                if is_plain(value):
                    yield (*path, "=", key), f"a default of {name}", self._forms(value)
        for path, value in self._variables.items():
            yield path, f"the value of {_name_of(path)}", self._forms(value)

    def _forms(self, value: object) -> list[object]:
        """Return a value, and whatever it may stand for that a resume is free to change."""
        if isinstance(
            value, str
        ):  # Text that the code does not spell out may be a path or a token.
            return [value if value in self._words and not _DEVICE.fullmatch(value) else ["text"]]
        if isinstance(value, tuple):
            return [[self._forms(item)[0] for item in value]]
        forms: list[Any] = [float(value) if type(value) is int and abs(value) < 2**53 else value]
        if type(value) is float and abs(value - self._now) < _DAY:
            forms.append(["clock"])
        if type(value) in (int, float):
            forms += [[name] for name, free in self._may_change.items() if free == value]
        return forms


def _name_of(path: Path) -> str:
    """Return a variable's name, which for an item of a list is the list's."""
    return next(key for key in reversed(path) if isinstance(key, str))


def _digest(salt: str, value: object) -> str:
    return hashlib.blake2b(repr(value).encode(), digest_size=8, key=salt.encode()).hexdigest()
