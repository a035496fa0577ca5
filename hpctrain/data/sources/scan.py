"""Scans a shard: which rows it holds, and whether they can be read."""

import math
import operator
import sys
from collections.abc import Iterable, Iterator
from contextlib import closing
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError, RowCountError, listing, near_choices
from hpctrain.data.fields import LENGTHS, Field
from hpctrain.data.sources.axis_checks import is_shared, require_rows_in_time
from hpctrain.data.sources.columns import MARK_EVERY, TEXT, Column, EndToEnd
from hpctrain.data.sources.conventions import packing_of
from hpctrain.data.sources.field_metadata import UNKNOWN, FieldMetadata
from hpctrain.data.sources.formats import source_of
from hpctrain.data.sources.locating import Located, Locator
from hpctrain.data.sources.source import Found, Source, Stamp, Stars
from hpctrain.data.sources.unwritten import UnwrittenRows

_PIECE_BYTES = 2**17
_BYTES_PER_ARRAY = 128
_MOST_UNSEEN_ROWS = 256  # They may all be far longer than those before them.


class RowGroup(NamedTuple):
    """One column per field, with equal rows: a whole file, or one match of a pattern."""

    columns: tuple[Column, ...]
    rows: int
    trajectories: int


class Join(NamedTuple):
    """What is known of an archive whose files hold different fields, once they are joined."""

    paths: tuple[str, ...]  # All files that were given, whether or not a field lies in them.
    warning: str | None  # Says which rows were left out, since only some fields have them.


class ScannedFile(NamedTuple):
    """All that the reader keeps of a file between reads."""

    source: type[Source]
    stamps: tuple[Stamp, ...]  # The shard's, then those of the files that it refers to.
    groups: tuple[RowGroup, ...]
    join: Join | None = None
    unwritten_rows: int = 0  # The last rows that no field has written, which are left out.
    absent: tuple[str, ...] = ()  # The paths of the optional fields that it lacks.
    first_row: int = 0  # Where its first group begins in the file, if a period has cut it.

    @property
    def rows(self) -> int:
        return _rows_in(self.groups)

    @property
    def path(self) -> str:
        return self.stamps[0].path


def scan_files(
    paths: Iterable[str], fields: Iterable[Field], reads_times: bool = False
) -> list[ScannedFile]:
    """Return each file's groups of rows. Whatever can be known to fail in reading fails here.

    The times of the rows are read if some field has windows, or with `reads_times`.
    """
    return list(map(_Scanner(list(fields), reads_times).scan, paths))


def warning_of_unwritten(files: Iterable[ScannedFile]) -> str | None:
    """Return a warning if the last rows of some files are left out."""
    if not (cut := [file for file in files if file.unwritten_rows]):
        return None
    return (
        f"The last rows of {listing((file.path for file in cut), 3)} were never written, as when "
        f"a simulation is killed, so {sum(file.unwritten_rows for file in cut):,} are left out. "
        "If they are data, set decode to false."
    )


def warning_of_coordinates(files: Iterable[ScannedFile]) -> str | None:
    """Return a warning that names the coordinates which could not be read, if there are any."""
    firsts: dict[str, str] = {}
    for file in files:
        for group in file.groups:
            for column in group.columns:
                for problem in column.coordinates.problems:
                    firsts.setdefault(problem, column.home[1] if column.home else file.path)
    if not firsts:
        return None
    said = [f"In {path}, {problem}" for problem, path in firsts.items()]
    more = f" So it is with {len(said) - 3:,} more." if len(said) > 3 else ""
    return f"{' '.join(said[:3])}{more} The fields are read, but not checked against these."


def group_of(columns: list[Column]) -> RowGroup:
    """Return the columns as one group, or refuse if they count other rows or trajectories."""
    return _group([_placed(column, columns) for column in columns])


