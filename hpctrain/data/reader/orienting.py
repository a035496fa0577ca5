"""Brings the fields of all files into one form: the same axes, places and columns, in one order."""

import json
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.fields import Field
from hpctrain.data.sources.axes import Axis, key_of
from hpctrain.data.sources.axis_matching import AS_STORED, counterpart
from hpctrain.data.sources.columns import Column
from hpctrain.data.sources.field_metadata import PROJECTIONS, FieldMetadata, KnownCoordinate, encode
from hpctrain.data.sources.indexing import View, sliced, split_index, taken, transposed
from hpctrain.data.sources.matching import Agreement, Arrangement, as_space
from hpctrain.data.sources.points import comparable, places_of, role_of

_Value = TypeVar("_Value")
_Takes = dict[int, slice | np.ndarray]  # The places to take along some axes of a frame.
_DESCRIPTIVE = ("standard_name", "long_name", "cell_methods")
_CACHED_PER_FIELD = 16  # Files mostly share their coordinates, but each may have large ones.


class Matcher:
    """Matches the fields of one group of rows after another.

    The first file that has a field is held to what is `expected` of it, and to the other fields
    along the axes that they share. Later files are held to the first.

    Args:
        expected: What is known of each field already.
        origin: Who says so, as in "the training data".

    Attributes:
        other_grid: A sentence, if the files lie on different regions or resolutions.
    """

    def __init__(
        self, fields: Sequence[Field], expected: Sequence[FieldMetadata], origin: str
    ) -> None:
        self.other_grid: str | None = None
        self._fields = fields
        self._agreements = [Agreement(one, origin) for one in expected]
        self._standard_names = {  # With who says so.
            place: (name, origin)
            for place, one in enumerate(expected)
            if (name := _standard_name(json.loads(one.attributes or "{}").get("", {})))
        }
        self._selections = [_selection_of(field) for field in fields]
        # Constants and unknown fields come last, so that they are arranged to suit the others.
        self._sequence = sorted(
            range(len(fields)), key=lambda n: (not expected[n].axes, fields[n].constant)
        )
        self._settled: dict[int, set[tuple[int, ...]]] = {}  # The axes with coordinates so far.
        self._first_with_axis: dict[str, tuple[FieldMetadata, str]] = {}
        self._cache: dict[Hashable, tuple[object, object]] = {}

    @property
    def meanings(self) -> list[FieldMetadata]:
        """What each field means once it is arranged."""
        return [agreement.meaning for agreement in self._agreements]

    def matched(self, columns: Sequence[Column], origin: Callable[[int], str]) -> list[Column]:
        """Return a group's columns in the agreed form, or refuse them.

        `origin` names a column and its file, given its number.
        """
        columns, arrangements = list(columns), {}
        for place in self._sequence:
            column = columns[place]
            if name := _standard_name(column.coordinates.attributes):
                self._require_standard_name(place, name, origin(place))
            if any(column.meaning) or column.axes or column.unsliced:
                columns[place] = column = self._repicked(place, column)
                arrangements[place] = self._arrangement(place, column, origin(place))
        if not any(arrangement.moves_values for arrangement in arrangements.values()):
            return columns
        # A field that does not name the coordinates of a mesh still moves with those that do.
        moves = {
            _identity(columns[place], axis): places
            for place, arrangement in arrangements.items()
            for axis, places in arrangement.frame.takes.items()
            if places is not AS_STORED
        }
        for place, arrangement in arrangements.items():
            column = columns[place]
            identities = (_identity(column, axis) for axis in range(len(_frame_axes(column))))
            takes = {axis: moves[one] for axis, one in enumerate(identities) if one in moves}
            column = _arranged(column, takes | arrangement.frame.takes, arrangement.frame.order)
            if arrangement.columns:
                column = column._replace(picks=arrangement.columns)
            columns[place] = column
        return columns

    def _require_standard_name(self, place: int, name: str, origin: str) -> None:
        known, source = self._standard_names.setdefault(place, (name, origin))
        if name != known:
            raise InputError(
                f"{origin} has the standard_name {name!r}, but {source} has {known!r} in its "
                "place. Give the same quantities in the same order, or correct that attribute."
            )

    def _arrangement(self, place: int, column: Column, origin: str) -> Arrangement:
        agreement, given = self._agreements[place], self._described(place, column)
        covered = {one.axes for one in given.coordinates}
        if place not in self._settled or not covered <= self._settled[place]:
            self._settle(place, column, origin)
            self._settled[place] = self._settled.get(place, set()) | covered
        # Scans give one object for equal meanings, whose columns may be too many to hash.
        key = place, id(column.meaning), given.axes, given.coordinates
        arrangement = self._cached(key, column.meaning, lambda: agreement.match(given, origin))
        self.other_grid = self.other_grid or arrangement.frame.other_grid
        return arrangement

    def _settle(self, place: int, column: Column, origin: str) -> None:
        """Decide the form of a field's frame from the first file that states its coordinates."""
        agreement = self._agreements[place]
        frame = agreement.match(self._described(place, column), origin).frame
        if place in self._settled:
            self.other_grid = self.other_grid or frame.other_grid
        column = _arranged(column, frame.takes, frame.order)
        own = self._described(place, column)
        names = self._shared_names(own)
        own = own._replace(axes=names)
        shared = (self._first_with_axis.get(key_of(name)) for name in own.axes)
        for other, source in dict.fromkeys(filter(None, shared)):
            frame = Agreement(_seen_from(own, other), source).match(own, origin).frame
            column = _arranged(column, frame.takes, ())
            own = self._described(place, column)._replace(axes=names)
            if column.home and _has_space(column):
                self.other_grid = self.other_grid or frame.other_grid
        agreement.take_frame(own, origin)
        agreement.meaning = agreement.meaning._replace(attributes=_attributes_of(column, own))
        for axis in {axis for one in own.coordinates for axis in one.axes if own.axes[axis]}:
            self._first_with_axis.setdefault(key_of(own.axes[axis]), (own, origin))

    def _shared_names(self, own: FieldMetadata) -> tuple[str, ...]:
        """Return the names of a frame's axes, as earlier fields call those with the same points.

        One variable's `lat` may be another's `y`, and the two must still be put in one order.
        """
        names = list(own.axes)
        for ours in filter(_is_horizontal, own.coordinates):
            if key_of(names[ours.axes[0]]) in self._first_with_axis:
                continue
            for other, _ in self._first_with_axis.values():
                for theirs in filter(_is_horizontal, other.coordinates):
                    name = other.axes[theirs.axes[0]]
                    is_free = name and key_of(name) not in map(key_of, names)
                    if is_free and ours.role == theirs.role and _are_same_points(ours, theirs):
                        names[ours.axes[0]] = name
        return tuple(names)

    def _repicked(self, place: int, column: Column) -> Column:
        """Return the column with its slice at the values that the same slice took at first."""
        wanted, view = self._agreements[place].meaning, column.storage.layout
        if not (column.unsliced and wanted.selection == self._selections[place]):
            return column
        axes = column.unsliced[0]
        if not isinstance(view, View) or len(view.places) != len(axes):
            return column
        found = {}
        for number, (axis, places) in enumerate(zip(axes, view.places, strict=True)):
            if _is_compared(axis) and places != range(view.whole.shape[number]):
                whole = self._known(axis, (0,))
                at = [places] if isinstance(places, int) else list(places)
                own = [one for one in wanted.coordinates if not one.is_auxiliary]
                own = [one for one in own if bool(one.axes) != isinstance(places, int)]
                ours = counterpart(whole, own) or (own[0] if len(own) == 1 else None)
                there = ours and self._cached((ours, whole), None, lambda: _find(ours, whole))  # noqa: B023
                if there and len(there) == len(at) and there != at:
                    found[number] = there[0] if isinstance(places, int) else np.array(there)
        return _resliced(column, view, found) if found else column

    def _described(self, place: int, column: Column) -> FieldMetadata:
        """Return what the file says of the column, with the coordinates of its frame."""
        axes, field = _frame_axes(column), self._fields[place]
        found = [self._known(axis, (n,)) for n, axis in enumerate(axes) if _is_compared(axis)]
        directions = [""] * len(axes)
        for one in found:
            if axes[one.axes[0]].name:
                directions[one.axes[0]] = self._cached(one, None, lambda: _direction(one))  # noqa: B023
        auxiliary = list(self._auxiliary(column, axes))
        free = {n for one in auxiliary if one.is_space for n in one.axes}
        found = [
            one if one.has_labels else as_space([one], free)[0] for one in (*found, *auxiliary)
        ]
        has_levels = any(one.axes == (0,) and (one.has_labels or one.role == "Z") for one in found)
        if field.pad or field.concatenate or ("*" in field.path and not has_levels):
            found = list(as_space(found, {0}))  # Rows may differ in length.
        found += [self._known(axis, ()) for axis in column.picked if _is_compared(axis)]
        if not any(axis.name or axis.values is not None for axis in axes):
            axes, directions = [], []
        return column.meaning._replace(
            axes=tuple(axis.name for axis in axes),
            directions=tuple(directions),
            coordinates=tuple(found),
            selection=self._selections[place] if column.unsliced and found else "",
        )

    def _known(self, axis: Axis, numbers: tuple[int, ...]) -> KnownCoordinate:
        def describe() -> KnownCoordinate:
            assert axis.values is not None
            return KnownCoordinate(
                axis.name,
                numbers,
                encode(axis.values if numbers else axis.values.reshape(())),
                axis.attributes.get("units", ""),
                role_of(axis.name, axis.attributes),
                is_space=axis.kind == "space" and not axis.has_labels,
            )

        key = id(axis.values), numbers, axis.name, axis.kind, *axis.attributes.items()
        return self._cached(key, axis.values, describe)

    def _auxiliary(self, column: Column, axes: Sequence[Axis]) -> Iterator[KnownCoordinate]:
        """Yield the auxiliary coordinates that say what a frame's places are, or its one level."""
        names = [axis.name if axis.kind in ("", "space") else None for axis in axes]
        for one in column.coordinates.auxiliary:
            role, units = role_of(one.name, one.attributes), str(one.attributes.get("units", ""))
            if " since " in units or not all(names.count(name) == 1 for name in one.axes):
                continue
            numbers = tuple(map(names.index, one.axes))
            is_position = role in ("X", "Y") or any(axes[n].kind == "space" for n in numbers)
            if len(numbers) == 1 or role in (("X", "Y") if numbers else ("Z",)):
                encoded = self._cached(one.key, None, lambda: encode(one.values))  # noqa: B023
                yield KnownCoordinate(one.name, numbers, encoded, units, role, True, is_position)

    def _cached(self, key: Hashable, owner: object, make: Callable[[], _Value]) -> _Value:
        """Return what `make` gave for this key. `owner` is kept alive, as the key has its id."""
        if (entry := self._cache.get(key)) is None:
            if len(self._cache) > _CACHED_PER_FIELD * len(self._fields):
                self._cache.clear()
            entry = self._cache[key] = owner, make()
        return entry[1]  # type: ignore[return-value]


