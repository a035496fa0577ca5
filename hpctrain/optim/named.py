"""The words of a line that names an optimizer's code, as in `file.py:Lion betas=0.9,0.99`.

Nothing is imported or evaluated here, so the keys are open, and a value's type follows from its
spelling.
"""

import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from hpctrain.base.checker import Keys, checked
from hpctrain.base.errors import InputError
from hpctrain.base.options import as_float

REFERENCE = r"[^\s=,#!<]+:[A-Za-z_][\w.]*"
# What would end a word of a line. A path has these as in a URL, such as %20 for a space.
_SEPARATOR = re.compile(r"[\s=,#!<%]")
_WORDS = {"true": True, "false": False, "none": None, "null": None, "inf": math.inf}


def is_named(kind: str) -> bool:
    """Return whether a line's type is a reference to code."""
    return bool(re.fullmatch(REFERENCE, kind))


def as_word(reference: str) -> str:
    """Return a reference as one word of a line, which `urllib.parse.unquote` turns back."""
    return _SEPARATOR.sub(lambda found: "%" + found[0].encode().hex("%").upper(), reference)


@dataclass(frozen=True)
class OpenKeys(Keys):
    """Keys that take any keyword besides those that have a rule, in its own letter case."""

    def read(self, owner: str, pairs: Iterable[tuple[str, object]]) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for written, given in pairs:
            key = written.lower() if written.lower() in self.rules else written
            if not key.isidentifier():
                raise InputError(f"{key!r} cannot be a keyword of {owner}.")
            if key in values:
                raise InputError(f"{key} is given twice. Keep one.")
            if key in self.rules:
                values[key] = checked(key, self.rules[key], given)
            else:
                values[key] = parsed(given if isinstance(given, str) else spelled(given))
        return values


def parsed(text: str) -> object:
    """Return a number, a boolean, None, a tuple of those, or else the text."""
    if re.fullmatch(r"""'[^']*'|"[^"]*\"""", text):
        return text[1:-1]
    inner = text[1:-1] if text[:1] + text[-1:] in ("()", "[]") else text
    if re.search(r"[][(){}]", inner):
        raise InputError(
            f"{text!r} is no number, word or flat list. For other values, name a function of "
            "your own that takes the parameters and makes the optimizer."
        )
    if "," in text or inner != text:
        return tuple(parsed(item) for item in inner.split(",") if item)
    if re.fullmatch(r"[+-]?[0-9]{1,18}", text):
        return int(text)
    if not math.isnan(number := as_float(text)):
        return number
    return _WORDS.get(text.lower().strip("."), text)


def spelled(value: object) -> str:
    """Return the word from which `parsed` gives this value."""
    if isinstance(value, list | tuple):
        return f"({','.join(map(spelled, value))})"
    if isinstance(value, str):
        is_plain = value and not re.search(r"[][(){}]", value) and parsed(value) == value
        return value if is_plain else f"'{value}'"
    return str(value).lower()