class _Scanner:
    """Scans one file after another. A shard that is laid out like the last shares its columns."""

    def __init__(self, fields: list[Field], reads_times: bool) -> None:
        self._fields, self._has_windows = fields, any(field.steps for field in fields)
        self._locator = Locator(self._has_windows or reads_times)
        self._last_group = RowGroup((), 0, 0)
        self._last_columns: dict[tuple[Field, str], tuple[Found, Column]] = {}
        self._meanings: dict[FieldMetadata, FieldMetadata] = {}

    def scan(self, path: str) -> ScannedFile:
        with closing(source_of(path)) as file:
            file.open()
            try:
                stamp = Stamp.of(path)
                whole, cutter = list(self._groups(file)), UnwrittenRows(file)
                groups = tuple(self._written_part(group, cutter) for group in whole)
                others = map(Stamp.of, sorted(file.other_files))
                left_out = _rows_in(whole) - _rows_in(groups)
                return ScannedFile(type(file), (stamp, *others), groups, unwritten_rows=left_out)
            except InputError as error:
                raise type(error)(f"In {path}, {error}") from None
            except file.errors as error:
                raise InputError(f"{path} is damaged ({error}). Copy or write it again.") from error

    def _groups(self, file: Source) -> Iterator[RowGroup]:
        matches = [self._columns(file, field) for field in self._fields]
        for columns in _aligned(self._fields, matches):
            last = self._last_group.columns
            if not (last and all(map(operator.is_, columns, last))):
                self._last_group = group_of(columns)
            yield self._last_group

    def _written_part(self, group: RowGroup, cutter: UnwrittenRows) -> RowGroup:
        is_open_ended = any(column.storage.unwritten for column in group.columns)
        if not (is_open_ended and all(field.decode for field in self._fields)):
            return group
        return _group(cutter.cut_off(list(group.columns)))

    def _columns(self, file: Source, field: Field) -> dict[Stars, Column]:
        arrays = self._locator.locate(file, field)
        columns = {stars: self._column(file, field, located) for stars, located in arrays.items()}
        said = next((one.found.lengths for one in arrays.values()), None)
        if (counted_by := field.lengths or said) is None:
            return columns
        lengths = self._columns(file, Field(counted_by, decode=False))
        if lengths.keys() != columns.keys():
            raise InputError(f"{field.path!r} and {counted_by!r} match different groups.")
        return {stars: _end_to_end(file, columns[stars], lengths[stars]) for stars in columns}

    def _column(self, file: Source, field: Field, located: Located) -> Column:
        found, axes, picked, home, coordinates, unsliced = located
        key = field, found.member
        # Attributes may differ between equal layouts, and so may the values that are looked at.
        is_plain = (
            found.attributes is None and found.storage.is_raw and not (axes or home or unsliced)
        )
        if is_plain and (last := self._last_columns.get(key)) and last[0] == found:
            return last[1]
        # Thousands of shards may each name the same thousands of columns.
        found = found._replace(meaning=self._meanings.setdefault(found.meaning, found.meaning))
        try:
            column = _new_column(field, found)._replace(
                axes=axes, picked=picked, home=home, coordinates=coordinates, unsliced=unsliced
            )
            if self._has_windows:
                require_rows_in_time(field, column)
            column = _measured(file, column)
        except InputError as error:
            raise type(error)(f"the field {found.storage.path!r} {error}") from None
        if is_plain and column.dtype != TEXT:
            self._last_columns[key] = found, column
        return column


def _rows_in(groups: Iterable[RowGroup]) -> int:
    return sum(group.rows * group.trajectories for group in groups)


def _placed(column: Column, group: list[Column]) -> Column:
    """Return the column, without a trajectory axis if it is a constant that all of them share."""
    axis = column.trajectory_axis
    if axis is None or column.row_axis is not None or not is_shared(column, group):
        return column
    shape = (*column.row_shape[:axis], column.storage.shape[axis], *column.row_shape[axis:])
    return column._replace(trajectory_axis=None, row_shape=shape)