def _attributes_of(column: Column, described: FieldMetadata) -> str:
    """Return `FieldMetadata.attributes`, since the data of a prediction need not hold a target."""
    kept = {one.name for one in described.coordinates}
    owners: list[Any] = [*column.axes, *column.picked, *column.coordinates.auxiliary]
    found = {one.name: one.attributes for one in owners if one.name in kept}
    found[""] = {k: v for k, v in column.coordinates.attributes.items() if k in _DESCRIPTIVE}
    texts: dict[str, Any] = {
        name: {key: text for key, text in attributes.items() if isinstance(text, str)}
        for name, attributes in found.items()
        if attributes
    }
    if mappings := column.coordinates.grid_mappings:
        texts[PROJECTIONS] = {
            one.name: {key: np.asarray(value).tolist() for key, value in one.attributes.items()}
            for one in mappings
        }
    return json.dumps(texts, sort_keys=True, default=str) if texts else ""


def _standard_name(attributes: Mapping[str, Any]) -> str:
    """Return a field's standard name, if it has one. Files made from GRIB may say "unknown"."""
    name = " ".join(str(attributes.get("standard_name", "")).lower().split())
    return "" if name == "unknown" else name


def _selection_of(field: Field) -> str:
    return "".join(field.path[field.path.rindex("[") :].split()) if split_index(field.path) else ""


