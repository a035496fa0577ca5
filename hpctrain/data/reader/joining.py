"""Joins files that hold different fields into shards that hold them all, by their coordinates.

The fields that are cut into the most files decide the shards. Each of those files becomes a shard
whose other columns are slices of other files, with one group for each run of rows in which no
file ends. Only the rows that every field has are kept, and after them the steps for which a
forecast needs only its forcings.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError, listing
from hpctrain.data.fields import Field
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.columns import Column
from hpctrain.data.sources.field_metadata import KnownCoordinate, encode
from hpctrain.data.sources.indexing import View
from hpctrain.data.sources.points import comparable, places_of, role_of
from hpctrain.data.sources.scan import Join, RowGroup, ScannedFile, group_of
from hpctrain.data.sources.times import calendar_of, converted, scale_of

# Coordinates are the same if they differ by less than this part of the smallest step, since one
# file may hold in float32 what another holds in float64.
_TOLERANCE = 1e-3
_BY_COORDINATES = "Files that hold different fields are joined by their coordinates"


class ScannedSet(NamedTuple):
    """Scanned files that hold the same fields. `places` are their numbers among all fields."""

    files: list[ScannedFile]
    places: list[int]


class _Piece(NamedTuple):
    """Some rows of one group, or with None all of them.

    Attributes:
        times: The times of the rows, if they go on into steps that only the forcings must have.
    """

    file: ScannedFile
    group: RowGroup
    places: list[int]
    rows: slice | None = None
    times: Axis | None = None


def joined(
    varying: list[ScannedSet], static: list[ScannedSet], fields: list[Field], paths: Sequence[str]
) -> list[ScannedFile]:
    """Return the files of the first set, with the columns of all sets.

    `paths` are all the files that were given, whether or not they are used.
    """
    constants = [_Piece(file, _only_group(file), places) for (file,), places in static]
    runs: dict[str, list[list[_Piece]]] = {file.path: [] for file in varying[0].files}
    warning = None
    if len(varying) == 1:
        files, places = varying[0]
        for file in files:
            runs[file.path] = [[_Piece(file, group, places)] for group in file.groups]
    else:
        series = [_Series(one, fields) for one in varying]
        shared = _shared_rows(series)
        ahead = _rows_ahead(series, shared)
        warning = _warning_of_unshared(series, shared, spares_forcings=bool(ahead.size))
        for pieces in _runs(series, shared, ahead):
            runs[pieces[0].file.path].append(pieces)
    join = Join(tuple(paths), warning)
    return [
        _shard([[*pieces, *constants] for pieces in its_runs], join)
        for its_runs in runs.values()
        if its_runs
    ]


def row_axis_of(group: RowGroup) -> Axis | None:
    """Return the axis that counts the group's rows, if it has numbers as coordinates."""
    axes = (column.time for column in group.columns)
    known = (a for a in axes if a and a.name and a.values is not None)
    return next((a for a in known if np.asarray(a.values).dtype.kind in "iuf"), None)


def row_coordinates(axis: Axis) -> tuple[str, np.ndarray]:
    """Return the name of a scale on which files can be compared, and the coordinates on it."""
    assert axis.values is not None
    if axis.kind != "time":
        return f"values of {axis.key}", axis.values
    if not calendar_of(axis):
        return scale_of(axis), axis.values
    common = axis._replace(attributes={**axis.attributes, "units": "seconds since 1970-01-01"})
    return scale_of(axis), converted(axis, common).astype(float)


