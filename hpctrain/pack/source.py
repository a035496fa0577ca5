"""The base of all sources for `pack`, and the choice of the columns for x, y, w and ids."""

import math
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from hpctrain.base.errors import InputError, listing, near_choices

MAX_COLUMNS = 200_000
BLOCK_BYTES = 4 << 20

# The names of the columns that make up each of the fields x, y, w and ids.
Choice = Mapping[str, Sequence[str]]
ROLES = {"x": "inputs", "y": "targets", "w": "weights", "ids": "ids"}


@dataclass(frozen=True)
class ColumnType:
    """A table's column, or a whole array whose rows have the given shape."""

    dtype: np.dtype
    shape: tuple[int, ...] = ()
    unnamed: bool = False  # A gap in a header, as above the index that pandas writes.

    @property
    def numeric(self) -> bool:
        return self.dtype.kind in "biuf"

    @property
    def width(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class Block:
    """Some rows of each field. A missing number is NaN."""

    fields: dict[str, np.ndarray]
    share_read: float
    lines: Sequence[int] | None = None


class PackSource(ABC):
    """Something to pack: columns that are known at once, and rows that are read later."""

    # A table's column called x is just a column, while an array called x is the inputs.
    is_table = False
    noun = "array"

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self.columns: dict[str, ColumnType] = {}
        self.unusable: dict[str, str] = {}  # Name, and the reason.
        self.labels: dict[str, list[str]] = {}  # Names of the numbers in one row of an array.
        self.notes: list[str] = []
        self.trajectory_starts: np.ndarray | None = None  # Rows, known once they are being read.

    @abstractmethod
    def blocks(self, choice: Choice) -> Iterator[Block]:
        """Read the chosen columns from first row to last."""

    def find(self, word: str) -> list[str]:
        """Return the columns that a name or pattern means. Case counts only if it must."""
        if word in self.columns:
            return [word]
        if len(alike := self._by_lower_case.get(word.lower(), ())) == 1 and "*" not in word:
            return list(alike)  # A search for each of many names would take their square.
        pattern = re.compile(".*".join(map(re.escape, word.split("*"))), re.IGNORECASE | re.DOTALL)
        for name, reason in self.unusable.items():
            if pattern.fullmatch(name):
                raise InputError(f"{self.name}: {name} cannot be used, since it is {reason}.")
        found = list(filter(pattern.fullmatch, self.columns))
        if not found:
            advice = " ".join([near_choices(word, self.columns), *self.notes])
            raise InputError(f"{self.name} has no {self.noun} {word!r}. {advice}")
        if len(found) > 1 and "*" not in word:
            raise InputError(f"{self.name}: {word!r} could be any of {listing(found)}.")
        return found

    def taken_from_outside(self, name: str) -> str | None:
        """Return a sentence if the column's values lie in a file outside the source's folder."""
        return None

    @cached_property
    def _by_lower_case(self) -> dict[str, list[str]]:
        names: dict[str, list[str]] = {}
        for name in self.columns:
            names.setdefault(name.lower(), []).append(name)
        return names

    def _join(self, choice: Choice, read: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
        """Join the chosen columns of each field side by side. A single array keeps its shape."""
        fields = {}
        for field, names in choice.items():
            parts = [read(name) for name in names]
            if field == "ids" or (len(parts) == 1 and not self.is_table):
                fields[field] = parts[0]
            else:
                fields[field] = np.hstack([part.reshape(len(part), -1) for part in parts])
        return fields

    def _block_rows(self, choice: Choice) -> int:
        columns = [self.columns[name] for names in choice.values() for name in names]
        return max(1, BLOCK_BYTES // sum(c.width * max(8, c.dtype.itemsize) for c in columns))


def check_width(table: object, columns: int) -> None:
    """Refuse a table with more columns than can be told apart by name."""
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{table} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Save the inputs as one array, x.npy, which may be of any width."
        )


def choose(sources: Sequence[PackSource], asked: Choice) -> list[Choice]:
    """Return each source's columns for each field. The first decides what was not asked for."""
    first, *others = sources
    choice = _fill_in(first, _look_up(first, asked))
    for source in sources:
        choice = _without_outsiders(source, choice, asked)
    choices = [_look_up(source, choice) for source in sources]
    for source, chosen in zip(sources, choices, strict=True):
        _check(source, chosen)
    if not asked.get("x"):
        known = {name.lower() for name in first.columns}
        for source in others:
            if extra := [name for name in _spare(source, {}) if name.lower() not in known]:
                raise InputError(
                    f"{source.name} has {listing(extra)}, which {first.name} lacks. "
                    "Say what to take with --inputs."
                )
    return choices


def unchosen(source: PackSource, choice: Choice) -> list[str]:
    """Return the columns that no field takes."""
    taken = {name for names in choice.values() for name in names}
    return [name for name in source.columns if name not in taken]


def _look_up(source: PackSource, asked: Choice) -> Choice:
    return {
        field: [name for word in words for name in source.find(word)]
        for field, words in asked.items()
        if words
    }


def _without_outsiders(source: PackSource, choice: Choice, asked: Choice) -> Choice:
    """Refuse a column from another folder that the user did not name. Such ids are left out."""
    unasked = _look_up(source, {field: choice[field] for field in choice if not asked.get(field)})
    for field, names in unasked.items():
        if words := next(filter(None, map(source.taken_from_outside, names)), None):
            words += f" To copy that, name it with --{ROLES[field]}."
            if field != "ids":
                raise InputError(words)
            source.notes.append(words)
            choice = {other: chosen for other, chosen in choice.items() if other != field}
    return choice


def _spare(source: PackSource, choice: Choice) -> list[str]:
    columns = source.columns
    return [n for n in unchosen(source, choice) if columns[n].numeric and not columns[n].unnamed]


def _fill_in(source: PackSource, asked: Choice) -> Choice:
    choice = dict(asked)
    wants_targets = "x" not in asked

    def take_namesake(field: str, *names: str) -> None:
        known = [*unchosen(source, choice), *(source.unusable if field in ("x", "y") else ())]
        if field not in choice and (found := [n for n in known if n.lower() in names]):
            choice[field] = source.find(found[0])

    take_namesake("ids", "id", "ids")
    if not source.is_table:
        take_namesake("x", "x")
        if wants_targets:
            take_namesake("y", "y")
        if "y" in choice:
            take_namesake("w", "w")
    if "x" not in choice:
        spare = _spare(source, choice)
        if "y" not in choice and len(spare) > 1:
            if not source.is_table:
                raise InputError(
                    f"{source.name} holds {listing(spare)}. "
                    "Say which are the --inputs and which the --targets."
                )
            choice["y"] = [spare.pop()]
        if not spare:
            raise InputError(f"{source.name} has no spare {source.noun} of numbers. Give --inputs.")
        choice["x"] = spare
    if source.is_table and "ids" not in choice:
        texts = [name for name in unchosen(source, choice) if not source.columns[name].numeric]
        choice["ids"] = texts[:1]
    return {field: choice[field] for field in ROLES if choice.get(field)}


def _check(source: PackSource, choice: Choice) -> None:
    numbers = [name for field, names in choice.items() if field != "ids" for name in names]
    if repeated := [name for name, count in Counter(numbers).items() if count > 1]:
        raise InputError(f"{source.name}: {listing(repeated)} is chosen more than once.")
    if texts := [name for name in numbers if not source.columns[name].numeric]:
        raise InputError(
            f"{source.name}: {listing(texts)} holds text, not numbers. "
            "Number its classes from 0, or keep it as --ids."
        )
    if len(choice.get("ids", ())) > 1:
        raise InputError(f"{source.name}: --ids takes one name, not {listing(choice['ids'])}.")
    if "w" in choice and "y" not in choice:
        raise InputError("--weights needs --targets.")
