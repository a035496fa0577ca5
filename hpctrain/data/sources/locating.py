"""Finds a field's arrays, which may be sliced or in another file, and what their axes count."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.fields import Field
from hpctrain.data.sources.axes import COORDINATE_ATTRIBUTES, Axis, kind_of
from hpctrain.data.sources.conventions import packing_of, text_in
from hpctrain.data.sources.coordinates import NO_COORDINATES, FieldCoordinates
from hpctrain.data.sources.formats import source_of
from hpctrain.data.sources.indexing import Index, one_for_each_axis, sliced, split_index
from hpctrain.data.sources.source import Dimension, Found, Source, Stars

ELSEWHERE = "::"
_MOST_COORDINATES = 2**20  # of an axis that does not count the frames of windows


class Located(NamedTuple):
    """An array, with the attributes of `Column` that say where it is."""

    found: Found
    axes: tuple[Axis, ...] = ()
    picked: tuple[Axis, ...] = ()
    home: tuple[type[Source], str] | None = None
    coordinates: FieldCoordinates = NO_COORDINATES


def home_of(path: str, shard: str) -> Path | None:
    """Return the file before `::`, from the working directory or else beside the shard."""
    name, mark, _ = path.partition(ELSEWHERE)
    places = [Path(name).expanduser(), Path(shard).parent / name] if mark and name else []
    return next((place.absolute() for place in places if place.exists()), None)


class Locator:
    """Finds fields in one file after another. Equal coordinates become one object.

    Args:
        reads_times: Whether rows are windows, which need the coordinates of the rows too.
    """

    def __init__(self, reads_times: bool) -> None:
        self._reads_times = reads_times
        self._coordinates: dict[bytes, np.ndarray] = {}
        self._file: Source | None = None
        self._axes: dict[tuple[str, str, int], Axis] = {}

    def locate(self, file: Source, field: Field) -> dict[Stars, Located]:
        """Return the field's arrays. A name that exists as written is never taken as a slice."""
        if file is not self._file:
            self._file, self._axes = file, {}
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
            return {
                s: Located(f, self._axes_of(file, field, f)) for s, f in file.find(name).items()
            }

        if not (parts := split_index(path)) or file.has(path):
            return whole(path)
        name, index = parts
        if "*" in path:  # which `has` does not match
            with suppress(InputError):
                return whole(path)
        arrays = whole(name)
        try:
            return {stars: _part(one, index) for stars, one in arrays.items()}
        except InputError as error:
            raise InputError(f"the field {name!r} {error}") from None

    def _axes_of(self, file: Source, field: Field, found: Found) -> tuple[Axis, ...]:
        if not (field.decode and (self._reads_times or found.attributes is not None)):
            return ()
        dimensions = file.dimensions(found)
        if len(dimensions) != len(found.storage.shape):
            return ()
        for coordinate in (dimension.coordinate for dimension in dimensions):
            # Forecasts copy coordinates, which nobody has named.
            if coordinate and coordinate.storage.outsider and not found.storage.outsider:
                raise InputError(
                    f"the coordinate {coordinate.storage.path!r} comes from another folder, from "
                    f"{coordinate.storage.outsider}. Copy it in, or set decode to false."
                )
        return tuple(map(self._axis, [file] * len(dimensions), dimensions, found.storage.shape))

    def _axis(self, file: Source, dimension: Dimension, length: int) -> Axis:
        name, kind, coordinate, packed_times = dimension
        if packed_times is not None:
            return Axis(values=packed_times, joins_files=True)
        if coordinate is None:
            return Axis(name, kind_of(name, {}) if kind is None else kind)
        if (key := (file.path, coordinate.storage.path, length)) not in self._axes:
            given = coordinate.attributes or {}
            attributes = {n: text for n in COORDINATE_ATTRIBUTES if (text := text_in(given, n))}
            kind = kind_of(name, attributes) if kind is None else kind
            is_wanted = self._reads_times if kind == "time" else length <= _MOST_COORDINATES
            values = self._values(file, coordinate, length) if is_wanted else None
            self._axes[key] = Axis(name, kind, values, attributes)
        return self._axes[key]

    def _values(self, file: Source, coordinate: Found, length: int) -> np.ndarray | None:
        storage = coordinate.storage
        if len(storage.shape) != 1 or storage.shape[0] < length or storage.dtype.kind not in "iuf":
            return None
        values = file.read(storage, (range(length),)).astype(storage.dtype.type)
        packing = packing_of(coordinate, values.dtype)
        if packing and (
            np.isnan(decoded := packing.decode(values)).any() or not packing.is_implied
        ):
            values = decoded
        if not np.isfinite(values).all():
            return None
        return self._coordinates.setdefault(values.dtype.str.encode() + values.tobytes(), values)


def _part(whole: Located, index: Index) -> Located:
    found = whole.found
    items = one_for_each_axis(index, found.storage.shape)
    meaning, last = found.meaning, items[-1] if items else slice(None)
    columns = meaning.columns[last] if isinstance(last, slice) else ()
    pairs = list(zip(whole.axes, items, strict=False))
    return Located(
        found._replace(
            storage=sliced(found.storage, items), meaning=meaning._replace(columns=columns)
        ),
        tuple(axis.part(item) for axis, item in pairs if isinstance(item, slice)),
        tuple(a.part(slice(item, item + 1 or None)) for a, item in pairs if isinstance(item, int)),
    )