class _Series:
    """The rows of one set of files, in the order of their coordinates.

    Attributes:
        name: The set's fields, for messages.
        scale: What the coordinates count.
        spare_steps: How many of a forecast's last steps need none of these fields. Forcings have 0.
        files: The files that have rows, in order.
        edges: The row at which each of those starts, and at which the last ends.
        coordinates: The coordinate of each row.
    """

    def __init__(self, scanned: ScannedSet, fields: list[Field]) -> None:
        self.places, self.spare_steps = scanned.places, _spare_steps(scanned.places, fields)
        paths = (repr(fields[n].path) for n in self.places if not fields[n].constant)
        self.name = listing(dict.fromkeys(paths), 3)
        filled = [file for file in scanned.files if _only_group(file).rows]
        if not filled:
            raise InputError(f"{self.name} has no rows, in {scanned.files[0].path} or elsewhere.")
        found = {file.path: self._coordinates_in(file) for file in filled}
        _require_one_scale({scale: path for path, (scale, _) in found.items()})
        self.scale = found[filled[0].path][0]
        self.files = sorted(filled, key=lambda file: found[file.path][1][0])
        values = [found[file.path][1] for file in self.files]
        self.edges = np.cumsum([0, *map(len, values)])
        self.coordinates = np.concatenate(values)
        self._require_rising()

    def file_numbers(self, rows: np.ndarray) -> np.ndarray:
        return self.edges.searchsorted(rows, "right") - 1

    def path_at(self, row: int) -> str:
        return self.files[int(self.file_numbers(np.array(row)))].path

    def _coordinates_in(self, file: ScannedFile) -> tuple[str, np.ndarray]:
        if axis := row_axis_of(file.groups[0]):
            return row_coordinates(axis)
        raise InputError(
            f"{_BY_COORDINATES}, but the rows of {self.name} in {file.path} have none. Give them "
            "times and leave decode on, or write the fields into the same files."
        )

    def _require_rising(self) -> None:
        falls = np.flatnonzero(~(self.coordinates[1:] > self.coordinates[:-1]))
        if not len(falls):
            return
        earlier, later = self.path_at(falls[0]), self.path_at(falls[0] + 1)
        if earlier == later:
            raise InputError(
                f"{_BY_COORDINATES}, but those of the rows of {self.name} in {later} repeat, "
                "are missing or run backwards. Take rising ones with a slice, or sort the file."
            )
        raise InputError(
            f"{_BY_COORDINATES}, but {earlier} and {later} overlap in the rows of {self.name}. "
            "Give the files of one member, level or experiment, or merge those first."
        )


def _spare_steps(places: list[int], fields: list[Field]) -> int:
    """Count the last steps of a window that take none of the fields at these places.

    The answer is 0 unless all fields begin with the window, as the inputs of a forecast do.
    """
    steps = {n: field.steps or range(1) for n, field in enumerate(fields) if not field.constant}
    if any(some[0] for some in steps.values()):
        return 0
    own = max((steps[place][-1] for place in places if place in steps), default=0)
    return max(some[-1] for some in steps.values()) - own


def _only_group(file: ScannedFile) -> RowGroup:
    if len(file.groups) != 1:
        raise InputError(
            f"{_BY_COORDINATES}, but a pattern matches {len(file.groups)} groups in {file.path}. "
            "Name one group."
        )
    return file.groups[0]


def _require_one_scale(path_by_scale: dict[str, str]) -> None:
    if len(path_by_scale) > 1:
        first, second, *_ = (f"{path} has {scale}" for scale, path in path_by_scale.items())
        raise InputError(
            f"{_BY_COORDINATES}, but for their rows {first}, and {second}. Convert one of them, "
            "or add a field that does not vary to constants."
        )


def _shared_rows(series: list[_Series]) -> np.ndarray:
    """Return for each series its rows at the coordinates that all of them have."""
    _require_one_scale({one.scale: one.files[0].path for one in series})
    wanted, found, tolerance = series[0].coordinates, [], _tolerance(series)
    is_shared = np.ones(len(wanted), bool)
    for number, one in enumerate(series):
        rows = np.minimum(one.coordinates.searchsorted(wanted - tolerance), one.edges[-1] - 1)
        is_shared &= np.abs(one.coordinates[rows] - wanted) <= tolerance
        if not is_shared.any():
            others = listing((other.name for other in series[:number]), 3)
            raise InputError(
                f"{_BY_COORDINATES}, but the rows of {one.name}, as in {one.files[0].path}, share "
                f"none with those of {others}, as in {series[0].files[0].path}. Give files of the "
                "same times, or interpolate one field to the times of the others."
            )
        found.append(rows)
    return np.array(found)[:, is_shared]


def _rows_ahead(series: list[_Series], shared: np.ndarray) -> np.ndarray:
    """Return each series' rows for the steps after the shared ones that need only the forcings.

    They are so few that no window takes them of the other series, which may have ended.
    """
    count = min((one.spare_steps for one in series if one.spare_steps), default=0)
    ahead = shared[:, -1:] + _strides(shared)[:, None] * np.arange(1, count + 1)
    pairs = zip(series, ahead, strict=True)
    forcings = [(one, rows[rows < one.edges[-1]]) for one, rows in pairs if not one.spare_steps]
    count = min(len(rows) for _, rows in forcings)
    times = np.array([one.coordinates[rows[:count]] for one, rows in forcings])
    agree = np.ptp(times, axis=0) <= _tolerance(series)
    return ahead[:, : np.logical_and.accumulate(agree).sum()]


