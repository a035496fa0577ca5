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
from hpctrain.data.sources.source import Dimension, Found, Source, Stars, natural_key
from hpctrain.data.sources.storage import Storage


class NamedArrays(Source):
    """A source in which, as in netCDF, an axis's coordinate is the array that has its name."""

    is_netcdf = False

    @abstractmethod
    def _describe(self, path: str) -> tuple[Storage, Mapping[str, object], Sequence[str]]:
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
        folder, names = posixpath.dirname(found.storage.path), self._describe(found.storage.path)[2]
        paths = [posixpath.join(folder, name) for name in names]
        return tuple(
            Dimension(name, coordinate=self._found(path) if name and self.has(path) else None)
            for name, path in zip(names, paths, strict=True)
        )

    def contents(self) -> Iterator[tuple[str, DatasetInfo | None]]:
        return ((path, self._info(path)) for path in sorted(self.paths(), key=natural_key))

    def top_arrays(self) -> Iterator[tuple[str, np.dtype]]:
        for path in sorted(self.paths(), key=natural_key):
            with suppress(InputError):
                if (storage := self._found(path).storage).shape:
                    yield path, storage.dtype

    def _info(self, path: str) -> DatasetInfo | None:
        try:
            found = self._found(path)
        except InputError:
            return None
        storage, names = found.storage, [dimension.name for dimension in self.dimensions(found)]
        is_coordinate = names == [posixpath.basename(path)]
        return DatasetInfo(
            storage.shape,
            type_name(storage.dtype),
            storage.dtype.itemsize,
            storage.chunks,
            is_auxiliary=is_coordinate or is_auxiliary_name(path),
        )

    def _found(self, path: str) -> Found:
        try:
            storage, attributes, _ = self._describe(path)
        except InputError as error:
            raise InputError(f"the field {path!r} {error}") from None
        meaning = FieldMetadata(units=text_in(attributes, "units").strip())
        return Found(storage, "", attributes, is_netcdf=self.is_netcdf, meaning=meaning)
