"""Reading runs of rows into memory: into arrays, or straight to their places in batches."""

import math
import weakref
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import groupby
from types import EllipsisType
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hpctrain._comm import Communicator, run_on_all
from hpctrain.data.batch import Batch, aligned, copy_into, view
from hpctrain.data.order import cut
from hpctrain.data.reader.blocks import Blocks
from hpctrain.data.reader.catalog import Catalog, Output, Place
from hpctrain.data.reader.selection import Selection
from hpctrain.data.sizing import ceil_div, share
from hpctrain.data.sources.source import Source, require_unchanged
from hpctrain.errors import InputError

# Smaller rows cost less to copy than to place one by one.
SMALLEST_SCATTERED_ROW = 4096

_PAGE_BYTES = 2**23
_FEWEST_PAGES_PER_ROUND = 8
_SHARED_AT_ONCE = 2**25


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
        """The rows at these rising places, with the gaps between them leading nowhere."""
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
        """Where to put each row of a pool, and the steps that then hold the picked rows."""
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
        self.memory = aligned((size,), np.dtype(np.uint8)).data
        self.rows = [self.memory[start : start + row_bytes] for start in range(0, size, row_bytes)]


class Request(NamedTuple):
    """Positions within one block, and the rows that they go into, from `at` on."""

    start: int
    stop: int
    into: Batch
    at: int


class Table:
    """Some rows and fields of a catalog. It holds no handles, so it forks and pickles."""

    def __init__(
        self, catalog: Catalog, selection: Selection, outputs: Mapping[str, Output], budget: int
    ) -> None:
        self.catalog, self.selection, self.outputs = catalog, selection, outputs
        self.budget = budget
        self.blocks = Blocks.plan(catalog, selection, budget)

    def __len__(self) -> int:
        return len(self.selection)

    def allocate(self, rows: int, without: Container[str] = ()) -> Batch:
        """Room for so many rows."""
        arrays = {
            name: aligned((rows, *output.shape), output.dtype)
            for name, output in self.outputs.items()
            if name not in without
        }
        return Batch(arrays, np.empty(rows, np.int64))

    def read(self, start: int, stop: int) -> Batch:
        """The rows at these positions, whatever the budget."""
        rows = self.allocate(stop - start)
        pieces = cut(self.blocks.edges.data, start, stop)
        self.fill([Request(low, high, rows, low - start) for _, low, high in pieces])
        return rows

    def read_together(self, comm: Communicator) -> Batch:
        """Every row on every rank, with each block read by one of them."""
        edges, rows = self.blocks.edges, self.allocate(len(self))
        row_bytes = 8 + sum(output.row_bytes for output in self.outputs.values())
        blocks_at_once = max(1, _SHARED_AT_ONCE // (row_bytes * self.blocks.typical_rows))
        for first in range(0, len(edges) - 1, blocks_at_once):
            turn = edges[first : first + blocks_at_once + 1]
            blocks = share(len(turn) - 1, comm.rank, comm.size)
            mine = int(turn[blocks.start]), int(turn[blocks.stop])
            start = int(turn[0])
            for part in comm.allgather(run_on_all(comm, partial(self.read, *mine))):
                copy_into(view(rows, start, start + len(part.index)), part)
                start += len(part.index)
        return rows

    def fill(self, requests: Sequence[Request]) -> None:
        """Serve requests in rising order with one file open at a time, each opened once."""
        ends = np.array([(request.start, request.stop - 1) for request in requests], np.int64)
        firsts, lasts = self.selection.rows_at(ends.reshape(-1, 2).T)
        places = self.catalog.locate(firsts, lasts - firsts + 1)
        placed = zip(places, requests, firsts.tolist(), strict=True)
        for scanned, in_one_file in groupby(placed, lambda item: item[0].file):
            file = scanned.source(scanned.path)
            try:
                for place, request, first in in_one_file:
                    self._read_fields(file, place, request, first)
            finally:
                file.close()
                # Afterwards, so that no row of a changed file is served, and so that a failed
                # read is blamed on the change.
                require_unchanged(scanned.stamps)

    def _read_fields(self, file: Source, place: Place, request: Request, first: int) -> None:
        into, rows, count = request.into, place.rows, request.stop - request.start
        part = slice(request.at, request.at + count)
        if len(rows) == count:
            into.index[part] = np.arange(first, first + count)
            kept = None
        else:
            into.index[part] = self.selection.rows_at(np.arange(request.start, request.stop))
            kept = into.index[part] - first
        for name, output in self.outputs.items():
            try:
                _read_kept(file, place, output, kept, into[name][part])
            except InputError:
                raise
            except file.errors as error:
                path = place.group.columns[output.column].storage.path
                raise InputError(
                    f"In {file.path}, rows {rows[0]} to {rows[-1]} of {path!r} cannot be read "
                    f"({error}). Copy or write the file again."
                ) from error


def _read_kept(
    file: Source, at: Place, output: Output, kept: np.ndarray | None, out: np.ndarray | Scattered
) -> None:
    """Where the selection has gaps, `kept` says which of the place's rows it holds."""
    if isinstance(out, Scattered):
        column = at.group.columns[output.column]
        offset = None if output.field.steps else column.storage.offset
        if offset is not None and column.is_stored_as(output.step_shape, output.dtype):
            buffers = out.rows if kept is None else out.spread(kept)
            file.read_bytes(offset + at.rows.start * len(out.nowhere), buffers)
            return
    elif kept is None:
        _read_output(file, at, output, out)
        return
    whole = np.empty((len(at.rows), *output.shape), output.dtype)
    _read_output(file, at, output, whole)
    out[...] = whole if kept is None else whole.take(kept, axis=0)


def _read_output(file: Source, at: Place, output: Output, out: np.ndarray) -> None:
    column, rows, steps = at.group.columns[output.column], at.rows, output.field.steps
    if output.gives_lengths:
        column = column._replace(gives_lengths=True)
    if steps is None:
        column.read(file, at.trajectory, rows, out)
        return
    span = range(rows.start + steps[0], rows.stop + steps[-1])
    series = np.empty((len(span), *output.step_shape), output.dtype)
    column.read(file, at.trajectory, span, series)
    windows = sliding_window_view(series, steps[-1] - steps[0] + 1, axis=0)
    out[...] = np.moveaxis(windows[..., :: steps.step], -1, 1)
