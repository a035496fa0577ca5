"""The table of file formats. Nothing else in the reader knows which there are."""

from contextlib import closing, suppress
from pathlib import Path

from hpctrain.base.errors import InputError
from hpctrain.data.sources.hdf5.source import HDF5
from hpctrain.data.sources.netcdf3 import NetCDF3
from hpctrain.data.sources.source import Source
from hpctrain.data.sources.zarr import Zarr

# The first to recognise a file reads it. The last also gets all others, and says what is wrong.
SOURCES: tuple[type[Source], ...] = (Zarr, NetCDF3, HDF5)


def source_of(path: str) -> Source:
    """Return the source for the file's format, not yet opened."""
    *others, last = SOURCES
    return next((source for source in others if source.recognises(Path(path))), last)(path)


def has_field(path: str, field: str) -> bool:
    """Whether the file has that array. One that cannot be opened has none; a scan says why."""
    with closing(source_of(path)) as file, suppress(InputError, *file.errors):
        return file.has(field)
    return False