def _tolerance(series: list[_Series]) -> float:
    steps = np.concatenate([np.diff(one.coordinates) for one in series])
    return float(_TOLERANCE * steps.min()) if len(steps) else 0


def _strides(rows: np.ndarray) -> np.ndarray:
    """Return the usual distance between these rows in each series."""
    return np.diff(rows).min(axis=1) if rows.shape[1] > 1 else np.ones(len(rows), int)


def _warning_of_unshared(
    series: list[_Series], shared: np.ndarray, spares_forcings: bool
) -> str | None:
    losses = []
    for one, rows in zip(series, shared, strict=True):
        if spares_forcings and not one.spare_steps:
            continue
        if len(lost := np.setdiff1d(np.arange(one.edges[-1]), rows, assume_unique=True)):
            losses.append(f"{len(lost):,} of {one.name} (the first in {one.path_at(lost[0])})")
    if not losses:
        return None
    return (
        f"Only the {shared.shape[1]:,} steps that all fields have are used. That leaves out "
        f"{listing(losses, 3)}."
    )


def _runs(series: list[_Series], shared: np.ndarray, ahead: np.ndarray) -> Iterator[list[_Piece]]:
    """Yield each run of these rows that is one slice of one file in every series."""
    used, count = np.hstack([shared, ahead]), shared.shape[1]
    numbers = np.array([one.file_numbers(rows) for one, rows in zip(series, used, strict=True)])
    may_end = np.array([one.spare_steps > 0 for one in series])
    numbers[may_end, count:] = numbers[may_end, count - 1, None]
    strides = _strides(used)
    ends = ((np.diff(numbers) != 0) | (np.diff(used) != strides[:, None])).any(axis=0)
    for start, stop in pairwise([0, *(np.flatnonzero(ends) + 1).tolist(), used.shape[1]]):
        pieces = []
        for place, one in enumerate(series):
            file = one.files[numbers[place, start]]
            first, last = used[place, [start, stop - 1]] - one.edges[numbers[place, start]]
            rows = slice(int(first), int(last) + 1, int(strides[place]))
            pieces.append(_Piece(file, file.groups[0], one.places, rows))
        if stop > count:
            forcing = pieces[may_end.argmin()]
            axis = row_axis_of(forcing.group)
            assert axis and forcing.rows
            for place in np.flatnonzero(may_end).tolist():
                pieces[place] = pieces[place]._replace(times=axis.part(forcing.rows))
        yield pieces


def _shard(runs: list[list[_Piece]], join: Join) -> ScannedFile:
    """Return the file of the runs' first pieces, with a group for each run."""
    own, groups = runs[0][0].file, []
    for pieces in runs:
        columns = {
            place: _taken(column, piece, own)
            for piece in pieces
            for place, column in zip(piece.places, piece.group.columns, strict=True)
        }
        _require_same_places(pieces)
        try:
            groups.append(group_of([columns[place] for place in sorted(columns)]))
        except InputError as error:
            paths = listing(dict.fromkeys(piece.file.path for piece in pieces), 3)
            raise InputError(f"In {paths}, {error}") from None
    stamps = {stamp: None for pieces in runs for piece in pieces for stamp in piece.file.stamps}
    return own._replace(stamps=tuple(stamps), groups=tuple(groups), join=join)


def _taken(column: Column, piece: _Piece, shard: ScannedFile) -> Column:
    """Return the column as a column of the shard, with only the piece's rows."""
    if piece.file is not shard and not column.home:
        column = column._replace(home=(piece.file.source, piece.file.path))
    if column.row_axis is None or piece.rows is None:
        return column
    if len(range(column.rows)[piece.rows]) == column.rows and not piece.times:
        return column
    if column.end_to_end:
        raise InputError(
            f"The rows of {column.storage.path!r} in {piece.file.path} lie end to end, so the "
            "other fields must be cut into the same files."
        )
    column = column.with_rows(piece.rows)
    return _padded(column, piece.times) if piece.times else column


