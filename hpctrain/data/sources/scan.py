"""The first look at a shard: which rows it holds, and whether they can be read."""

import operator
from collections.abc import Iterable, Iterator
from contextlib import closing
from typing import NamedTuple

import h5py
import numpy as np
from h5py import h5a, h5f

from hpctrain.data.fields import LENGTHS, Field
from hpctrain.data.sources.columns import MARK_EVERY, TEXT, Column, EndToEnd
from hpctrain.data.sources.conventions import packing_of, refuse_lookalikes
from hpctrain.data.sources.hdf5.files import HDF5_ERRORS, Found, Stamp, find, open_file
from hpctrain.data.sources.hdf5.source import OpenFile
from hpctrain.data.sources.hdf5.storage import Storage, constant_record, describe_storage
from hpctrain.errors import InputError, listing, near_choices


class RowGroup(NamedTuple):
    """One column per field, with equal rows: a whole file, or one match of a pattern."""

    columns: tuple[Column, ...]
    rows: int
    trajectories: int


class ScannedFile(NamedTuple):
    stamps: tuple[Stamp, ...]  # The shard's, then those of the files that it refers to.
    groups: tuple[RowGroup, ...]

    @property
    def path(self) -> str:
        return self.stamps[0].path


def scan_files(paths: Iterable[str], fields: Iterable[Field]) -> list[ScannedFile]:
    return list(map(_Scan(list(fields)).scan, paths))


class _Scan:
    """Most shards are laid out like the one before, and then share its description."""

    path: str
    file: h5f.FileID
    other_files: set[str]

    def __init__(self, fields: list[Field]) -> None:
        self._fields = fields
        self._last_group = RowGroup((), 0, 0)
        self._last_columns: dict[tuple[Field, str], Column] = {}

    def scan(self, path: str) -> ScannedFile:
        self.path, self.file, self.other_files = path, open_file(path), set()
        try:
            stamp = Stamp.of(path)
            groups = tuple(self._groups())
            return ScannedFile((stamp, *map(Stamp.of, sorted(self.other_files))), groups)
        except InputError as error:
            raise InputError(f"In {path}, {error}") from None
        except HDF5_ERRORS as error:
            raise InputError(f"{path} is damaged ({error}). Copy or write it again.") from error
        finally:
            del self.file

    def _groups(self) -> Iterator[RowGroup]:
        matches = [self._columns(field) for field in self._fields]
        for columns in _aligned(self._fields, matches):
            last = self._last_group.columns
            if not (last and all(map(operator.is_, columns, last))):
                self._last_group = _group(columns)
            yield self._last_group

    def _columns(self, field: Field) -> dict[tuple[str, ...], Column]:
        found = find(self.file, field.path)
        columns = {stars: self._column(field, match) for stars, match in found.items()}
        if field.lengths is not None:
            lengths = self._columns(Field(field.lengths, decode=False))
            if lengths.keys() != columns.keys():
                raise InputError(f"{field.path!r} and {field.lengths!r} match different groups.")
            columns = {stars: self._end_to_end(c, lengths[stars]) for stars, c in columns.items()}
        return columns

    def _column(self, field: Field, found: Found) -> Column:
        try:
            return self._describe(field, found)
        except InputError as error:
            raise InputError(f"the field {found.path!r} {error}") from None

    def _describe(self, field: Field, found: Found) -> Column:
        attributed = None
        if isinstance(found.dataset, h5py.Group):
            storage = constant_record(found.dataset, found.path)
        else:
            storage = describe_storage(found.dataset, found.path, self.path, self.other_files)
            if h5a.get_num_attrs(found.dataset):
                attributed = h5py.Dataset(found.dataset)
                refuse_lookalikes(attributed)
        # Attributes may differ between equal layouts, and so may what an object type holds.
        if attributed or not storage.is_raw:
            return self._new_column(field, found.member, storage, attributed)
        last = self._last_columns.get(key := (field, found.member))
        if last is None or last.storage != storage:
            last = self._last_columns[key] = self._new_column(field, found.member, storage, None)
        return last

    def _new_column(
        self, field: Field, wanted: str, storage: Storage, attributed: h5py.Dataset | None
    ) -> Column:
        member, element, inner_shape, gives_lengths = _select(storage.dtype, wanted)
        row_axis, trajectory_axis, row_shape = _axes(field, storage.shape)
        dtype, is_vlen = _value_type(element)
        packing = packing_of(attributed, dtype) if attributed and field.decode else None
        column = Column(
            storage,
            row_axis,
            trajectory_axis,
            rows=1 if row_axis is None else storage.shape[row_axis],
            row_shape=row_shape + inner_shape,
            dtype=packing.dtype if packing else dtype,
            member=member,
            packing=packing,
            is_vlen=is_vlen,
            gives_lengths=gives_lengths,
        )
        if is_vlen:
            return self._measured(column)
        if gives_lengths and not column.row_shape and field.lengths is None:
            raise InputError(f"has one value per row, so it has no {LENGTHS}.")
        return column

    def _pieces(self, column: Column) -> Iterator[np.ndarray]:
        with closing(OpenFile(self.path)) as file:
            for trajectory in range(column.trajectories or 1):
                for start in range(0, column.rows, MARK_EVERY):
                    rows = range(start, min(start + MARK_EVERY, column.rows))
                    yield column.values(file, trajectory, rows).ravel()

    def _measured(self, column: Column) -> Column:
        if np.prod(column.row_shape) != 1 or column.row_axis is None:
            raise InputError("must hold one variable-length array per row. Choose another field.")
        longest = max((len(row) for piece in self._pieces(column) for row in piece), default=0)
        return column._replace(row_shape=(longest,))

    def _end_to_end(self, column: Column, lengths: Column) -> Column:
        names = f"the lengths of {column.storage.path!r}, in {lengths.storage.path!r},"
        if lengths.dtype.kind not in "iu" or np.prod(lengths.row_shape) != 1:
            raise InputError(f"{names} must be one whole number per row.")
        marks, longest = [0], 0
        for piece in self._pieces(lengths):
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


