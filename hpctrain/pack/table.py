"""Text tables as a source, and how their separator, header and decimal mark are worked out."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median_high, mode
from typing import TypeVar

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.pack.source import Block, Choice, ColumnType, PackSource, check_width
from hpctrain.pack.text import (
    EITHER_MARK_ADVICE,
    SPACES,
    Record,
    TableFormat,
    TextFile,
    decimal_mark,
    fits_either_mark,
    is_number,
    is_text,
    read_number,
    split,
)

_BLOCK_CHARACTERS = 1 << 18
_SUMMARY_ROWS = frozenset(["total", "totals", "grand total", "sum", "mean", "average"])
_SEPARATORS = ("\t", ";", "|", ",", SPACES)
_SAMPLE_CHARACTERS = 1 << 15
_HEADER_ADVICE = (
    "Give the line that names the columns as --header N, or --header 0 if none does. "
    "If the cells are split wrongly, give --separator."
)
_Item = TypeVar("_Item")


class TableSource(PackSource):
    """A CSV, TSV or whitespace table."""

    is_table = True
    noun = "column"

    def __init__(self, path: Path, given: TableFormat) -> None:
        super().__init__(str(path), path.stat().st_size)
        self._file = TextFile(path, given)
        self._layout = layout = find_layout(self._file)
        header = layout.header.cells if layout.header else [""] * layout.width
        names = [" ".join(cell.split()) for cell in header[: layout.width]]
        counts = Counter(names)
        self._positions: dict[str, int] = {}
        for position, name in enumerate(names):
            unnamed = bool(layout.header) and (not name or name.startswith("Unnamed: "))
            if not layout.header:
                name = str(position + 1)
            elif not name or counts[name] > 1:
                name = f"{name} (column {position + 1})".strip()
            dtype = np.dtype(object if position in layout.text_columns else float)
            self.columns[name] = ColumnType(dtype, unnamed=unnamed)
            self._positions[name] = position
        if not layout.header:
            self.notes.append("Without a header, the columns are numbered from 1.")
        elif layout.first_line > 2:
            self.notes.append(
                f"The names are on line {layout.header.line}, "
                f"and the rows start after line {layout.first_line - 1}."
            )
        if layout.decimal == ",":
            self.notes.append("The decimal mark is a comma.")

    def blocks(self, choice: Choice) -> Iterator[Block]:
        rows: list[Record] = []
        limit = _BLOCK_CHARACTERS
        for row in self._rows():
            rows.append(row)
            if self._file.characters_read >= limit:
                yield self._convert(rows, choice, self._file.bytes_read() / self.size)
                rows, limit = [], self._file.characters_read + _BLOCK_CHARACTERS
        if rows:
            yield self._convert(rows, choice, 1)

    def _rows(self) -> Iterator[Record]:
        layout = self._layout
        header = layout.header.cells if layout.header else None
        lengths = {layout.width, layout.usual_cells, len(header or ())}
        last = None
        for record in self._file.records(layout.separator):
            cells = record.cells
            if record.line < layout.first_line or cells == header:  # Joined files repeat it.
                continue
            if record.comment is not None:
                self._check_comment(record.line, record.comment)
                continue
            if len(cells) != layout.width and (
                len(cells) < layout.width
                or len(cells) not in lengths
                or "".join(cells[layout.width :]).strip()
            ):
                raise self._file.error(
                    record.line,
                    f"{layout.separator.join(cells)[:60]!r} has {len(cells)} cells, but the table "
                    f"has {layout.width} columns. Correct the line, or start it with # to skip it.",
                )
            yield (last := record)
        if last and last.cells[0].strip(" :").lower() in _SUMMARY_ROWS:
            raise self._file.error(
                last.line,
                f"{last.cells[0]!r} looks like a summary of the rows above. "
                "Delete the line, or rename it if it is data.",
            )

    def _check_comment(self, line: int, comment: str) -> None:
        """Refuse to guess about a row that starts with an id such as #12, or with #N/A."""
        if self._file.given.comment is not None or comment[:1].isspace():
            return
        cells = split(comment, self._layout.separator)
        if len(cells) != self._layout.usual_cells or not any(map(is_number, cells[1:])):
            return
        if 0 in self._layout.text_columns or not is_number(cells[0]):
            raise self._file.error(
                line,
                f"{'#' + cells[0]!r} may start a comment or a row. "
                "Give --comment '#' to skip such lines, or --comment '' to keep them.",
            )

    def _convert(self, rows: list[Record], choice: Choice, share_read: float) -> Block:
        fields = {}
        for field, names in choice.items():
            positions = [self._positions[name] for name in names]
            cells = [row.cells[position] for row in rows for position in positions]
            if field == "ids":
                fields[field] = np.array([cell.strip() for cell in cells], dtype=object)
            else:
                fields[field] = self._numbers(cells, rows, list(names)).reshape(len(rows), -1)
        return Block(fields, share_read, [row.line for row in rows])

    def _numbers(self, cells: list[str], rows: list[Record], names: list[str]) -> np.ndarray:
        mark, certain = self._layout.decimal, self._file.given.decimal is not None
        if mark == ".":
            with suppress(ValueError):  # Most blocks hold nothing unusual.
                return np.array([cell or "nan" for cell in cells], dtype=float)
        values: list[float] = []
        try:
            for cell in cells:
                values.append(read_number(cell, mark, certain))
        except ValueError as problem:
            row, column = divmod(len(values), len(names))
            raise self._file.error(
                rows[row].line, f"{cell[:60]!r} in column {names[column]} {problem}"
            ) from None
        return np.array(values)