def _frame_axes(column: Column) -> list[Axis]:
    """Return the axes of a frame, unless its places go by the names of columns, or it is no box."""
    if not (column.axes and column.is_box) or column.meaning.columns:
        return []
    return [column.axes[number] for number in column.inner_axes]


def _identity(column: Column, axis: int) -> Hashable:
    """Return a value that is equal for the axes of different fields that are one dimension."""
    name = _frame_axes(column)[axis].name
    return (column.home, name, column.row_shape[axis]) if name else (id(column), axis)


def _is_compared(axis: Axis) -> bool:
    """Return whether the axis has coordinates that files must share, as times need not."""
    return axis.values is not None and axis.kind in ("", "space") and not axis.joins_files


def _has_space(column: Column) -> bool:
    return bool(column.coordinates.auxiliary) or any(a.kind == "space" for a in column.axes)


def _direction(coordinate: KnownCoordinate) -> str:
    if coordinate.has_labels or len(values := coordinate.values) < 2:
        return ""
    if (values[1:] > values[:-1]).all():
        return "+"
    return "-" if (values[1:] < values[:-1]).all() else ""


def _seen_from(own: FieldMetadata, other: FieldMetadata) -> FieldMetadata:
    """Return what another field says of the axes that this one shares, all free to differ."""
    keys = [key_of(name) for name in own.axes]
    numbers = {
        axis: keys.index(key)
        for axis, key in enumerate(map(key_of, other.axes))
        if key and keys.count(key) == 1
    }
    signs = {numbers[axis]: other.directions[axis] for axis in numbers}
    return FieldMetadata(
        axes=own.axes,
        directions=tuple(signs.get(axis, "") for axis in range(len(keys))),
        coordinates=tuple(
            one._replace(axes=tuple(numbers[axis] for axis in one.axes), is_space=True)
            for one in other.coordinates
            if one.axes and set(one.axes) <= numbers.keys()
        ),
    )