def _aligned(
    fields: list[Field], matches: list[dict[tuple[str, ...], Column]]
) -> list[list[Column]]:
    """Each group's columns. A field without stars, or with fewer, serves every group below it."""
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


def _select(
    dtype: np.dtype, wanted: str
) -> tuple[tuple[str, ...], np.dtype, tuple[int, ...], bool]:
    """Follow `a.b` into a compound type: the names, the element, its shape, and if it's lengths."""
    member: list[str] = []
    shape, dtype = dtype.shape, dtype.base
    while dtype.names:
        fitting = [n for n in dtype.names if wanted == n or wanted.startswith((f"{n}.", f"{n}:"))]
        if not fitting:
            lacks = f"has no member {wanted!r}" if wanted else "is compound, so add ':member' to it"
            raise InputError(f"{lacks}. {near_choices(wanted, dtype.names)}")
        name = max(fitting, key=len)
        member.append(name)
        shape, dtype, wanted = shape + dtype[name].shape, dtype[name].base, wanted[len(name) + 1 :]
    if wanted not in ("", LENGTHS):
        raise InputError(f"has no member {wanted!r}, since it holds plain {dtype.name} values.")
    return tuple(member), dtype, shape, wanted == LENGTHS


def _axes(field: Field, shape: tuple[int, ...]) -> tuple[int | None, int | None, tuple[int, ...]]:
    """The row axis, the trajectory axis, and the shape that they leave."""
    axes = list(range(len(shape)))
    try:
        trajectory_axis = None if field.trajectory_axis is None else axes.pop(field.trajectory_axis)
        row_axis = None if field.constant else axes.pop(field.row_axis)
    except IndexError:
        if not shape:
            raise InputError("is one value, not rows. Make it a constant to repeat it.") from None
        raise InputError(
            f"has the shape {shape}, with too few axes for its row_axis or trajectory_axis."
        ) from None
    return row_axis, trajectory_axis, tuple([shape[axis] for axis in axes])


def _value_type(element: np.dtype) -> tuple[np.dtype, bool]:
    """The type in which values are given, and whether each element is an array of them."""
    if element.kind in "biufc":
        return np.dtype(element.type), False
    if h5py.check_string_dtype(element):
        return TEXT, False
    inner = h5py.check_vlen_dtype(element)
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
        raise InputError(f"the fields have unequal row counts: {counts}. {remedy}")
    if len(trajectories) > 1:
        counts = listing(f"{c.storage.path!r} has {c.trajectories}" for c in columns)
        raise InputError(f"the fields have unequal trajectory counts: {counts}.")
    return RowGroup(tuple(columns), rows.pop(), trajectories.pop() or 0)
