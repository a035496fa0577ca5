"""Finds and reads the coordinates of a file's fields, by the CF conventions."""

import math
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.sources import model_layouts
from hpctrain.data.sources.axes import COORDINATE_ATTRIBUTES, Axis, kind_of
from hpctrain.data.sources.conventions import numbers_in, text_in
from hpctrain.data.sources.coordinates import (
    NO_COORDINATES,
    Coordinate,
    FieldCoordinates,
    ValuesInFile,
    digest_of,
    read_values,
)
from hpctrain.data.sources.dates import as_numbers
from hpctrain.data.sources.indexing import sliced
from hpctrain.data.sources.source import Dimension, Found, Source, Stamp, paths_by_proximity
from hpctrain.data.sources.storage import Box, Storage
from hpctrain.data.sources.times import calendar_of

_DESCRIPTIVE = ("standard_name", "long_name", "units", "cell_methods", "grid_mapping")
_MOST_ON_AXIS = 2**20  # A longer axis has its numbers as an auxiliary coordinate.
_MOST_HELD = 2**12  # More labels, or values of an auxiliary coordinate, stay in their file.
_MOST_COMPARED = 2**18  # A coordinate with more numbers is known by a sample of them.
_SAMPLED_RUNS = 16


class CoordinateFinder:
    """The coordinates of one open file, of which each is read once.

    A coordinate that cannot be read is left out, with a sentence among the field's `problems`.

    Args:
        known: The arrays that earlier files had, by digest. Equal ones become one object.
        needs_times: Whether to read times however many there are.
    """

    def __init__(self, file: Source, known: dict[bytes, np.ndarray], needs_times: bool) -> None:
        self.file, self._known, self._needs_times = file, known, needs_times
        self._found: dict[object, tuple[tuple[Axis, ...], FieldCoordinates]] = {}
        self._axes: dict[tuple[str, str, int], Axis] = {}
        self._auxiliaries: dict[object, Coordinate] = {}
        self._problems: list[str] = []

    def find(self, field: Found) -> tuple[tuple[Axis, ...], FieldCoordinates]:
        """Return the field's axes, or none if the file names none, and its other coordinates."""
        storage, given = field.storage, field.attributes or {}
        attributes = _texts(given, _DESCRIPTIVE)
        dimensions = self.file.dimensions(field)
        if len(dimensions) != len(storage.shape) or not (dimensions or "coordinates" in given):
            return (), FieldCoordinates(attributes=attributes) if attributes else NO_COORDINATES
        folder = posixpath.dirname(storage.path.strip("/"))
        names = text_in(given, "coordinates"), attributes.get("grid_mapping", "")
        if (
            key := (folder, storage.shape, *names, *(d[:3] for d in dimensions))
        ) not in self._found:
            self._found[key] = self._search(storage, folder, dimensions, *names)
        axes, coordinates = self._found[key]
        return axes, coordinates._replace(attributes=attributes)

    def _search(
        self, field: Storage, folder: str, dimensions: Sequence[Dimension], named: str, mapping: str
    ) -> tuple[tuple[Axis, ...], FieldCoordinates]:
        self._problems = []
        axes = [self._axis(field, d, n) for d, n in zip(dimensions, field.shape, strict=True)]
        sizes = {axis.name: length for axis, length in zip(axes, field.shape, strict=True)}
        # The long form of a grid mapping is "name: coordinate coordinate name: ...".
        mappings = re.findall(r"(\S+):", mapping) or mapping.split()
        wanted: dict[str, Mapping[str, str]] = {}
        for name in named.split():
            if name not in mappings and name not in sizes:
                with self._reading(name):
                    wanted[self._path_of(folder, name)] = {}
        for number, (axis, dimension) in enumerate(zip(axes, dimensions, strict=True)):
            for name, implied in model_layouts.POSITIONS.get(axis.name, {}).items():
                if self.file.has(path := posixpath.join(folder, name)):
                    wanted[path] = implied
            if axis.variable:  # The axis cannot hold its coordinate.
                wanted[dimension.coordinate], axes[number] = {}, axis._replace(variable="")
        clock = next((axis.name for axis in axes if axis.kind == "time"), None)
        auxiliary, grid_mappings = {}, []
        for path, defaults in wanted.items():
            with self._reading(path):
                auxiliary[path] = self._auxiliary(path, sizes, clock, defaults)
        for name in mappings:
            with self._reading(name):
                grid_mappings.append(self._grid_mapping(self._path_of(folder, name)))
        for number, axis in enumerate(axes):
            may_be_time = clock is None and not axis.kind and axis.values is None
            if axis.name and (may_be_time or axis.kind == "time") and not calendar_of(axis):
                axes[number] = self._with_dates(axis, field.shape[number], folder, auxiliary)
        taken = {axis.variable for axis in axes}
        others = tuple(one for one in auxiliary.values() if one.name not in taken)
        return tuple(axes), FieldCoordinates(
            others, tuple(grid_mappings), {}, tuple(self._problems)
        )

    @contextmanager
    def _reading(self, path: str) -> Iterator[None]:
        """Note a failure to read a coordinate as a problem, and go on."""
        name = f"the coordinate {path.strip('/')!r}"
        try:
            yield
        except InputError as error:
            self._problems.append(f"{name} {error}")
        except self.file.errors as error:
            self._problems.append(f"{name} is damaged ({error}).")

    def _path_of(self, folder: str, name: str) -> str:
        for path in paths_by_proximity(folder, name):
            if self.file.has(path):
                return path
        raise InputError("is named by a field, but is not in the file.")

    def _array(self, path: str) -> Found:
        found = self.file.coordinate(path)
        if found.storage.outsider:  # Forecasts copy coordinates, which nobody has asked for.
            raise InputError(f"comes from another folder, from {found.storage.outsider}.")
        return found

    def _shared(self, values: np.ndarray) -> np.ndarray:
        return self._known.setdefault(digest_of(values), values)

    def _axis(self, field: Storage, dimension: Dimension, length: int) -> Axis:
        name, kind, path, packed_times = dimension
        if packed_times is not None:
            return Axis(values=packed_times, joins_files=True)
        bare = Axis(name, kind_of(name, {}) if kind is None else kind)
        if not path:
            labels = model_layouts.implied_labels(self.file, name)
            return (
                bare._replace(values=self._shared(np.array(labels)))
                if labels and len(labels) == length
                else bare
            )
        if (key := (name, path, length)) in self._axes:
            return self._axes[key]
        outsider = None
        with self._reading(path):
            found = self.file.coordinate(path)
            if not (outsider := None if field.outsider else found.storage.outsider):
                bare = bare._replace(attributes=_texts(found.attributes, COORDINATE_ATTRIBUTES))
                if kind is None:
                    is_dates = found.storage.dtype.kind == "M"
                    bare = bare._replace(
                        kind="time" if is_dates else kind_of(name, bare.attributes)
                    )
                self._axes[key] = self._with_values(bare, found, length)
        if outsider:  # Forecasts copy coordinates, which nobody has asked for.
            raise InputError(
                f"the coordinate {path!r} comes from another folder, from {outsider}. Copy it in, "
                "or set decode to false."
            )
        return self._axes.get(key, bare)

    def _with_values(self, axis: Axis, found: Found, length: int) -> Axis:
        """Read an axis's values. If they are too many, or no list, set only its `variable`."""
        storage, is_time = found.storage, axis.kind == "time"
        shape = storage.shape
        has_letters = storage.dtype == "S1" and len(shape) == 2
        if len(shape) != 1 and not has_letters:
            return axis._replace(variable=axis.name)
        most = _MOST_HELD if _is_text(storage) and not is_time else _MOST_ON_AXIS
        if length > most and not (is_time and self._needs_times):
            return axis._replace(variable=axis.name)
        count = min(length, shape[0])
        values = read_values(self.file, found, 1, (range(count), *map(range, shape[1:])))
        axis = axis._replace(
            values=values, bounds=self._edges(found, count) if count == length else None
        )
        if is_time and axis.has_labels:
            axis = axis._replace(
                attributes=model_layouts.implied_calendar(self.file) | dict(axis.attributes)
            )
        if is_time or values.dtype.kind in "Mm":
            axis = as_numbers(axis)
        assert axis.values is not None
        values, bounds = axis.values, axis.bounds
        missing = length - (count if axis.has_labels else int(np.isfinite(values).sum()))
        if missing and (missing == length or not is_time):
            raise InputError(f"lacks {missing:,} of its {length:,} values.")
        if count < length:  # The writer was stopped before it wrote the last times.
            values = np.append(values, np.full(length - count, np.nan))
        return axis._replace(
            values=self._shared(values), bounds=None if bounds is None else self._shared(bounds)
        )

    def _bounds_of(self, found: Found, shape: tuple[int, ...]) -> Found | None:
        """Return the array of a coordinate's cell bounds, if the file has it.

        Tools that cut a variable out of a file often keep the attribute and drop the array.
        """
        if name := text_in(found.attributes or {}, "bounds"):
            folder = posixpath.dirname(found.storage.path.strip("/"))
            for path in filter(self.file.has, paths_by_proximity(folder, name)):
                bounds = self._array(path)
                if bounds.storage.shape[:-1] != shape or not bounds.storage.shape:
                    raise InputError(f"has the shape {bounds.storage.shape}, for cells of {shape}.")
                return bounds
        return None

    def _edges(self, found: Found, length: int) -> np.ndarray | None:
        with self._reading(text_in(found.attributes or {}, "bounds")):
            if bounds := self._bounds_of(found, (length,)):
                return read_values(self.file, bounds, 2)
        return None

    def _with_dates(
        self, axis: Axis, length: int, folder: str, auxiliary: Mapping[str, Coordinate]
    ) -> Axis:
        """Return the axis with the times of another array along it, if one has better ones."""
        usual = (posixpath.join(folder, name) for name in model_layouts.DATES.get(axis.name, ()))
        named = (
            path
            for path, one in auxiliary.items()
            if one.axes == (axis.name,) and _may_be_times(one, is_certain=axis.kind == "time")
        )
        for path in dict.fromkeys([*filter(self.file.has, usual), *named]):
            with self._reading(path):
                found = self._array(path)
                if self._names(found)[:1] not in ((), (axis.name,)):
                    continue
                attributes = _texts(found.attributes, COORDINATE_ATTRIBUTES)
                timed = self._with_values(Axis(axis.name, "time", None, attributes), found, length)
                if timed.values is None or not (calendar_of(timed) or axis.values is None):
                    continue
                # Samples that each have a date are no series, unless the dates rise.
                if axis.kind == "time" or (timed.values[1:] > timed.values[:-1]).all():
                    return timed._replace(variable=posixpath.basename(path))
        return axis

    def _names(self, found: Found) -> tuple[str, ...]:
        return tuple(dimension.name for dimension in self.file.dimensions(found))

    def _auxiliary(
        self, path: str, sizes: Mapping[str, int], clock: str | None, defaults: Mapping[str, str]
    ) -> Coordinate:
        if (key := (path, clock, *sizes.items())) in self._auxiliaries:
            return self._auxiliaries[key]
        found, name = self._array(path), posixpath.basename(path)
        shape, axes = found.storage.shape, self._names(found)
        if shape and not axes:  # It is an axis's own coordinate, or one of a known layout.
            axes = tuple(
                a for a in sizes if a == name or name in model_layouts.POSITIONS.get(a, ())
            )
        elif found.storage.dtype == "S1" and axes and axes[-1] not in sizes:
            axes = axes[:-1]
        if found.storage.dtype == "S1" and len(shape) == len(axes) + 1:
            shape = shape[:-1]
        if tuple(map(sizes.get, axes)) != shape:
            raise InputError(f"has the shape {shape}, which does not fit the axes of its field.")
        attributes = {**defaults, **_texts(found.attributes, COORDINATE_ATTRIBUTES)}
        bounds = None
        with self._reading(text_in(found.attributes or {}, "bounds")):
            bounds = self._bounds_of(found, shape)
        if len(axes) > 1 and axes[0] == clock and shape[0] and self._stands_still(found, len(axes)):
            found, axes, shape = _frame(found, 0), axes[1:], shape[1:]
            bounds = _frame(bounds, 0) if bounds else None
        coordinate = self._coordinate(name, axes, shape, attributes, found)
        if bounds:
            coordinate = coordinate._replace(bounds=self._vertices(bounds, coordinate))
        return self._auxiliaries.setdefault(key, coordinate)

    def _coordinate(
        self,
        name: str,
        axes: tuple[str, ...],
        shape: tuple[int, ...],
        attributes: Mapping[str, str],
        found: Found,
    ) -> Coordinate:
        is_dates = found.storage.dtype.kind in "Mm" or " as %Y" in attributes.get("units", "")
        if math.prod(shape) > _MOST_HELD and not is_dates:
            digest = self._digest(found, len(axes))
            stored = ValuesInFile(digest, type(self.file), self.file.path, found, len(axes))
            return Coordinate(name, axes, shape, attributes, digest, stored)
        values = read_values(self.file, found, len(axes))
        if is_dates:
            times = as_numbers(Axis(name, "time", values.ravel(), attributes))
            values, attributes = np.reshape(np.asarray(times.values), shape), times.attributes
        return Coordinate.of(name, axes, self._shared(values), attributes)

    def _vertices(self, bounds: Found, cells: Coordinate) -> Coordinate:
        """Return the bounds of a coordinate without reading them, since only writers need them."""
        digest = digest_of(np.array([*map(str, Stamp.of(self.file.path)), bounds.storage.path]))
        shape, name = bounds.storage.shape, posixpath.basename(bounds.storage.path)
        stored = ValuesInFile(digest, type(self.file), self.file.path, bounds, len(shape))
        return Coordinate(name, (*cells.axes, f"vertices{shape[-1]}"), shape, {}, digest, stored)

    def _stands_still(self, found: Found, rank: int) -> bool:
        """Return whether a coordinate's first and last frames are equal, as in WRF's XLAT."""
        frames = {0, found.storage.shape[0] - 1}
        return (
            len(frames) == 1 or len({self._digest(_frame(found, n), rank - 1) for n in frames}) == 1
        )

    def _digest(self, found: Found, rank: int) -> bytes:
        pieces = (read_values(self.file, found, rank, box) for box in _sample(found.storage))
        return digest_of(np.array(found.storage.shape), *pieces)

    def _grid_mapping(self, path: str) -> Coordinate:
        """Return a grid mapping. Only its attributes count, and its value is often unwritten."""
        given, attributes = self.file.attributes(path), dict[str, object]()
        for name in given:
            if not (name.startswith("_") or name in ("coordinates", "DIMENSION_LIST")):
                numbers = numbers_in(given, name)
                if value := text_in(given, name) or numbers.tolist():
                    attributes[name] = numbers.item() if numbers.size == 1 else value
        return Coordinate.of(posixpath.basename(path), (), np.zeros((), np.int32), attributes)


