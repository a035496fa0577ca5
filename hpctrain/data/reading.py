"""Reading runs of rows into memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from itertools import groupby

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from hpctrain.data.batch import Batch, copy_into, view
from hpctrain.data.blocks import Blocks
from hpctrain.data.boxes import OpenFile
from hpctrain.data.catalog import Catalog, Output, Place
from hpctrain.data.hdf5 import HDF5_ERRORS, require_unchanged
from hpctrain.data.order import cut
from hpctrain.data.selection import Selection
from hpctrain.data.sharing import Communicator, on_every_rank
from hpctrain.data.sizing import share
from hpctrain.errors import InputError

# A position, and the rows to fill from there on. They lie within one block.
Request = tuple[int, Batch]

_SHARED_AT_ONCE = 2**25


@dataclass(frozen=True)
class Table:
    """Some rows and fields of a catalog. It holds no handles, so it forks and pickles."""

    catalog: Catalog
    selection: Selection
    outputs: Mapping[str, Output]
    blocks: Blocks

    def __len__(self) -> int:
        return len(self.selection)

    def allocate(self, rows: int) -> Batch:
        arrays = {name: np.empty((rows, *o.shape), o.dtype) for name, o in self.outputs.items()}
        return Batch(arrays, np.empty(rows, np.int64))

    def read(self, start: int, stop: int) -> Batch:
        rows = self.allocate(stop - start)
        pieces = cut(self.blocks.edges, start, stop)
        self.fill((low, view(rows, low - start, high - start)) for _, low, high in pieces)
        return rows

    def read_together(self, comm: Communicator) -> Batch:
        """Every row on every rank, with each block read by one of them."""
        edges, rows = self.blocks.edges, self.allocate(len(self))
        row_bytes = 8 + sum(output.row_bytes for output in self.outputs.values())
        blocks_at_once = max(1, _SHARED_AT_ONCE // (row_bytes * self.blocks.typical_rows or 1))
        for first in range(0, len(edges) - 1, blocks_at_once):
            turn = edges[first : first + blocks_at_once + 1]
            blocks = share(len(turn) - 1, comm.rank, comm.size)
            mine = int(turn[blocks.start]), int(turn[blocks.stop])
            start = int(turn[0])
            for part in on_every_rank(comm, partial(self.read, *mine)):
                copy_into(view(rows, start, start + len(part.index)), part)
                start += len(part.index)
        return rows

    def fill(self, requests: Iterable[Request]) -> None:
        """Serve requests in rising order with one file open at a time, each opened once."""
        placed = (self._place(*request) for request in requests)
        for _, in_one_file in groupby(placed, lambda request: request[0].file.path):
            file = None
            try:
                for place, out in in_one_file:
                    file = file or OpenFile(place.file.path)
                    self._read_fields(file, place, out)
            finally:
                if file:
                    file.close()
                    # Afterwards, so that no row of a changed file is served, and so that
                    # a failed read is blamed on the change.
                    require_unchanged(place.file.stamps)

    def _place(self, position: int, out: Batch) -> tuple[Place, Batch]:
        out.index[...] = self.selection.rows_at(np.arange(position, position + len(out.index)))
        return self.catalog.locate(int(out.index[0])), out

    def _read_fields(self, file: OpenFile, place: Place, out: Batch) -> None:
        index = out.index
        rows = range(place.row, place.row + int(index[-1] - index[0]) + 1)
        for name, output in self.outputs.items():
            target = out[name]
            try:
                if len(rows) == len(index):
                    _read_output(file, place, output, rows, target)
                else:  # The selection has gaps here.
                    whole = np.empty((len(rows), *output.shape), output.dtype)
                    _read_output(file, place, output, rows, whole)
                    target[...] = whole[index - index[0]]
            except InputError:
                raise
            except HDF5_ERRORS as error:
                path = place.group.columns[output.column].storage.path
                raise InputError(
                    f"In {file.path}, rows {rows[0]} to {rows[-1]} of {path!r} cannot be read "
                    f"({error}). Copy or write the file again."
                ) from error


def _read_output(file: OpenFile, at: Place, output: Output, rows: range, out: np.ndarray) -> None:
    column, steps = at.group.columns[output.column], output.field.steps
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
