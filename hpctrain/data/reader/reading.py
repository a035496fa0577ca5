"""Reading runs of rows into memory: into arrays, or straight to their places in batches."""

import copy
import math
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby, pairwise
from types import EllipsisType
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.batch import Batch, aligned
from hpctrain.data.order import cut
from hpctrain.data.ragged import held_apart
from hpctrain.data.reader.base_table import BaseTable
from hpctrain.data.reader.catalog import BatchField, Catalog, StoredRun
from hpctrain.data.reader.selection import Selection
from hpctrain.data.sizing import ceil_div, in_lists
from hpctrain.data.sources.columns import Column
from hpctrain.data.sources.scan import RowGroup, ScannedFile
from hpctrain.data.sources.source import Source, changed

# Smaller rows cost less to copy than to place one by one.
SMALLEST_SCATTERED_ROW = 4096

_PAGE_BYTES = 2**23
_HUGE_PAGE = 2**21
_FEWEST_PAGES_PER_ROUND = 8
_BYTES_PER_REQUEST = 1024  # In Python's objects, which for short runs outweigh the rows.
_FEWEST_REQUESTS_AT_ONCE = 256
_SMALLEST_SCRATCH = 2**16
_BRIDGED_BYTES = 2**14
_MOST_READS = 8


@dataclass(slots=True)
class Scattered:
    """Rows that lie anywhere in memory. Like an array, they can be sliced and assigned to."""

    rows: list[memoryview]
    nowhere: memoryview  # Takes the rows that nobody wants.

    def __getitem__(self, part: slice) -> "Scattered":
        return Scattered(self.rows[part], self.nowhere)

    def __setitem__(self, _: EllipsisType, values: np.ndarray) -> None:
        for row, value in zip(self.rows, values.reshape(len(values), -1).view("u1"), strict=True):
            row[:] = value.data

    def spread(self, places: np.ndarray) -> list[memoryview]:
        """Return the rows at these rising places. The gaps between them lead nowhere."""
        spread = [self.nowhere] * (int(places[-1]) + 1)
        for place, row in zip(places.tolist(), self.rows, strict=True):
            spread[place] = row
        return spread