def _is_horizontal(coordinate: KnownCoordinate) -> bool:
    """Return whether this is an axis's own coordinate, and counts eastwards or northwards."""
    is_of_axis = len(coordinate.axes) == 1 and not coordinate.is_auxiliary
    return is_of_axis and coordinate.role in ("X", "Y")


def _are_same_points(first: KnownCoordinate, second: KnownCoordinate) -> bool:
    return first.values.shape == second.values.shape and _find(first, second) is not None


def _find(wanted: KnownCoordinate, whole: KnownCoordinate) -> list[int] | None:
    """Return the places of the wanted values along a whole axis, if it has them all."""
    if (side := comparable(wanted, whole)) is None:
        return None
    places = places_of([side._replace(wanted=side.wanted.ravel())])
    return None if places is None else places[0].tolist()


def _resliced(column: Column, view: View, found: dict[int, int | np.ndarray]) -> Column:
    """Return a sliced column with other places along some axes of its whole array."""
    assert column.unsliced is not None
    storage, (whole_axes, coordinates) = view.whole, column.unsliced
    items: list[int | slice] = []
    axes, picked = [], []
    for number, (axis, old) in enumerate(zip(whole_axes, view.places, strict=True)):
        places = found.get(number, old)
        if isinstance(places, int):
            items.append(places)
            picked.append(axis.part(slice(places, places + 1)))
            coordinates = coordinates.take(axis.name, places)
            continue
        if isinstance(places, range):
            part = slice(places.start, places.stop if places.stop >= 0 else None, places.step)
            items.append(part)
            axes.append(axis.part(part))
            coordinates = coordinates.take(axis.name, part)
        else:
            storage = taken(storage, number, np.asarray(places))
            items.append(AS_STORED)
            axes.append(axis.part(np.asarray(places)))
            coordinates = coordinates.take(axis.name, np.asarray(places))
    return column._replace(
        storage=sliced(storage, items),
        axes=tuple(axes) if column.axes else (),
        picked=tuple(picked),
        coordinates=coordinates,
    )


def _arranged(column: Column, takes: _Takes, order: Sequence[int]) -> Column:
    """Return the column with these places of its frame's axes, and those axes in this order."""
    takes = {axis: places for axis, places in takes.items() if places is not AS_STORED}
    is_transposed = list(order) != sorted(order)
    if not (takes or is_transposed):
        return column
    inner = column.inner_axes
    storage, axes, coordinates = column.storage, list(column.axes), column.coordinates
    for number, places in ((inner[axis], places) for axis, places in takes.items()):
        stored_places = np.arange(storage.shape[number])[places]
        axes[number] = axes[number].part(places)._replace(places=stored_places)
        storage = taken(storage, number, places)
        coordinates = coordinates.take(axes[number].name, places)
    if is_transposed:
        moved = dict(zip(inner, (inner[axis] for axis in order), strict=True))
        whole_order = tuple(moved.get(number, number) for number in range(len(axes)))
        storage, axes = transposed(storage, whole_order), [axes[n] for n in whole_order]
    row_shape = tuple(storage.shape[number] for number in inner)
    return column._replace(
        storage=storage, axes=tuple(axes), coordinates=coordinates, row_shape=row_shape
    )