def _texts(attributes: Mapping[str, object] | None, names: Sequence[str]) -> dict[str, str]:
    given = attributes or {}
    return {name: text for name in names if name in given and (text := text_in(given, name))}


def _is_text(storage: Storage) -> bool:
    return storage.dtype.kind in "SUOT"


def _may_be_times(coordinate: Coordinate, is_certain: bool) -> bool:
    """Return whether a coordinate gives the times of its axis, which may be certain to be time."""
    attributes = coordinate.attributes
    if attributes.get("standard_name", "time") != "time":  # such as forecast_reference_time
        return False
    if is_certain or "standard_name" in attributes:
        return kind_of(coordinate.name, attributes) == "time"
    return kind_of(coordinate.name, {}) == "time"


def scalar_time(coordinates: FieldCoordinates) -> Coordinate | None:
    """Return the scalar coordinate that gives the date at which a whole array holds."""
    for one in coordinates.auxiliary:
        has_dates = " since " in str(one.attributes.get("units"))
        if has_dates and not one.axes and _may_be_times(one, is_certain=False):
            return one
    return None


def _frame(found: Found, number: int) -> Found:
    rest = [slice(None)] * (len(found.storage.shape) - 1)
    return found._replace(storage=sliced(found.storage, [number, *rest]))


def _sample(storage: Storage) -> list[Box]:
    """Return the boxes by which an array is told from others: all of it, unless it is large."""
    whole, size = tuple(map(range, storage.shape)), math.prod(storage.shape)
    if size <= (_MOST_HELD if _is_text(storage) else _MOST_COMPARED):
        return [whole]
    rows = storage.shape[0]
    length, runs = max(1, _MOST_HELD // _SAMPLED_RUNS * rows // size), _SAMPLED_RUNS
    if storage.filters and storage.chunks:  # A run costs all of the chunks that it touches.
        if storage.chunks[0] * 3 >= rows:
            return [whole]
        length, runs = storage.chunks[0], 3
    starts = np.unique(np.linspace(0, -(-rows // length) - 1, runs).astype(int)) * length
    return [(range(start, min(start + length, rows)), *whole[1:]) for start in starts.tolist()]
