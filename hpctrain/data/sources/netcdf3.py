"""netCDF-3, which is not HDF5, as a source. SciPy reads it."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from hpctrain.base.errors import InputError
from hpctrain.data.sources.named_arrays import NamedArrays
from hpctrain.data.sources.storage import Box, Storage

_CLASSIC, _LARGE_DATA = (b"CDF\x01", b"CDF\x02"), b"CDF\x05"


class NetCDF3(NamedArrays):
    """A file of the classic format, or of the one with 64-bit offsets."""

    errors = (OSError, ValueError, TypeError, KeyError, IndexError, OverflowError, MemoryError)
    is_netcdf = True

    def __init__(self, path: str) -> None:
        super().__init__(path)
        self._file: Any = None

    @staticmethod
    def recognises(entry: Path | os.DirEntry[str]) -> bool:
        is_hdf5 = entry.name.lower().endswith((".h5", ".hdf5"))  # which spares opening it twice
        return not is_hdf5 and entry.is_file() and _signature(entry) in (*_CLASSIC, _LARGE_DATA)

    def open(self) -> Any:
        if self._file is None:
            if _signature(self.path) == _LARGE_DATA:
                raise InputError(
                    f"{self.path} is netCDF of the kind CDF-5, which SciPy cannot read. Convert "
                    "it with `nccopy -k nc4`."
                )
            try:
                self._file = _file_type()(self.path, mmap=True)
            except self.errors as error:
                raise InputError(
                    f"{self.path} is a netCDF-3 file that is truncated or damaged ({error}). Copy "
                    "or write it again."
                ) from None
        return self._file

    def close(self) -> None:
        super().close()
        if self._file is not None:
            self._file.close()
            self._file = None

    def has(self, path: str) -> bool:
        return path in self.open().variables

    def paths(self) -> Iterable[str]:
        return list(self.open().variables)

    def attributes(self, path: str) -> Mapping[str, object]:
        return dict((self.open().variables[path] if path else self.open()).attributes)

    def read_box(self, storage: Storage, box: Box, out: np.ndarray) -> None:
        where = tuple(slice(side.start, side.stop) for side in box)
        out[...] = self.open().variables[storage.path].data[where]

    def _describe(self, path: str) -> tuple[Storage, Mapping[str, object], Sequence[str]]:
        variable = self.open().variables[path]
        storage = Storage(path, variable.data.shape, variable.data.dtype, is_raw=True)
        return storage, variable.attributes, variable.dimensions


@cache
def _file_type() -> Any:
    """Return SciPy's reader, changed to keep the attributes of a file or variable in `attributes`.

    SciPy makes each a Python attribute, so one called `mode` or `data` would replace its own.
    """
    from scipy.io import netcdf_file

    class File(netcdf_file):
        def _read_gatt_array(self) -> None:
            self.attributes = self._read_att_array()

        def _read_var(self) -> tuple[object, ...]:
            name, dimensions, shape, attributes, *storage = super()._read_var()
            return name, dimensions, shape, {"attributes": attributes}, *storage

    return File


def _signature(path: str | os.PathLike[str]) -> bytes:
    with suppress(OSError), Path(path).open("rb") as file:
        return file.read(4)
    return b""
