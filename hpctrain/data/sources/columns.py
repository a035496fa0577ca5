"""One field in one file or group: which part of a dataset is a row, and how to read rows."""

from typing import NamedTuple

import numpy as np

from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.conventions import Packing
from hpctrain.data.sources.coordinates import NO_COORDINATES, FieldCoordinates
from hpctrain.data.sources.field_metadata import UNKNOWN, FieldMetadata
from hpctrain.data.sources.indexing import sliced
from hpctrain.data.sources.source import Source
from hpctrain.data.sources.storage import Box, Storage

TEXT = np.dtype(object)
MARK_EVERY = 4096


class EndToEnd(NamedTuple):
    """Rows of different lengths that follow each other in one dataset."""

    lengths: "Column"
    marks: np.ndarray  # Where every MARK_EVERY-th row starts.


class Column(NamedTuple):
    """A field's view of one stored array, as rows."""

    storage: Storage
    row_axis: int | None  # Axes are the dataset's. None makes one value serve every row.
    trajectory_axis: int | None
    rows: int
    row_shape: tuple[int, ...]  # With the longest row's length first, if lengths differ.
    dtype: np.dtype  # After decoding.
    stored_row_bytes: int = 0  # With the members and places that the field leaves out.
    member: tuple[str, ...] = ()
    packing: Packing | None = None
    is_vlen: bool = False
    end_to_end: EndToEnd | None = None
    gives_lengths: bool = False  # Reads as each row's length, not its values.
    picks: int | tuple[int, ...] | None = None  # One place along the last axis, or a new order.
    meaning: FieldMetadata = UNKNOWN
    has_missing_marks: bool = False  # `pack` stored weights beside these targets.
    text_bytes: int = 0  # The size of a typical string, from a sample.
    axes: tuple[Axis, ...] = ()  # One for each of the array's, if the file says anything of them.
    picked: tuple[Axis, ...] = ()  # The axes of which a slice has taken one place.
    home: tuple[type[Source], str] | None = None  # The file of a constant that lives elsewhere.
    coordinates: FieldCoordinates = NO_COORDINATES
    # The axes and coordinates of the whole array, if the field is a slice of it.
    unsliced: tuple[tuple[Axis, ...], FieldCoordinates] | None = None

    @property
    def inner_axes(self) -> list[int]:
        """The axes of the array that a row keeps."""
        outer = (self.row_axis, self.trajectory_axis)
        return [axis for axis in range(len(self.storage.shape)) if axis not in outer]

    @property
    def is_box(self) -> bool:
        """Whether a row is a box of the array, so that a part of it can be read alone."""
        sides = tuple(self.storage.shape[axis] for axis in self.inner_axes)
        return sides == self.row_shape and self.picks is None and not self.gives_lengths

    @property
    def time(self) -> Axis | None:
        """The axis that counts rows, if the file says anything of it."""
        return self.axes[self.row_axis] if self.axes and self.row_axis is not None else None

    @property
    def trajectories(self) -> int | None:
        """The number of trajectories in the array, or None if it has no axis for them."""
        return None if self.trajectory_axis is None else self.storage.shape[self.trajectory_axis]

    @property
    def is_ragged(self) -> bool:
        return self.is_vlen or self.end_to_end is not None

    @property
    def is_padded(self) -> bool:
        """Whether the rows go on after the array ends. No window takes those, which read as 0."""
        if self.row_axis is None or self.end_to_end:
            return False
        return self.rows > self.storage.shape[self.row_axis]

    @property
    def mean_length(self) -> float:
        """The mean length of the rows. For variable-length arrays, the longest stands in."""
        if self.end_to_end:
            return int(self.end_to_end.marks[-1]) / max(self.rows, 1)
        return self.row_shape[0]

    @property
    def rows_per_chunk(self) -> int:
        """The number of rows that must be decoded to read one."""
        chunks, filters = self.storage.chunks, self.storage.filters
        if chunks is None or self.row_axis is None or not self.rows:
            return 1
        if not filters and chunks[1:] == self.storage.shape[1:] and self.row_axis == 0:
            return 1
        stored_rows = self.storage.shape[self.row_axis]
        return max(1, min(chunks[self.row_axis], stored_rows) * self.rows // max(stored_rows, 1))

    def with_rows(self, rows: slice) -> "Column":
        """Return the column with only these rows, which must not lie end to end."""
        if self.row_axis is None:
            return self
        items = [slice(None)] * len(self.storage.shape)
        items[self.row_axis] = rows
        return self._replace(
            storage=sliced(self.storage, items),
            rows=len(range(self.rows)[rows]),
            axes=tuple(axis.part(item) for axis, item in zip(self.axes, items, strict=False)),
            coordinates=self.coordinates.take(self.time.name, rows)
            if self.time
            else self.coordinates,
        )

    def read(self, file: Source, trajectory: int, rows: range, out: np.ndarray) -> None:
        """Fill `out`, which may be of a wider type and, for padding, have longer rows."""
        if self.gives_lengths:
            out[...] = self._lengths(file, trajectory, rows)
        elif self.is_ragged:
            lengths, values = self._ragged(file, trajectory, rows)
            out[...] = 0
            out[np.arange(out.shape[1]) < lengths[:, None]] = values
        elif out.shape[1:] != self.row_shape:
            out[:, : self.row_shape[0]] = self.values(file, trajectory, rows)
            out[:, self.row_shape[0] :] = 0
        elif self.is_stored_as(out.shape[1:], out.dtype):
            self.read_as_stored(file, rows, out)
        else:
            out[...] = self.values(file, trajectory, rows)

    def rows_apart(
        self, file: Source, trajectory: int, rows: range, dtype: np.dtype
    ) -> list[np.ndarray]:
        """Read one array for each row, at its own length."""
        if self.is_ragged:
            lengths, values = self._ragged(file, trajectory, rows)
            return np.split(values.astype(dtype, copy=False), lengths.cumsum()[:-1])
        values = self.values(file, trajectory, rows).astype(dtype, copy=False)
        return list(values) * (len(rows) if self.row_axis is None else 1)

    def read_as_stored(self, file: Source, rows: range, out: np.ndarray) -> None:
        """Fill `out`, for which `is_stored_as` holds, with no array in between."""
        file.read(self.storage, (rows, *map(range, self.storage.shape[1:])), out)

    def values(self, file: Source, trajectory: int, rows: range, part: Box = ()) -> np.ndarray:
        """Read and decode rows, or a part of each, with the row axis first. A constant has one."""
        if self.is_padded:
            return self._padded_values(file, trajectory, rows, part)
        if self.home:
            file = file.companion(*self.home)
        box = [range(length) for length in self.storage.shape]
        if part:
            for axis, side in zip(self.inner_axes, part, strict=True):
                box[axis] = side
        if self.row_axis is not None:
            box[self.row_axis] = rows
        if self.trajectory_axis is not None:
            box[self.trajectory_axis] = range(trajectory, trajectory + 1)
        values = file.read(self.storage, tuple(box))
        for name in self.member:
            values = values[name]
        if self.picks is not None:
            values = values.take(self.picks, axis=-1)
        leading = [axis for axis in (self.trajectory_axis, self.row_axis) if axis is not None]
        values = np.moveaxis(values, leading, range(len(leading)))
        count = 1 if self.row_axis is None else len(rows)
        values = values.reshape(count, *values.shape[len(leading) :])
        if self.dtype == TEXT:
            return _as_text(values)
        return self.packing.decode(values) if self.packing and not self.is_vlen else values

    def is_stored_as(self, row_shape: tuple[int, ...], dtype: np.dtype) -> bool:
        """Whether the dataset's own rows are such rows, with nothing to convert."""
        changes = (self.trajectory_axis, self.packing, self.picks)
        is_plain = self.row_axis == 0 and changes == (None, None, None)
        is_alike = (row_shape, dtype) == (self.storage.shape[1:], self.storage.dtype)
        is_built = dtype == TEXT or self.is_ragged or self.gives_lengths or self.is_padded
        return is_plain and is_alike and not is_built

    def _padded_values(self, file: Source, trajectory: int, rows: range, part: Box) -> np.ndarray:
        assert self.row_axis is not None
        count = self.storage.shape[self.row_axis]
        stored = range(count)[rows.start : rows.stop]
        values = self._replace(rows=count).values(file, trajectory, stored, part)
        padding = np.zeros((len(rows) - len(stored), *values.shape[1:]), values.dtype)
        return np.concatenate([values, padding])

    def _lengths(self, file: Source, trajectory: int, rows: range) -> np.ndarray | int:
        if self.end_to_end:
            return self.end_to_end.lengths.values(file, 0, rows).ravel()
        return self._ragged(file, trajectory, rows)[0] if self.is_vlen else self.row_shape[0]

    def _ragged(self, file: Source, trajectory: int, rows: range) -> tuple[np.ndarray, np.ndarray]:
        """Read the rows' lengths, and their values end to end."""
        if self.end_to_end is None:
            arrays = self.values(file, trajectory, rows).ravel()
            lengths, values = np.array([len(a) for a in arrays]), np.concatenate(list(arrays))
            return lengths, self.packing.decode(values) if self.packing else values
        mark, skipped = divmod(rows.start, MARK_EVERY)
        since_mark = range(rows.start - skipped, rows.stop)
        lengths = self.end_to_end.lengths.values(file, 0, since_mark).ravel().astype(np.int64)
        first = int(self.end_to_end.marks[mark] + lengths[:skipped].sum())
        lengths = lengths[skipped:]
        return lengths, self.values(file, trajectory, range(first, first + int(lengths.sum())))


def _as_text(values: np.ndarray) -> np.ndarray:
    texts = [value.decode(errors="replace") for value in values.ravel().tolist()]
    return np.array(texts, TEXT).reshape(values.shape)