@dataclass(frozen=True)
class TextLayout:
    """How a text table is written."""

    separator: str
    header: Record | None
    first_line: int  # Where the rows start.
    width: int
    usual_cells: int  # More than the width if rows end with a separator.
    text_columns: frozenset[int]
    decimal: str


def find_layout(file: TextFile) -> TextLayout:
    """Works out from the first rows whatever the user did not say."""
    separator = file.given.separator or _find_separator(file)
    records = _sample(file.records(separator), lambda record: sum(map(len, record.cells)) + 1)
    shape = _Shape(file, records)
    header = _find_header(file, records, shape, separator)
    first_line = header.line + 1 if header else 1
    rows = [record for record in records if record.cells and record.line >= first_line]
    if header:
        # Only words right under the names, such as units or a rule, are passed over.
        skipped = next((i for i, row in enumerate(rows) if not shape.is_all_words(row)), 0)
    else:
        skipped = next((i for i, row in enumerate(rows) if any(map(is_number, row.cells))), 0)
    if skipped:
        first_line, rows = rows[skipped - 1].line + 1, rows[skipped:]
    if not rows:
        raise InputError(f"{file.path} has no rows under its header.")
    shape = _Shape(file, rows)
    width = _reach(header) if header else max(_reach(row) for row in shape.rows)
    decimal = file.given.decimal or _find_decimal(file, shape, separator)
    return TextLayout(
        separator, header, first_line, width, shape.cells, shape.text_columns, decimal
    )


class _Shape:
    """The usual row of a sample of a table: its width, and which columns hold numbers."""

    def __init__(self, file: TextFile, records: list[Record]) -> None:
        check_width(file.path, max((len(record.cells) for record in records), default=0))
        rows = [record for record in records if any(map(is_number, record.cells))]
        if not rows:
            raise InputError(
                f"{file.path} has no rows of numbers. "
                "If it should have, check its --separator, and the --comment mark."
            )
        self.cells = mode(len(row.cells) for row in reversed(rows))
        self.rows = [row for row in rows if len(row.cells) == self.cells]
        self.reach = median_high(map(_reach, self.rows))
        columns = list(zip(*(row.cells for row in self.rows), strict=True))
        counts = [(sum(map(is_number, cells)), sum(map(is_text, cells))) for cells in columns]
        self.number_columns = [i for i, (n, texts) in enumerate(counts) if n and n >= texts]
        self.text_columns = frozenset(i for i, (n, texts) in enumerate(counts) if texts > n)

    def is_row(self, record: Record) -> bool:
        cells = self._under_numbers(record)
        return len(record.cells) >= self.reach and not any(map(is_text, cells))

    def is_full_row(self, record: Record) -> bool:
        return self.is_row(record) and all(map(is_number, self._under_numbers(record)))

    def is_all_words(self, record: Record) -> bool:
        cells = self._under_numbers(record)
        has_words = any(is_text(cell) or cell.strip() == "-" for cell in cells)
        return has_words and not any(map(is_number, cells))

    def could_be_header(self, record: Record) -> bool:
        cells = self._under_numbers(record)
        words = sum(map(is_text, cells))
        fits = self.reach <= _reach(record) <= self.cells
        return fits and words > 0 and words >= max(sum(map(is_number, cells)), len(cells) / 2)

    def _under_numbers(self, record: Record) -> list[str]:
        return [record.cells[i] for i in self.number_columns if i < len(record.cells)]


