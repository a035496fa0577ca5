"""Reads RuNNer's and n2p2's input.data. RuNNer 2 names the columns of the atoms after `begin`."""

import math
import re
from collections.abc import Iterator
from itertools import takewhile

import numpy as np

from hpctrain.atoms.chemistry import NUMBERS
from hpctrain.atoms.packing.frame import MOST_ATOMS, ParsedStructure, place_in
from hpctrain.base.errors import InputError
from hpctrain.pack.text import TextFile

_INSIDE = ("atom", "lattice", "energy", "charge", "comment", "end")
_ATOM = "atom X Y Z ELEMENT CHARGE ENERGY FX FY FZ"
_USUAL_COLUMNS = {"charges": 1, "energies": 1, "forces": 3}  # after the position and the element
_COLUMN = re.compile(r"([A-Za-z][\w-]*)(?:\(([1-9]\d{0,3})\))?")
_OUR_NAMES = {
    "position": "positions",
    "elements": "element",
    "force": "forces",
    "charge": "charges",
    "energy": "energies",
    "atom_energy": "energies",
}
_OWN_FIELDS = ("numbers", "positions", "forces", "charges", "energies", "cell", "pbc", *_INSIDE)


def is_runner_data(first_two_lines: list[str]) -> bool:
    keys = [line.split()[0].lower() for line in first_two_lines]
    return len(keys) == 2 and keys[0] == "begin" and keys[1] in _INSIDE


def runner_frames(file: TextFile) -> Iterator[ParsedStructure]:
    number, current = 0, None
    for line in file.lines():
        if not (words := line.split()) or words[0].startswith("#"):
            continue
        key = words[0].lower()
        try:
            if key == "begin" and not current:
                number += 1
                current = _Structure(place_in(file.path, number, file.line), words[1:])
            elif not current:
                raise InputError(f"It has ended, so begin must come next, and not {words[0]!r}.")
            elif key == "end":
                yield current.finished()
                current = None
            else:
                current.take(key, words[1:])
        except InputError as error:
            raise InputError(f"{place_in(file.path, number, file.line)}: {error}") from None
    if current:
        raise InputError(f"{current.place}: the file is cut short before its end.")


class _Structure:
    def __init__(self, place: str, options: list[str]) -> None:
        self.place = place
        self._numbers: list[int] = []
        self._atoms: list[list[float]] = []
        self._lattice: list[list[float]] = []
        self._whole: dict[str, object] = {}
        options = list(takewhile(lambda word: word[0] not in "#!", options))
        named = [option for option in options if "=" not in option]
        self._columns = _columns(named) if named else _USUAL_COLUMNS
        self._form = " ".join(["atom", *named]) if named else _ATOM
        self._width = 4 + sum(self._columns.values())
        for name, _, value in (one.partition("=") for one in options if "=" in one):
            if not value or name in _OWN_FIELDS:
                raise InputError(f"{name}={value} after begin is not known.")
            self._whole[name] = value  # such as n2p2's set=test

    def take(self, key: str, words: list[str]) -> None:
        if key == "comment":
            self._whole[key] = " ".join([str(self._whole.get(key, "")), *words]).strip()
        elif key == "atom":
            self._take_atom(_counted(words, self._width, self._form))
        elif key == "lattice":
            self._lattice.append(list(map(_number, _counted(words, 3, "lattice X Y Z"))))
        elif key in ("energy", "charge"):
            if key in self._whole:
                raise InputError(f"It has a second {key}. Are end and begin missing?")
            self._whole[key] = _number(_counted(words, 1, f"{key} NUMBER")[0])
        else:
            raise InputError(
                f"A line starts with {key!r}, where one of {', '.join(_INSIDE)} belongs."
            )

    def finished(self) -> ParsedStructure:
        if len(self._lattice) not in (0, 3):
            raise InputError(f"It has {len(self._lattice)} lattice lines, and needs 3 or none.")
        table = np.array(self._atoms).reshape(-1, self._width - 1)
        per_atom = {"numbers": np.array(self._numbers, np.int64), "positions": table[:, :3]}
        start = 3
        for name, width in self._columns.items():
            per_atom[name] = table[:, start : start + width] if width > 1 else table[:, start]
            start += width
        cell = np.array(self._lattice) if self._lattice else np.zeros((3, 3))
        return ParsedStructure(
            self.place,
            per_atom,
            {"cell": cell, "pbc": np.full(3, bool(self._lattice)), **self._whole},
        )

    def _take_atom(self, words: list[str]) -> None:
        if (symbol := words.pop(3)).lower() not in NUMBERS:
            raise InputError(f"{symbol!r} is not an element's symbol. Write: {self._form}.")
        if len(self._atoms) == MOST_ATOMS:
            raise InputError(f"A structure may have up to {MOST_ATOMS:,} atoms.")
        self._numbers.append(NUMBERS[symbol.lower()])
        self._atoms.append(list(map(_number, words)))


def _columns(words: list[str]) -> dict[str, int]:
    """Return the name and width of each column that follows the position and the element."""
    found: dict[str, int] = {}
    for word in words:
        match = _COLUMN.fullmatch(word.lower())
        name = _OUR_NAMES.get(match[1], match[1]) if match else ""
        if not match or name in (*found, "numbers", "cell", "pbc"):
            raise InputError(f"{word!r} after begin cannot name a column of the atoms.")
        found[name] = int(match[2] or 1)
    if list(found.items())[:2] != [("positions", 3), ("element", 1)]:
        raise InputError("The columns after begin must start with position(3) element.")
    return dict(list(found.items())[2:])


def _counted(words: list[str], count: int, form: str) -> list[str]:
    if len(words) < count or (len(words) > count and words[count][0] not in "#!"):
        raise InputError(f"The line has {len(words)} values, and needs {count}: {form}.")
    return words[:count]


def _number(word: str) -> float:
    try:
        if math.isfinite(number := float(word.replace("D", "E").replace("d", "e"))):  # Fortran's
            return number
    except ValueError:
        pass
    raise InputError(f"{word!r} is not a finite number.")
