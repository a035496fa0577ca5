"""The records and cells of a text file, and numbers as people and programs write them."""

import bz2
import csv
import gzip
import io
import lzma
import math
import re
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from hpctrain.base.errors import InputError

MAX_LINE = 1 << 23
SPACES = " "
_DECOMPRESSORS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".gzip": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
EITHER_MARK_ADVICE = "may have a decimal or a thousands mark. Give --decimal . or --decimal ,"
_MISSING = frozenset(["", "-", "?", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "none", "null"])
_BOOLEANS = {"true": 1.0, "false": 0.0}
_GAPS = " '\N{RIGHT SINGLE QUOTATION MARK}\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}"
# Wider than what is read, so that a column of 12% or $5 is refused and not taken for text.
_NUMBER_LIKE = re.compile(
    rf"[-+\N{{MINUS SIGN}}(]?[$€£]?\s?-?(?:(?:\d+|[1-9]\d{{0,2}}(?:[.,{_GAPS}]\d{{3}})+)"
    rf"(?:\.\d*|,\d+)?|[.,]\d+)(?:[ed][-+]?\d+)?\s?[%$€£)-]?|[-+]?\d*\.\d+[-+]\d{{3}}"
    r"|[-+]?inf(?:inity)?|true|false",
    re.IGNORECASE,
)
_EITHER_MARK = re.compile(r"[-+]?[1-9]\d{0,2}[.,]\d{3}")
_EXPONENT_WITHOUT_LETTER = re.compile(r"([-+]?\d*\.\d+)([-+]\d{3})")
_GROUPED = {
    mark: re.compile(rf"[-+]?[1-9]\d{{0,2}}([{other}{_GAPS}])\d{{3}}(?:\1\d{{3}})*(?:[{mark}]\d*)?")
    for mark, other in (".,", ",.")
}


@dataclass(frozen=True)
class TableFormat:
    """The user's options for a text table. Those that are None are worked out from its top."""

    separator: str | None = None
    decimal: str | None = None
    header: int | None = None
    comment: str | None = None
    encoding: str = "utf-8"


class Record(NamedTuple):
    """The cells of a row, and the line on which it starts."""

    line: int
    cells: list[str]
    comment: str | None = None  # What follows the mark. A comment has no cells.


class TextFile:
    """A text file, possibly compressed, that keeps count of lines for its messages."""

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

    def lines(self) -> Generator[str, None, None]:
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
        """Yield every comment, and every record that is not empty."""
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
    """Return the cells of one line, or none if the line is no valid record."""
    try:
        return next(
            csv.reader([_tidy(line, separator)], delimiter=separator, skipinitialspace=True)
        )
    except csv.Error:
        return []


def _tidy(line: str, separator: str) -> str:
    return line.strip().replace("\t", " ") + "\n" if separator == SPACES else line


def is_missing(cell: str) -> bool:
    return cell.strip().lower() in _MISSING


def is_number(cell: str) -> bool:
    return _NUMBER_LIKE.fullmatch(cell.strip()) is not None


def is_text(cell: str) -> bool:
    return not is_number(cell) and not is_missing(cell)


def fits_either_mark(cell: str) -> bool:
    """Whether this is 1,234 or 1.234: about one, or about a thousand."""
    return _EITHER_MARK.fullmatch(cell.strip()) is not None


def decimal_mark(cells: Iterable[str]) -> str | None:
    """Return the decimal mark that most of these numbers prove, if any does."""
    votes = {".": 0, ",": 0}
    for cell in cells:
        last = max(votes, key=cell.rfind)
        if cell.count(last) == 1 and not fits_either_mark(cell):
            votes[last] += 1
    return max(votes, key=votes.__getitem__) if any(votes.values()) else None


def read_number(cell: str, mark: str, mark_is_certain: bool) -> float:
    """Return the cell's value or NaN if it is missing, or raise a ValueError that says why not."""
    other = "," if mark == "." else "."
    if other not in cell:
        try:
            return float(cell.replace(mark, "."))
        except ValueError:
            pass
    text = cell.strip().lower().replace("\N{MINUS SIGN}", "-")
    if text in _MISSING:
        return math.nan
    if text in _BOOLEANS:
        return _BOOLEANS[text]
    if (grouped := _GROUPED[mark].fullmatch(text)) and (
        mark_is_certain or not fits_either_mark(text)
    ):
        text = text.replace(grouped[1], "")
    if other in text and is_number(text):
        if mark_is_certain or not fits_either_mark(text):
            raise ValueError(
                f"does not have the decimal mark {mark!r}. Correct it, or give --decimal {other}"
            )
        raise ValueError(EITHER_MARK_ADVICE)
    text = text.replace(mark, ".").replace("d", "e")
    try:
        return float(_EXPONENT_WITHOUT_LETTER.sub(r"\1e\2", text))
    except ValueError:
        raise ValueError("is not a plain number. Correct it, or leave its column out.") from None