def _sample(items: Iterable[_Item], size: Callable[[_Item], int]) -> list[_Item]:
    """Return the first items of a file, and at least a few however long they are."""
    sample: list[_Item] = []
    room = _SAMPLE_CHARACTERS
    for item in items:
        sample.append(item)
        room -= min(size(item), _SAMPLE_CHARACTERS // 5)
        if room < 0:
            break
    return sample


def _find_separator(file: TextFile) -> str:
    """Return the separator that leaves the most digits standing as numbers."""
    lines = _sample((line for line in file.lines() if not file.is_comment(line)), len)

    def merit(separator: str) -> int:
        rows = [cells for line in lines if len(cells := split(line, separator)) > 1]
        check_width(file.path, max(map(len, rows), default=0))
        if 2 * len(rows) < sum(1 for line in lines if line.strip()) and not any(
            all(map(is_number, cells)) for cells in rows
        ):
            return 0
        # Spaces would also split a name such as "run 7" in a table that has tabs.
        if separator == SPACES and rows and "\t" in lines[-1] and any(map(is_text, rows[-1])):
            return 0
        return sum(len(cell.strip()) for cells in rows for cell in cells if is_number(cell))

    return max(_SEPARATORS, key=merit)


def _find_header(
    file: TextFile, records: list[Record], shape: _Shape, separator: str
) -> Record | None:
    def uncommented(record: Record) -> Record:
        return Record(record.line, record.cells or split(record.comment or "", separator))

    if file.given.header == 0:
        return None
    if file.given.header:
        for record in map(uncommented, records):
            if record.line == file.given.header and _reach(record):
                return record
        raise file.error(file.given.header, "--header is not a line of names near the top.")
    first_row = next((r for r in records if r.cells and shape.is_full_row(r)), records[-1])
    above = [record for record in records if record.line < first_row.line]
    if headers := [record for record in above if shape.could_be_header(record)]:
        return max(headers, key=lambda header: sum(1 for cell in header.cells if cell.strip()))
    for record in reversed(above):
        if record.cells and not shape.is_row(record):
            raise file.error(
                record.line,
                f"{_quote(record)} is neither a row of numbers nor one name for each of the "
                f"{shape.reach} columns. {_HEADER_ADVICE}",
            )
    for record in map(uncommented, reversed(above)):
        if shape.could_be_header(record) and not any(map(is_number, record.cells)):
            return record
    first, *others = shape.rows
    if _looks_like_an_axis(first, others):
        raise file.error(first.line, f"{_quote(first)} may be names or values. {_HEADER_ADVICE}")
    return None


def _looks_like_an_axis(first: Record, others: Iterable[Record]) -> bool:
    """Whether the first row may be names that are numbers: 0, 1, 2, or wavelengths."""

    def values(record: Record) -> list[float]:
        cells = (cell.strip().replace(",", ".") for cell in record.cells)
        return [float(cell) for cell in cells if cell.replace(".", "", 1).isdecimal()]

    def is_ordered(row: list[float]) -> bool:
        return len(row) >= 4 and {(a > b) - (a < b) for a, b in pairwise(row)} in ({1}, {-1})

    names = [cell.strip() for cell in first.cells if is_number(cell)]
    if len(names) > 1 and names == [str(index) for index in range(len(names))]:
        return True
    return is_ordered(values(first)) and not any(is_ordered(values(row)) for row in others)


def _find_decimal(file: TextFile, shape: _Shape, separator: str) -> str:
    cells = [(row.line, row.cells[i]) for row in shape.rows for i in shape.number_columns]
    if mark := decimal_mark(cell for _, cell in cells if is_number(cell)):
        return mark
    if separator == ";":  # Such files mostly come from places that write a thousand as 1.000.
        for line, cell in cells:
            if fits_either_mark(cell):
                raise file.error(line, f"{cell!r} {EITHER_MARK_ADVICE}")
    return "."


def _reach(record: Record) -> int:
    """Return the number of cells, without the empty ones at the end."""
    return max((i + 1 for i, cell in enumerate(record.cells) if cell.strip()), default=0)


def _quote(record: Record) -> str:
    return repr(" | ".join(record.cells[:6])[:80])