class Pages:
    """The memory of one field's batches, a few steps to a page.

    Fresh memory costs more than the read that fills it. So a page is used again, but only when
    nothing refers to its batches any more.
    """

    def __init__(self, shape: tuple[int, ...], dtype: np.dtype, steps: int, slots: int) -> None:
        self._row_bytes = math.prod(shape) * dtype.itemsize
        most_steps = min(_PAGE_BYTES // (slots * self._row_bytes), steps // _FEWEST_PAGES_PER_ROUND)
        self._shape, self._dtype = (max(1, most_steps), slots, *shape), dtype
        self._nowhere = memoryview(bytearray(self._row_bytes))
        self._lent: list[tuple[weakref.ref[np.ndarray], _Page]] = []

    def lend(
        self, picks: np.ndarray, pool_rows: int, steps: int
    ) -> tuple[Scattered, Iterator[np.ndarray]]:
        """Return where each row of a pool is to be read to, and each step's array of rows."""
        steps_each, slots = self._shape[:2]
        count = ceil_div(steps, steps_each)
        free, lent = [], []
        for loan, page in self._lent:
            if loan() is None:
                free.append(page)
            else:
                lent.append((loan, page))
        pages = free[:count]
        pages += [_Page(steps_each * slots, self._row_bytes) for _ in range(count - len(pages))]
        # Every view of such an array keeps it alive, so it is gone when its last batch is.
        loans = [np.frombuffer(page.memory, self._dtype) for page in pages]
        self._lent = lent + list(zip(map(weakref.ref, loans), pages, strict=True))

        rows = [row for page in pages for row in page.rows] + [self._nowhere]
        places = np.full(pool_rows, -1)
        places[picks] = np.arange(len(picks))
        scattered = Scattered([rows[place] for place in places.tolist()], self._nowhere)
        return scattered, (step for _ in pages for step in loans.pop(0).reshape(self._shape))


class _Page:
    def __init__(self, rows: int, row_bytes: int) -> None:
        size = rows * row_bytes
        # numpy asks for huge pages from this size on. Aligned, it gets them at the ends too.
        alignment = _HUGE_PAGE if size >= 2 * _HUGE_PAGE else 128
        self.memory = aligned((size,), np.dtype(np.uint8), alignment).data
        self.rows = [self.memory[start : start + row_bytes] for start in range(0, size, row_bytes)]


class ReadRequest(NamedTuple):
    """Positions within one block that are to be read into a batch, from its row `at` on."""

    start: int
    stop: int
    into: Batch
    at: int


_Run = tuple[StoredRun, ReadRequest, int]  # With the number of its first row.


class Table(BaseTable[Catalog]):
    """A selection of stored rows and fields, and the reading of them from the files."""

    @property
    def requests_at_once(self) -> int:
        return max(_FEWEST_REQUESTS_AT_ONCE, self.budget // 8 // _BYTES_PER_REQUEST)

    @property
    def scratch_bytes(self) -> int:
        return max(_SMALLEST_SCRATCH, self.budget // 8)

    def read(self, start: int, stop: int) -> Batch:
        rows = self.allocate(stop - start)
        self.read_into(rows, start)
        return rows

    def read_rows(self, rows: Selection, into: Batch) -> None:
        """Read any rows of the catalog, in as few reads as decode no chunk without need."""
        part = copy.copy(self)
        part.selection, part.outputs = rows, {name: self.outputs[name] for name in into}
        far = rows.starts[1:][rows.starts[1:] - rows.stops[:-1] >= self._bridged_rows]
        edges = self.catalog.trajectory_edges
        edges = edges[slice(*edges.searchsorted([rows.starts[0], rows.stops[-1]]))]
        cuts = np.union1d(rows.positions_of(np.append(far, edges)), [0, len(rows)]).tolist()
        requests = (ReadRequest(start, stop, into, start) for start, stop in pairwise(cuts))
        for some in in_lists(requests, self.requests_at_once):
            part._serve(some)

    @property
    def _bridged_rows(self) -> int:
        """The shortest gap between rows that costs less to skip than to read."""
        return max(self.blocks.chunk_rows, _BRIDGED_BYTES // self.blocks.row_bytes)

    def read_into(self, rows: Batch, start: int) -> None:
        """Fill `rows` from this position on."""
        pieces = cut(self.blocks.edges.data, start, start + len(rows.index))
        self.fill(ReadRequest(low, high, rows, low - start) for _, low, high in pieces)

    def fill(self, requests: Iterable[ReadRequest]) -> None:
        """Serve requests, which are in rising order, with one file open at a time."""
        if self.blocks.joins_trajectories:
            requests = chain.from_iterable(map(self._by_trajectory, requests))
        for some in in_lists(requests, self.requests_at_once):
            self._serve(some)

    def _by_trajectory(self, request: ReadRequest) -> Iterator[ReadRequest]:
        first, last = self.selection.rows_at(np.array([request.start, request.stop - 1]))
        cuts = self.selection.positions_of(self.catalog.trajectory_starts(first, last))
        for start, stop in pairwise([request.start, *cuts.tolist(), request.stop]):
            if start < stop:
                yield ReadRequest(start, stop, request.into, request.at + start - request.start)

    def _serve(self, requests: list[ReadRequest]) -> None:
        ends = np.array([(request.start, request.stop - 1) for request in requests], np.int64)
        firsts, lasts = self.selection.rows_at(ends.reshape(-1, 2).T)
        places = self.catalog.locate(firsts, lasts - firsts + 1)
        placed = zip(places, requests, firsts.tolist(), strict=True)
        for scanned, in_one_file in groupby(placed, lambda item: item[0].file):
            runs = list(in_one_file)
            is_sound = partial(self._vouches_for_runs, scanned, runs)
            read_from(scanned, partial(self._read_runs, runs), is_sound)

    def _read_runs(self, runs: list[_Run], file: Source) -> None:
        group, readers = None, {}
        for place, request, first in runs:
            if place.group is not group:
                group, readers = place.group, self._field_readers(file, place.group)
            self._read_fields(readers, place, request, first)

    def _vouches_for_runs(self, file: ScannedFile, runs: list[_Run]) -> bool:
        positions = (np.arange(request.start, request.stop) for _, request, _ in runs)
        return self._vouches_for(file, map(self.selection.rows_at, positions))

    def _vouches_for(self, file: ScannedFile, rows: Iterable[np.ndarray]) -> bool:
        return self.catalog.vouches_for(file, rows)

    def _field_readers(self, file: Source, group: RowGroup) -> dict[str, "_FieldReader"]:
        return {
            name: _FieldReader(file, group.columns[output.column], output, self.scratch_bytes)
            for name, output in self.outputs.items()
        }

    def _read_fields(
        self, readers: dict[str, "_FieldReader"], place: StoredRun, request: ReadRequest, first: int
    ) -> None:
        into, rows, count = request.into, place.rows, request.stop - request.start
        part = slice(request.at, request.at + count)
        if len(rows) == count:
            into.index[part] = np.arange(first, first + count)
            kept = None
        else:
            into.index[part] = self.selection.rows_at(np.arange(request.start, request.stop))
            kept = into.index[part] - first
        for name, reader in readers.items():
            reader.read(place, kept, into[name][part])


def read_from(
    scanned: ScannedFile, read: Callable[[Source], None], is_sound: Callable[[], bool]
) -> None:
    """Open a file for `read`, and again if the file was touched meanwhile.

    `is_sound` is asked afterwards, so that no row of a changed file is served, and so that a
    failed read is blamed on the change.
    """
    for _ in range(_MOST_READS):
        try:
            with closing(scanned.source(scanned.path)) as file:
                read(file)
        except Exception:
            if is_sound():
                raise
        else:
            if is_sound():
                return
    raise changed(scanned.path, "kept changing")


def unreadable(file: Source, column: Column, rows: range, error: Exception) -> InputError:
    """Return the error for rows that the file's library failed to read."""
    return InputError(
        f"In {file.path}, rows {rows[0]} to {rows[-1]} of {column.storage.path!r} cannot be read "
        f"({error}). Copy or write the file again."
    )


class _FieldReader:
    """Reads one field of one group. Values that need converting pass through in small pieces."""

    def __init__(
        self, file: Source, column: Column, output: BatchField, scratch_bytes: int
    ) -> None:
        if column.home:
            file, column = file.companion(*column.home), column._replace(home=None)
        self._file, self._output, self._scratch_bytes = file, output, scratch_bytes
        self._column = column._replace(gives_lengths=True) if output.gives_lengths else column
        self._is_as_stored = self._column.is_stored_as(output.frame_shape, output.dtype)
        self._offset = column.storage.offset if self._is_as_stored else None
        self._trajectory = 0

    def read(self, place: StoredRun, kept: np.ndarray | None, out: np.ndarray | Scattered) -> None:
        """Read a run into `out`. If the selection has gaps, `kept` lists the wanted rows."""
        self._trajectory, rows = place.trajectory, place.rows
        try:
            if self._offset is not None and (buffers := _buffers(out, kept)):
                start = self._offset + rows.start * self._column.stored_row_bytes
                self._file.read_bytes(start, buffers)
            elif self._is_as_stored and isinstance(out, np.ndarray) and kept is None:
                self._column.read_as_stored(self._file, rows, out)
            else:
                self._read_in_pieces(rows, kept, out)
        except InputError:
            raise
        except self._file.errors as error:
            raise unreadable(self._file, self._column, rows, error) from error

    def _read_in_pieces(
        self, rows: range, kept: np.ndarray | None, out: np.ndarray | Scattered
    ) -> None:
        rows_each = self._rows_at_once()
        for first in range(0, len(rows), rows_each):
            if kept is None:
                self._read_piece(
                    rows[first : first + rows_each], None, out[first : first + rows_each]
                )
                continue
            low, high = kept.searchsorted([first, first + rows_each])
            if low < high:
                piece = rows[kept[low] : kept[high - 1] + 1]
                self._read_piece(piece, kept[low:high] - kept[low], out[low:high])

    def _rows_at_once(self) -> int:
        storage = self._column.storage
        row_bytes = max(1, self._output.measured_row_bytes, self._column.stored_row_bytes)
        # A chunk is decoded whole, so smaller pieces would cost time and save nothing.
        chunk_bytes = math.prod(storage.chunks or ()) * storage.dtype.itemsize
        return max(1, max(self._scratch_bytes, chunk_bytes) // row_bytes)

    def _read_piece(
        self, rows: range, kept: np.ndarray | None, out: np.ndarray | Scattered
    ) -> None:
        source = self._file, self._trajectory, rows
        if elements := self._output.elements:
            whole = held_apart(self._column.rows_apart(*source, elements.dtype))
        elif kept is None and isinstance(out, np.ndarray):
            self._column.read(*source, out)
            return
        else:
            whole = np.empty((len(rows), *self._output.shape), self._output.dtype)
            self._column.read(*source, whole)
        out[...] = whole if kept is None else whole.take(kept, axis=0)


def _buffers(out: np.ndarray | Scattered, kept: np.ndarray | None) -> list[memoryview]:
    """Return the buffers for a run's bytes, or none if the bytes cannot go there directly."""
    if isinstance(out, Scattered):
        return out.rows if kept is None else out.spread(kept)
    return [out.reshape(-1).view(np.uint8).data] if kept is None else []
