"""The coordinates of a field beyond those of its axes: auxiliary ones, and its grid mapping."""

import hashlib
from collections.abc import Hashable, Mapping
from contextlib import closing
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.sources.conventions import packing_of
from hpctrain.data.sources.source import Found, Source
from hpctrain.data.sources.storage import Box

Places = int | slice | np.ndarray  # What is taken along one axis. A number drops the axis.


@dataclass(frozen=True)
class ValuesInFile:
    """The values of a large coordinate, which stay in their file until they are needed.

    Two of these are equal if their digests are, so files with one grid share what is read.
    """

    digest: bytes
    source: type[Source] = field(compare=False)
    path: str = field(compare=False)
    found: Found = field(compare=False)
    rank: int = field(compare=False)


class Coordinate(NamedTuple):
    """An array that says where a field's values lie, along any number of the field's axes.

    Attributes:
        axes: The names of its axes. A scalar coordinate has none.
        key: Equal for coordinates with equal values, and known without reading them.
        stored: The values, or where they lie, before `selections` are taken of them.
        selections: Pairs of an axis's number and the places to take along it.
        bounds: The vertices of its cells, along one more axis.
    """

    name: str
    axes: tuple[str, ...]
    shape: tuple[int, ...]
    attributes: Mapping[str, object]
    key: Hashable
    stored: np.ndarray | ValuesInFile
    selections: tuple[tuple[int, Places], ...] = ()
    bounds: "Coordinate | None" = None

    @classmethod
    def of(
        cls, name: str, axes: tuple[str, ...], values: np.ndarray, attributes: Mapping[str, object]
    ) -> "Coordinate":
        """Return a coordinate whose values are in memory."""
        return cls(name, axes, values.shape, attributes, digest_of(values), values)

    @property
    def values(self) -> np.ndarray:
        """The numbers, with NaN for missing ones, or the text labels."""
        values = _load(self.stored) if isinstance(self.stored, ValuesInFile) else self.stored
        for number, places in self.selections:
            values = np.asarray(values[(*[slice(None)] * number, places)])
        return values

    def take(self, axis: str, places: Places) -> "Coordinate":
        """Return the coordinate at some places along the named axis, if it has that axis."""
        if axis not in self.axes or (isinstance(places, slice) and places == slice(None)):
            return self
        number = self.axes.index(axis)
        taken = np.asarray(np.arange(self.shape[number])[places])
        return self._replace(
            axes=self.axes if taken.ndim else self.axes[:number] + self.axes[number + 1 :],
            shape=self.shape[:number] + taken.shape + self.shape[number + 1 :],
            key=(self.key, number, digest_of(taken)),
            selections=(*self.selections, (number, places)),
            bounds=self.bounds.take(axis, places) if self.bounds else None,
        )


class FieldCoordinates(NamedTuple):
    """What a file says of where a field lies and what it is, beyond the field's axes.

    Attributes:
        auxiliary: The auxiliary and scalar coordinates.
        grid_mappings: Scalars whose attributes describe the map projection.
        attributes: The field's own descriptive attributes, such as its standard name.
        problems: A sentence for each coordinate that could not be read.
    """

    auxiliary: tuple[Coordinate, ...] = ()
    grid_mappings: tuple[Coordinate, ...] = ()
    attributes: Mapping[str, str] = {}
    problems: tuple[str, ...] = ()

    def take(self, axis: str, places: Places) -> "FieldCoordinates":
        """Return the coordinates at some places along the named axis."""
        if not self.auxiliary:
            return self
        return self._replace(auxiliary=tuple(one.take(axis, places) for one in self.auxiliary))


NO_COORDINATES = FieldCoordinates()


def read_values(file: Source, found: Found, rank: int, box: Box | None = None) -> np.ndarray:
    """Read and decode a coordinate, or a box of it. An InputError continues "the coordinate ".

    Text in netCDF's `char` has an axis for its letters, which does not count in `rank`.
    """
    storage = found.storage
    values = file.read(storage, tuple(map(range, storage.shape)) if box is None else box)
    if values.dtype.kind in "SUOT":
        return _labels(values, joins_letters=values.ndim > rank)
    if values.dtype.kind not in "biufMm":
        raise InputError(f"holds {values.dtype}, which is neither numbers nor text.")
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    if packing := packing_of(found, values.dtype):
        decoded = packing.decode(values)
        is_packed = (packing.scale, packing.offset, packing.unsigned) != (1, 0, False)
        if is_packed:
            return decoded
        if (is_missing := np.isnan(decoded)).any():  # Whole numbers stay whole unless one is.
            return np.where(is_missing, np.nan, values)
    return values


def digest_of(*arrays: np.ndarray) -> bytes:
    """Return a digest of the arrays' types, shapes and values."""
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(f"{array.dtype.str}{array.shape}".encode() + array.tobytes())
    return digest.digest()[:16]


def _labels(values: np.ndarray, joins_letters: bool) -> np.ndarray:
    if joins_letters:
        values = np.ascontiguousarray(values).view(f"S{values.shape[-1]}")[..., 0]
    texts = [
        item.partition(b"\0")[0].decode(errors="replace") if isinstance(item, bytes) else item
        for item in values.ravel().tolist()
    ]
    if not all(isinstance(text, str) for text in texts):
        raise InputError("holds neither numbers nor text.")
    return np.array([text.rstrip() for text in texts], str).reshape(values.shape)


@lru_cache(maxsize=8)
def _load(values: ValuesInFile) -> np.ndarray:
    with closing(values.source(values.path)) as file:
        errors: tuple[type[Exception], ...] = (InputError, *file.errors)
        try:
            return read_values(file, values.found, values.rank)
        except errors as error:
            raise InputError(
                f"In {values.path}, the coordinate {values.found.storage.path!r} cannot be read "
                f"({error}). Copy or write the file again."
            ) from None