def _new_column(field: Field, found: Found) -> Column:
    storage = found.storage
    if field.constant and not storage.shape:
        field = replace(field, trajectory_axis=None)
    member, element, gives_lengths = _select(storage.dtype, found.member)
    row_axis, trajectory_axis, row_shape = _axes(field, storage.shape)
    stored_row_bytes = math.prod(row_shape) * storage.dtype.itemsize
    row_shape += element.shape
    dtype, is_vlen = _value_type(element.base)
    packing = packing_of(found, dtype) if field.decode else None
    if is_vlen and packing and packing.is_implied:
        packing = None

    # Names belong to the last axis, and mean nothing if that counts rows.
    meaning = found.meaning
    last_axis = len(storage.shape) - 1
    keeps_last_axis = bool(element.shape) or last_axis not in (row_axis, trajectory_axis)
    if meaning.columns and not (keeps_last_axis and row_shape[-1:] == (len(meaning.columns),)):
        meaning = meaning._replace(columns=())
    if found.pick is not None:
        if not keeps_last_axis:
            raise InputError("belongs to a table, so it takes no row_axis or trajectory_axis.")
        row_shape = row_shape[:-1]

    if gives_lengths and not (row_shape or is_vlen or field.lengths or found.lengths):
        raise InputError(f"has one value per row, so it has no {LENGTHS}.")
    return Column(
        storage,
        row_axis,
        trajectory_axis,
        rows=1 if row_axis is None else storage.shape[row_axis],
        row_shape=row_shape,
        dtype=dtype,
        stored_row_bytes=stored_row_bytes,
        member=member,
        packing=packing,
        is_vlen=is_vlen,
        gives_lengths=gives_lengths,
        picks=found.pick,
        meaning=UNKNOWN if gives_lengths else meaning,
        has_missing_marks=found.has_missing_marks,
    )


