"""Splits a text file into records of cells, and keeps count of lines."""

import bz2
import csv
import gzip
import io
import lzma
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from hpctrain.errors import InputError

MAX_LINE = 1 << 23
SPACES = " "
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}


@dataclass(frozen=True)
class TableFormat:
    """What the user said about a text table. None is worked out from its first rows."""

    separator: str | None = None
    decimal: str | None = None
    header: int | None = None
    comment: str | None = None
    encoding: str = "utf-8"


class Record(NamedTuple):
    line: int
    cells: list[str]
    comment: str | None = None  # What follows the mark. A comment has no cells.


class TextFile:
    def __init__(self, path: Path, given: TableFormat) -> None:
        self.path = path
        self.given = given
        self.line = self.characters_read = 0
        self.bytes_read: Callable[[], int] = int
        self._mark = "#" if given.comment is None else given.comment

    def error(self, line: int, problem: str) -> InputError:
        return InputError(f"{self.path}, line {line}: {problem}")

    def is_comment(self, line: str) -> bool:
        return bool(self._mark) and line.lstrip(" ").startswith(self._mark)

    def lines(self) -> Iterator[str]:
        self.line = self.characters_read = 0
        encoding = self.given.encoding
        decompress = _DECOMPRESSORS.get(self.path.suffix.lower(), lambda raw: raw)
        try:
            with self.path.open("rb") as raw, io.TextIOWrapper(decompress(raw), encoding) as text:
                self.bytes_read = raw.tell
                while line := text.readline(MAX_LINE + 1):
                    self.line += 1
                    self.characters_read += len(line)
                    if len(line) > MAX_LINE:
                        raise self.error(self.line, f"it has over {MAX_LINE:,} characters.")
                    if "\0" in line:
                        raise self.error(
                            self.line,
                            "it has NUL characters, so the file is damaged, is not a text table, "
                            "or needs --encoding utf-16-le.",
                        )
                    yield line.removeprefix("\ufeff")
        except UnicodeError:
            raise InputError(
                f"{self.path} is not {encoding} text. If it is a table, give its --encoding, such "
                "as cp1252 or utf-16. Besides text, pack reads .npy, .npz and HDF5 files."
            ) from None
        except (OSError, EOFError, LookupError, zlib.error, lzma.LZMAError) as error:
            raise InputError(f"{self.path} cannot be read: {error}") from None

    def records(self, separator: str) -> Iterator[Record]:
        """Every comment, and every record that has something in it."""
        dialect = csv.reader((), delimiter=separator, skipinitialspace=True, strict=True).dialect
        lines = self.lines()
        for line in lines:
            start = self.line
            if self.is_comment(line):
                yield Record(start, [], line.lstrip(" ").lstrip(self._mark))
                continue
            try:
                cells = next(csv.reader(chain([_tidy(line, separator)], lines), dialect))
            except csv.Error as error:
                raise self.error(
                    start,
                    f"a quote is not closed where its cell ends, or a cell is too long ({error}).",
                ) from None
            if any(map(str.strip, cells)):
                yield Record(start, cells)


def split(line: str, separator: str) -> list[str]:
    """The cells of one line, if it may not be a record at all."""
    try:
        return next(
            csv.reader([_tidy(line, separator)], delimiter=separator, skipinitialspace=True)
        )
    except csv.Error:
        return []


def _tidy(line: str, separator: str) -> str:
    return line.strip().replace("\t", " ") + "\n" if separator == SPACES else line
