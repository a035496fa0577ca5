"""The base of formats that are no more than arrays with names, attributes and named axes."""

import posixpath
import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

import numpy as np

from hpctrain.base.errors import InputError, near_choices
from hpctrain.data.sources.conventions import text_in
from hpctrain.data.sources.dataset_info import DatasetInfo, is_auxiliary_name, type_name
from hpctrain.data.sources.field_metadata import FieldMetadata
from hpctrain.data.sources.model_layouts import implied_axes
from hpctrain.data.sources.source import (
    Dimension,
    Found,
    Source,
    Stars,
    natural_key,
    paths_by_proximity,
)
from hpctrain.data.sources.storage import Storage

_Description = tuple[Storage, Mapping[str, object], Sequence[str]]


class NamedArrays(Source):
    """A source in which, as in netCDF, an axis's coordinate is the array that has its name."""

    is_netcdf = False

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._descriptions: dict[str, _Description] = {}

    @abstractmethod
    def _describe(self, path: str) -> _Description:
        """Return the array's storage, its attributes, and the names of its axes if it has any."""

    def find(self, field: str) -> dict[Stars, Found]:
        name = field.strip("/")
        if self.has(name):
            return {(): self._found(name)}
        pattern = re.compile("([^/]*)".join(map(re.escape, re.split(r"\*+", name))))
        paths = sorted(self.paths(), key=natural_key)
        if matches := list(filter(None, map(pattern.fullmatch, paths))):
            return {match.groups(): self._found(match[0]) for match in matches}
        choices = near_choices(name, paths) or "It holds no arrays."
        raise InputError(f"there is no field {field!r}. {choices}")

    def dimensions(self, found: Found) -> tuple[Dimension, ...]:
        path, shape = found.storage.path, found.storage.shape
        names = self._described(path)[2] or implied_axes(self, path, len(shape))
        folder = posixpath.dirname(path)
        return tuple(
            Dimension(name, coordinate=self._coordinate_of(folder, name, length))
            for name, length in zip(names, shape, strict=False)
        )

    def coordinate(self, path: str) -> Found:
        storage, attributes, _ = self._described(path)
        meaning = FieldMetadata(units=text_in(attributes, "units").strip())
        return Found(storage, "", attributes, is_netcdf=self.is_netcdf, meaning=meaning)

    def contents(self) -> Iterator[tuple[str, DatasetInfo | None]]:
        return ((path, self._info(path)) for path in sorted(self.paths(), key=natural_key))

    def top_arrays(self) -> Iterator[tuple[str, np.dtype]]:
        for path in sorted(self.paths(), key=natural_key):
            with suppress(InputError):
                if (storage := self._found(path).storage).shape:
                    yield path, storage.dtype

    def _info(self, path: str) -> DatasetInfo | None:
        try:
            found = self.coordinate(path)
        except InputError:
            return None
        storage, names = found.storage, [dimension.name for dimension in self.dimensions(found)]
        is_coordinate = names == [posixpath.basename(path)]
        return DatasetInfo(
            storage.shape,
            type_name(storage.dtype),
            storage.dtype.itemsize,
            storage.chunks,
            is_auxiliary=is_coordinate or storage.dtype.kind in "Mm" or is_auxiliary_name(path),
        )

    def _found(self, path: str) -> Found:
        try:
            found = self.coordinate(path)
            if (dtype := found.storage.dtype).kind not in "biufcS":
                raise InputError(f"holds {dtype}, and not plain numbers. Choose another field.")
        except InputError as error:
            raise InputError(f"the field {path!r} {error}") from None
        return found

    def _described(self, path: str) -> _Description:
        if path not in self._descriptions:
            self._descriptions[path] = self._describe(path)
        return self._descriptions[path]

    def _coordinate_of(self, folder: str, axis: str, length: int) -> str:
        """Return the path of the nearest array that has an axis's name, or an empty one."""
        if not axis:
            return ""
        errors: tuple[type[Exception], ...] = (InputError, *self.errors)
        for path in paths_by_proximity(folder, axis):
            try:
                if not self.has(path):
                    continue
                # A group may have an axis of its own with the name of one above it.
                is_beside = posixpath.dirname(path) == folder
                return path if is_beside or self._described(path)[0].shape[:1] == (length,) else ""
            except errors:
                return path  # Whoever reads it says what is wrong with it.
        return ""
