"""Reads files with one keyword and its values on each line, such as RuNNer's input.nn."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from hpctrain.base.errors import InputError
from hpctrain.base.options import as_float, checked_path, read_options_file

# Other spellings of a key in RuNNer or n2p2, and the one that is used here.
_SYNONYMS = {
    "symfunction": "symfunction_short",
    "kalman_lambda_short": "kalman_lambda",
    "kalman_nue_short": "kalman_nu",
    "kalman_nue": "kalman_nu",
    "nn_type_short": "nn_type",
    "nn_type_vdw": "vdw_type",
    "global_symfunction": "global_symfunction_short",
    "element_symfunction": "element_symfunction_short",
}
_OFF = ("0", "false", ".false.", "f", "no")


class Line(NamedTuple):
    """One line of a file. `key` is in lower case and one spelling, and `text` has no comment."""

    key: str
    words: list[str]
    text: str
    place: str

    def refusal(self, reason: str) -> InputError:
        return InputError(f"{self.place} ({self.text[:200]!r}): {reason}")

    def word(self, index: int = 0) -> str:
        if index >= len(self.words):
            raise self.refusal("A value is missing.")
        return self.words[index]

    def number(self, index: int = 0) -> float:
        if not math.isfinite(number := as_float(word := self.word(index))):
            raise self.refusal(f"{word!r} is not a number.")
        return number

    def whole(self, index: int = 0) -> int:
        if not (number := self.number(index)).is_integer():
            raise self.refusal(f"{self.words[index]!r} is not a whole number.")
        return int(number)


class KeywordFile:
    """A file's lines by keyword. It notes which keys were asked for, to list the unused ones."""

    def __init__(self, texts: Iterable[str], name: str) -> None:
        self.name, self.lines = name, list(_lines(texts, name))
        self._asked: set[str] = set()

    @classmethod
    def read(cls, path: str | os.PathLike[str], content: str) -> "KeywordFile":
        """Read a file. `content` says what the file should hold, for messages."""
        stored = read_options_file(Path(checked_path(os.fspath(path))), content)
        return cls(split_lines(stored.decode("utf-8-sig", errors="replace")), str(path))

    def every(self, *keys: str) -> list[Line]:
        self._asked.update(keys)
        return [line for line in self.lines if line.key in keys]

    def get(self, key: str) -> Line | None:
        lines = self.every(key)
        for line in lines:
            if line.words != lines[0].words:
                raise line.refusal(f"An earlier line says {lines[0].text!r}. Keep one.")
        return lines[0] if lines else None

    def needed(self, key: str) -> Line:
        if not (line := self.get(key)):
            raise InputError(f"{self.name} has no line that starts with {key}. Add one.")
        return line

    def switched_on(self, key: str) -> Line | None:
        line = self.get(key)
        return None if line and line.words and line.words[0].lower() in _OFF else line

    def used(self) -> list[Line]:
        return [line for line in self.lines if line.key in self._asked]

    def unused(self) -> list[Line]:
        return [line for line in self.lines if line.key not in self._asked]


def split_lines(text: str) -> list[str]:
    """Split text into lines, without comments and with single spaces between words."""
    lines = re.split(r"\r\n|\r|\n", text)
    return [" ".join(line.partition("#")[0].partition("!")[0].split()) for line in lines]


def _lines(texts: Iterable[str], name: str) -> Iterator[Line]:
    for number, text in enumerate(texts, 1):
        if words := text.split():
            key = words[0].lower().replace("_short_atomic", "_short")  # RuNNer takes both
            yield Line(_SYNONYMS.get(key, key), words[1:], text, f"{name}, line {number}")