def _padded(column: Column, times: Axis) -> Column:
    """Return the column with a row for each of these times, however few its array holds."""
    assert times.values is not None and column.row_axis is not None
    axes = list(column.axes)
    if own := column.time:
        values, bounds = times.values, None if own.bounds is None else times.bounds
        if calendar_of(times):
            values = converted(times, own)
            bounds = None if bounds is None else converted(times._replace(values=bounds), own)
        axes[column.row_axis] = own._replace(values=values, bounds=bounds)
    return column._replace(rows=len(times.values), axes=tuple(axes))


def _require_same_places(pieces: list[_Piece]) -> None:
    """Refuse files that give the same axis of space or of trajectories other coordinates.

    Axes of space that differ in their lengths and spacings are those of different grids.
    """
    seen: dict[tuple[str, int], tuple[Axis, str]] = {}
    for piece in pieces:
        for column in piece.group.columns:
            for number, axis in enumerate(column.axes):
                is_trajectory = number == column.trajectory_axis and axis.kind != "space"
                is_space = axis.kind == "space" and number != column.row_axis
                if axis.values is None or not (is_trajectory or is_space):
                    continue
                if is_space and _is_cut(column, number):
                    continue
                key = axis.key, len(axis.values) if is_space else 0
                is_new = key not in seen
                first, path = seen.setdefault(key, (axis, piece.file.path))
                if path != piece.file.path and not _are_same(first, axis, is_trajectory):
                    raise _other_places(axis, piece.file.path, first, path)
                if is_new and is_space:
                    for other, path in seen.values():
                        if path != piece.file.path and _lie_apart(other, axis):
                            raise _other_places(axis, piece.file.path, other, path)


def _other_places(axis: Axis, path: str, other: Axis, other_path: str) -> InputError:
    return InputError(
        f"{_BY_COORDINATES}, but the {axis.name} of {path} is {_extent(axis)}, and that of "
        f"{other_path} is {_extent(other)}. Give files with the same coordinates, or interpolate "
        "one to the other's."
    )


def _lie_apart(first: Axis, second: Axis) -> bool:
    """Return whether two axes of one length or spacing, and one direction, cover other regions.

    The axes of a staggered grid do not, since neither reaches over a cell beyond the other.
    """
    if first.key == second.key:  # They differ in length.
        return not abs(_spacing(first) - _spacing(second)) > _TOLERANCE * _spacing(first)
    ours, theirs = _known(first), _known(second)
    if not (ours.role and ours.role == theirs.role and bool(ours.units) == bool(theirs.units)):
        return False
    side = comparable(ours, theirs)
    if side is None or len(side.wanted) != len(side.given) or len(side.wanted) < 2:
        return False
    points = np.sort(side.wanted)
    cell = np.median(np.diff(points))
    is_inside = (points[0] - cell <= side.given) & (side.given <= points[-1] + cell)
    return bool((~is_inside).sum() > 1)  # One point may have gone round the globe.


def _spacing(axis: Axis) -> float:
    """Return the usual distance between an axis's points, or NaN if it has none."""
    values = np.asarray(axis.values)
    if values.dtype.kind not in "iuf" or values.size < 2:
        return np.nan
    return float(np.median(np.diff(np.sort(values.astype(float)))))


def _is_cut(column: Column, axis: int) -> bool:
    """Return whether the field's slice takes only a part of this axis."""
    if not isinstance(view := column.storage.layout, View):
        return False
    sides = zip(view.places, view.whole.shape, strict=True)
    return [len(side) < length for side, length in sides if isinstance(side, range)][axis]


def _are_same(first: Axis, second: Axis, in_order: bool) -> bool:
    """Return whether two axes have the same coordinates. Places are put in one order later."""
    ours, theirs = np.asarray(first.values), np.asarray(second.values)
    if ours is theirs or np.array_equal(ours, theirs):
        return True
    if len(ours) != len(theirs) or (side := comparable(_known(first), _known(second))) is None:
        return False
    return bool(side.agrees(side.given).all()) if in_order else places_of([side]) is not None


def _known(axis: Axis) -> KnownCoordinate:
    units, role = axis.attributes.get("units", ""), role_of(axis.name, axis.attributes)
    return KnownCoordinate(axis.name, (0,), encode(np.asarray(axis.values)), units, role)


def _extent(axis: Axis) -> str:
    return listing(np.asarray(axis.values), 3)
