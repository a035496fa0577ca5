"""Finds the last rows that no field has written, as a simulation leaves them when it is killed.

Unwritten chunks alone say nothing: Zarr leaves out those that hold only the fill value, and HDF5
files may be sparse on purpose. A fill that reads as NaN needs no help, since it is missing.
"""

import math
import posixpath
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.sources.columns import Column
from hpctrain.data.sources.dataset_info import is_auxiliary_name
from hpctrain.data.sources.indexing import View, sliced
from hpctrain.data.sources.source import Source
from hpctrain.data.sources.storage import Box, Storage

_MOST_BYTES_AT_ONCE = 2**22
_SAMPLE_OF_A_CLOCK = 16
_Fills = set[tuple[np.dtype, bytes]]


class _Line(NamedTuple):
    """A whole stored array, one of its axes, and the places that a column takes along that."""

    storage: Storage
    axis: int
    places: range

    @classmethod
    def of(cls, storage: Storage, axis: int) -> "_Line":
        if not isinstance(view := storage.layout, View):
            return cls(storage, axis, range(storage.shape[axis]))
        kept = [(n, side) for n, side in enumerate(view.places) if isinstance(side, range)]
        return cls(view.whole, *kept[axis])

    @property
    def length(self) -> int:
        return self.storage.shape[self.axis]


class UnwrittenRows:
    """Cuts the unwritten rows off the columns of one file."""

    def __init__(self, file: Source) -> None:
        self._file = file

    def cut_off(self, columns: list[Column]) -> list[Column]:
        """Return the columns of one group without their unwritten last rows and trajectories."""
        varying = [column for column in columns if column.row_axis is not None]
        if not any(map(_reads_as_numbers, varying)) or any(c.end_to_end for c in varying):
            return columns
        if not all(math.prod(column.storage.shape) for column in varying):
            return columns
        if kept := self._written(varying, [column.row_axis for column in varying]):
            columns = [_part(column, column.row_axis, kept) for column in columns]
        axes = [column.trajectory_axis for column in varying]
        if kept := self._written(varying, axes, last_row=kept[-1] if kept else -1):
            columns = [_part(column, column.trajectory_axis, kept) for column in columns]
        return columns

    def _written(
        self, columns: list[Column], axes: list[int | None], last_row: int | None = None
    ) -> range | None:
        """Return the places to keep along each column's axis, or None to keep all.

        With `last_row` the places are trajectories, which count only if they have got that far.
        """
        pairs = [(c, axis) for c, axis in zip(columns, axes, strict=True) if axis is not None]
        if len(pairs) < len(columns):
            return None
        lines = [_Line.of(column.storage, axis) for column, axis in pairs]
        fills = {
            (line.storage.dtype, one.value) for line in lines if (one := line.storage.unwritten)
        }
        blank = math.inf
        for column, line in zip(columns, lines, strict=True):
            box = list(map(range, line.storage.shape))
            if last_row is not None and column.row_axis is not None:
                rows = _Line.of(column.storage, column.row_axis)
                box[rows.axis] = range(rows.places[last_row], rows.places[last_row] + 1)
            if not (blank := min(blank, self._blank_at_end(line, box, fills))):
                return None
        if any(self._is_finished(line, fills) for line in self._neighbours(lines)):
            return None
        count = len(lines[0].places)
        start, stop = 0, count
        for line in lines:
            first, step = line.places.start, line.places.step
            if step > 0:
                stop = min(stop, len(range(first, line.length - int(blank), step)))
            else:
                start = max(start, len(range(first, line.length - int(blank) - 1, step)))
        return range(start, stop) if 0 < stop - start < count else None

    def _blank_at_end(self, line: _Line, box: list[range], fills: _Fills) -> int:
        """Count the last places along the axis at which the box holds only the fill value."""
        storage, axis = line.storage, line.axis
        stop = storage.unwritten.extent[axis] if storage.unwritten else line.length
        place_bytes = math.prod(map(len, box)) // line.length * storage.dtype.itemsize
        at_once = 1
        while stop:
            box[axis] = range(max(0, stop - at_once), stop)
            is_fill = np.moveaxis(self._is_fill(storage, tuple(box), fills), axis, 0)
            written = np.flatnonzero(~is_fill.reshape(len(is_fill), -1).all(1))
            if len(written):
                return line.length - box[axis][written[-1]] - 1
            stop = box[axis].start
            at_once = max(1, min(2 * at_once, _MOST_BYTES_AT_ONCE // place_bytes))
        return line.length

    def _is_fill(self, storage: Storage, box: Box, fills: _Fills) -> np.ndarray:
        """Compare values with the array's fill. Without one, 0 and its neighbours' stand in."""
        values = self._file.read(storage, box)
        if values.dtype.hasobject:
            return np.vectorize(len, [int])(values) == 0
        if storage.unwritten:
            fill = np.frombuffer(storage.unwritten.value, storage.dtype)
            return (values == fill) | (values != values)
        is_fill = values == np.zeros(1, storage.dtype)
        for dtype, value in fills:
            if dtype == storage.dtype:
                is_fill |= values == np.frombuffer(value, dtype)
        return is_fill | (values != values)

    def _is_finished(self, line: _Line, fills: _Fills) -> bool:
        """Return whether another array was written to its end, and is no clock or counter."""
        storage, box = line.storage, list(map(range, line.storage.shape))
        if len(box) == 1:
            last = self._file.read(storage, (box[0][-_SAMPLE_OF_A_CLOCK:],))
            if (last[1:] > last[:-1]).all():
                return False
        box[line.axis] = box[line.axis][-1:]
        return not self._is_fill(storage, tuple(box), fills).all()

    def _neighbours(self, lines: Sequence[_Line]) -> Iterator[_Line]:
        """Yield the other arrays of numbers that lie beside these and are as long."""
        own, first = {line.storage.path.strip("/") for line in lines}, lines[0]
        for path in self._paths_by_folder[posixpath.dirname(first.storage.path.strip("/"))]:
            if path in own or is_auxiliary_name(path):
                continue
            with suppress(InputError):
                for found in self._file.find(path).values():
                    shape, kind = found.storage.shape, found.storage.dtype.kind
                    if shape[first.axis : first.axis + 1] == (first.length,) and kind in "biufc":
                        yield _Line.of(found.storage, first.axis)

    @cached_property
    def _paths_by_folder(self) -> dict[str, list[str]]:
        paths = defaultdict(list)
        for path in self._file.paths():
            paths[posixpath.dirname(path.strip("/"))].append(path.strip("/"))
        return paths


def _reads_as_numbers(column: Column) -> bool:
    """Return whether the column's last chunk is unwritten, and would not read as missing."""
    storage = column.storage
    if storage.unwritten is None:
        return False
    fill = np.frombuffer(storage.unwritten.value, storage.dtype)
    for name in column.member:
        fill = fill[name]
    if column.packing:
        fill = column.packing.decode(fill)
    return bool((fill == fill).all())


def _part(column: Column, axis: int | None, kept: range) -> Column:
    """Return the column with only these places along the axis, if it has that axis."""
    if axis is None:
        return column
    places, items = slice(kept.start, kept.stop), [slice(None)] * len(column.storage.shape)
    items[axis] = places
    column = column._replace(storage=sliced(column.storage, items))
    if axis == column.row_axis:
        column = column._replace(rows=len(kept))
    if not column.axes:
        return column
    return column._replace(
        axes=(*column.axes[:axis], column.axes[axis].part(places), *column.axes[axis + 1 :]),
        coordinates=column.coordinates.take(column.axes[axis].name, places),
    )
