"""CSV, TSV and whitespace tables as a source."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from hpctrain.pack import numbers
from hpctrain.pack.source import Block, Choice, Column, Source
from hpctrain.pack.text import Record, TableFormat, TextFile, split
from hpctrain.pack.text_layout import find_layout

_BLOCK_CHARACTERS = 1 << 18
_SUMMARY_ROWS = frozenset(["total", "totals", "grand total", "sum", "mean", "average"])


class TableSource(Source):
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
            self.columns[name] = Column(dtype, unnamed=unnamed)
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
        if len(cells) != self._layout.usual_cells or not any(map(numbers.is_number, cells[1:])):
            return
        if 0 in self._layout.text_columns or not numbers.is_number(cells[0]):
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
                values.append(numbers.read_number(cell, mark, certain))
        except ValueError as problem:
            row, column = divmod(len(values), len(names))
            raise self._file.error(
                rows[row].line, f"{cell[:60]!r} in column {names[column]} {problem}"
            ) from None
        return np.array(values)