def _measured(file: Source, column: Column) -> Column:
    """Add to a column what only its values tell: its decoded type, and its rows' lengths."""
    if packing := column.packing:
        # Whole numbers, such as labels, stay whole unless one of them is missing.
        is_whole = packing.is_implied and column.dtype.kind != "f"
        if is_whole and not any(np.isnan(piece).any() for piece in _pieces(file, column)):
            return column._replace(packing=None)
        column = column._replace(dtype=packing.dtype)
    if column.is_vlen:
        if np.prod(column.row_shape) != 1 or column.row_axis is None:
            raise InputError("must hold one variable-length array per row. Choose another field.")
        return column._replace(row_shape=(_longest(file, column),))
    if column.dtype == TEXT and column.rows and column.trajectories != 0:
        rows = np.linspace(0, column.rows - 1, column.rows.bit_length(), dtype=int).tolist()
        texts = (text for row in rows for text in column.values(file, 0, range(row, row + 1)).flat)
        sizes = list(map(sys.getsizeof, texts))
        return column._replace(text_bytes=sum(sizes) // max(1, len(sizes)))
    return column


def _pieces(file: Source, column: Column, rows_each: int | None = None) -> Iterator[np.ndarray]:
    """Yield all the column's values, a few rows at a time."""
    if rows_each is None:
        rows_each = max(column.rows_per_chunk, _PIECE_BYTES // max(1, column.stored_row_bytes))
    for trajectory in range(1 if column.trajectories is None else column.trajectories):
        for start in range(0, column.rows, rows_each):
            rows = range(start, min(start + rows_each, column.rows))
            yield column.values(file, trajectory, rows).ravel()


def _longest(file: Source, column: Column) -> int:
    """Return the length of the longest variable-length array. Each read sizes the next."""
    longest, rows_each = 0, 1
    for trajectory in range(1 if column.trajectories is None else column.trajectories):
        start = 0
        while start < column.rows:
            rows = range(start, min(start + rows_each, column.rows))
            longest = max(longest, *map(len, column.values(file, trajectory, rows).flat))
            row_bytes = _BYTES_PER_ARRAY + longest * column.dtype.itemsize
            rows_each = min(2 * rows_each, 1 + _PIECE_BYTES // row_bytes, _MOST_UNSEEN_ROWS)
            start = rows.stop
    return longest


def _end_to_end(file: Source, column: Column, lengths: Column) -> Column:
    """Return the column as rows that lie end to end, after checking their `lengths`."""
    names = f"the lengths of {column.storage.path!r}, in {lengths.storage.path!r},"
    if lengths.dtype.kind not in "iu" or np.prod(lengths.row_shape) != 1:
        raise InputError(f"{names} must be one whole number per row.")
    marks, longest = [0], 0
    for piece in _pieces(file, lengths, MARK_EVERY):
        if piece.min() < 0:
            raise InputError(f"{names} include a negative one.")
        marks.append(marks[-1] + int(piece.sum()))
        longest = max(longest, int(piece.max()))
    if marks[-1] != column.rows:
        raise InputError(f"{names} add up to {marks[-1]:,}, but it holds {column.rows:,}.")
    return column._replace(
        rows=lengths.rows,
        row_shape=(longest, *column.row_shape),
        end_to_end=EndToEnd(lengths, np.array(marks)),
    )


def _aligned(fields: list[Field], matches: list[dict[Stars, Column]]) -> list[list[Column]]:
    """Return each group's columns. A field with fewer stars serves every group below it."""
    if not any(map(any, matches)):
        return [[match[()] for match in matches]]
    depths = [len(next(iter(match))) for match in matches]
    deepest = [m for m, depth in zip(matches, depths, strict=True) if depth == max(depths)]
    groups = []
    for stars in {stars: None for match in deepest for stars in match}:
        columns = []
        for field, match, depth in zip(fields, matches, depths, strict=True):
            if stars[:depth] not in match:
                raise InputError(
                    f"the group {'/'.join(stars)!r} has no {field.path!r}, though it has the "
                    "other fields. Narrow the pattern so that it leaves this group out."
                )
            columns.append(match[stars[:depth]])
        groups.append(columns)
    return groups


def _select(dtype: np.dtype, wanted: str) -> tuple[tuple[str, ...], np.dtype, bool]:
    """Follow `a.b` into a compound type: the names, their type, and if lengths are wanted."""
    member: list[str] = []
    shape, dtype = dtype.shape, dtype.base
    while dtype.names:
        fitting = [n for n in dtype.names if wanted == n or wanted.startswith((f"{n}.", f"{n}:"))]
        if not fitting:
            lacks = f"has no member {wanted!r}" if wanted else "is compound, so add ':member' to it"
            raise InputError(f"{lacks}. {near_choices(wanted, dtype.names)}")
        name = max(fitting, key=len)
        member.append(name)
        shape, dtype = shape + dtype[name].shape, dtype[name].base
        wanted = wanted[len(name) + 1 :]
    if wanted not in ("", LENGTHS):
        raise InputError(f"has no member {wanted!r}, since it holds plain {dtype.name} values.")
    return tuple(member), np.dtype((dtype, shape)), wanted == LENGTHS


def _axes(field: Field, shape: tuple[int, ...]) -> tuple[int | None, int | None, tuple[int, ...]]:
    """Return the row axis, the trajectory axis, and the shape that they leave."""
    axes = list(range(len(shape)))
    try:
        trajectory_axis = None if field.trajectory_axis is None else axes.pop(field.trajectory_axis)
        row_axis = None if field.constant else axes.pop(field.row_axis)
    except IndexError:
        if not shape:
            raise RowCountError(
                "is one value, not rows. Make it a constant to repeat it."
            ) from None
        raise InputError(
            f"has the shape {shape}, with too few axes for its row_axis or trajectory_axis."
        ) from None
    return row_axis, trajectory_axis, tuple([shape[axis] for axis in axes])


def _value_type(element: np.dtype) -> tuple[np.dtype, bool]:
    """Return the type in which values are given, and whether each element is an array of them."""
    if element.kind in "biufc":
        return np.dtype(element.type), False
    inner = element.metadata.get("vlen") if element.metadata else None
    if element.kind == "S" or inner is str or inner is bytes:
        return TEXT, False
    if inner is not None and np.dtype(inner).kind in "biufc":
        return np.dtype(np.dtype(inner).type), True
    raise InputError("holds references or opaque bytes, not numbers or text. Choose another field.")


def _group(columns: list[Column]) -> RowGroup:
    with_rows = [column for column in columns if column.row_axis is not None]
    rows = {column.rows for column in with_rows}
    trajectories = {c.trajectories for c in columns if c.trajectory_axis is not None} or {1}
    if len(rows) > 1:
        counts = listing(f"{c.storage.path!r} has {c.rows:,}" for c in with_rows)
        last_axes_agree = len({column.storage.shape[-1] for column in with_rows}) == 1
        remedy = (
            "Their last axes agree: if those count the rows, set row_axis to -1."
            if last_axes_agree
            else "Each field needs one row per sample."
        )
        raise RowCountError(f"the fields have unequal row counts: {counts}. {remedy}")
    if len(trajectories) > 1:
        counts = listing(f"{c.storage.path!r} has {c.trajectories}" for c in columns)
        raise InputError(f"the fields have unequal trajectory counts: {counts}.")
    return RowGroup(tuple(columns), max(rows, default=0), trajectories.pop() or 0)
