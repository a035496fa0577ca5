"""Finds a field's arrays, which may be sliced or in another file, and what their axes count."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.fields import Field
from hpctrain.data.sources.axes import Axis
from hpctrain.data.sources.coordinate_finder import CoordinateFinder, scalar_time
from hpctrain.data.sources.coordinates import NO_COORDINATES, FieldCoordinates
from hpctrain.data.sources.formats import source_of
from hpctrain.data.sources.indexing import Index, one_for_each_axis, sliced, split_index
from hpctrain.data.sources.points import role_of
from hpctrain.data.sources.source import Found, Source, Stars
from hpctrain.data.sources.storage import OneFrame, as_one_frame

ELSEWHERE = "::"


class Located(NamedTuple):
    """An array, with the attributes of `Column` that say where it is."""

    found: Found
    axes: tuple[Axis, ...] = ()
    picked: tuple[Axis, ...] = ()
    home: tuple[type[Source], str] | None = None
    coordinates: FieldCoordinates = NO_COORDINATES
    unsliced: tuple[tuple[Axis, ...], FieldCoordinates] | None = None


def home_of(path: str, shard: str) -> Path | None:
    """Return the file before `::`, from the working directory or else beside the shard."""
    name, mark, _ = path.partition(ELSEWHERE)
    places = [Path(name).expanduser(), Path(shard).parent / name] if mark and name else []
    return next((place.absolute() for place in places if place.exists()), None)


class Locator:
    """Finds fields in one file after another. Equal coordinates become one object.

    Args:
        reads_times: Whether rows are windows, which need their times however many there are.
    """

    def __init__(self, reads_times: bool) -> None:
        self._reads_times = reads_times
        self._known: dict[bytes, np.ndarray] = {}
        self._file: Source | None = None
        self._finders: dict[str, CoordinateFinder] = {}

    def locate(self, file: Source, field: Field) -> dict[Stars, Located]:
        """Return the field's arrays. A name that exists as written is never taken as a slice."""
        if file is not self._file:
            self._file, self._finders = file, {}
        if ELSEWHERE not in field.path or file.has(field.path):
            return self._in_file(file, field, field.path)
        name, _, path = field.path.partition(ELSEWHERE)
        if not (home := home_of(field.path, file.path)):
            try:
                return self._in_file(file, field, field.path)
            except InputError as error:
                raise InputError(
                    f"{error} Nor is there a file {name}, in the working directory or beside it."
                ) from None
        if not field.constant:
            raise InputError(f"{field.path!r} lives in another file, so add it to constants.")
        other = file.companion(type(source_of(str(home))), str(home))
        try:
            arrays = self._in_file(other, field, path)
        except InputError as error:
            raise InputError(f"a constant is to come from {home}, where {error}") from None
        file.other_files |= {other.path, *other.other_files}
        return {s: one._replace(home=(type(other), other.path)) for s, one in arrays.items()}

    def _in_file(self, file: Source, field: Field, path: str) -> dict[Stars, Located]:
        def whole(name: str) -> dict[Stars, Located]:
            return {s: self._located(file, field, f) for s, f in file.find(name).items()}

        if not (parts := split_index(path)) or file.has(path):
            return whole(path)
        name, index = parts
        if "*" in path:  # which `has` does not match
            with suppress(InputError):
                return whole(path)
        arrays = whole(name)
        try:
            return {stars: _sliced_by_value(one, index) for stars, one in arrays.items()}
        except InputError as error:
            raise InputError(f"the field {name!r} {error}") from None

    def _located(self, file: Source, field: Field, found: Found) -> Located:
        if not (field.decode and (self._reads_times or found.attributes is not None)):
            return Located(found)
        if file.path not in self._finders:
            self._finders[file.path] = CoordinateFinder(file, self._known, self._reads_times)
        axes, coordinates = self._finders[file.path].find(found)
        located = Located(found, axes, coordinates=coordinates)
        has_windows = field.steps and not field.constant
        if has_windows and field.row_axis == 0 and field.trajectory_axis is None:
            return _with_time_axis(located)
        return located


def _with_time_axis(array: Located) -> Located:
    """Return a snapshot as one frame along its scalar time, and any other array as it is."""
    axes, coordinates = array.axes, array.coordinates
    if any(axis.kind == "time" for axis in axes) or not (time := scalar_time(coordinates)):
        return array
    if len(axes) != len(array.found.storage.shape) or (axes and _may_count_frames(array)):
        return array
    bounds = time.bounds.values[None] if time.bounds else None
    attributes = {key: str(text) for key, text in time.attributes.items()}
    others = tuple(one for one in coordinates.auxiliary if one is not time)
    return Located(
        array.found._replace(storage=as_one_frame(array.found.storage)),
        (Axis(time.name, "time", time.values[None], attributes, bounds=bounds), *axes),
        coordinates=coordinates._replace(auxiliary=others),
    )


def _may_count_frames(array: Located) -> bool:
    """Return whether nothing says that an array's first axis counts places, levels or members."""
    first = array.axes[0]
    along = [one for one in array.coordinates.auxiliary if first.name in one.axes]
    roles = [role_of(first.name, first.attributes), *(role_of(c.name, c.attributes) for c in along)]
    return not (first.kind or any(roles))


def _sliced_by_value(whole: Located, index: Index) -> Located:
    """Return a slice that keeps the whole axes, so that matching can take other places of them."""
    part, axes = _part(whole, index), whole.axes
    shape, names = whole.found.storage.shape, whole.found.meaning.columns
    if shape[-1:] == (len(names),) and isinstance(at := one_for_each_axis(index, shape)[-1], int):
        columns = Axis("column", "", np.array(names))
        axes = (*(axes or [Axis()] * len(shape))[:-1], columns)
        others = part.picked[:-1] if whole.axes else ()
        part = part._replace(picked=(*others, columns.part(slice(at, at + 1 or None))))
    return part._replace(unsliced=(axes, whole.coordinates)) if axes else part


def _part(whole: Located, index: Index) -> Located:
    found = whole.found
    items = one_for_each_axis(index, found.storage.shape)
    if isinstance(found.storage.layout, OneFrame) and items[0] != slice(None):
        names = ", ".join(axis.name for axis in whole.axes)
        raise InputError(
            f"is one step in time, so its slice counts the axes {names}. Begin it with ':'."
        )
    meaning, last = found.meaning, items[-1] if items else slice(None)
    columns = meaning.columns[last] if isinstance(last, slice) else ()
    pairs = list(zip(whole.axes, items, strict=False))
    coordinates = whole.coordinates
    for axis, item in pairs:
        coordinates = coordinates.take(axis.name, item)
    return Located(
        found._replace(
            storage=sliced(found.storage, items), meaning=meaning._replace(columns=columns)
        ),
        tuple(axis.part(item) for axis, item in pairs if isinstance(item, slice)),
        tuple(a.part(slice(item, item + 1 or None)) for a, item in pairs if isinstance(item, int)),
        coordinates=coordinates,
    )
