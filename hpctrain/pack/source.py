"""What every kind of source offers: named columns, read in blocks of rows."""

import math
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from hpctrain.errors import InputError, listing, near_choices

MAX_COLUMNS = 200_000
BLOCK_BYTES = 4 << 20

# The names of the columns that make up each of the fields x, y, w and ids.
Choice = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Column:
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


class Source(ABC):
    # A table's column called x is just a column, while an array called x is the inputs.
    is_table = False
    noun = "array"

    def __init__(self, name: str, size: int) -> None:
        self.name = name
        self.size = size
        self.columns: dict[str, Column] = {}
        self.unusable: dict[str, str] = {}  # Name, and the reason.
        self.labels: dict[str, list[str]] = {}  # Names of the numbers in one row of an array.
        self.notes: list[str] = []

    @abstractmethod
    def blocks(self, choice: Choice) -> Iterator[Block]:
        """Read the chosen columns from first row to last."""

    def find(self, word: str) -> list[str]:
        """The columns that a name or a pattern means. Letter case counts only if it must."""
        if word in self.columns:
            return [word]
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

    def _join(self, choice: Choice, read: Callable[[str], np.ndarray]) -> dict[str, np.ndarray]:
        """One array keeps its row shape. Several, and a table's columns, are set side by side."""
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
    if columns > MAX_COLUMNS:
        raise InputError(
            f"{table} has {columns:,} columns, and the limit is {MAX_COLUMNS:,}. "
            "Save the inputs as one array, x.npy, which may be of any width."
        )
