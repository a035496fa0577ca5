"""An array as a list of a file's contents shows it, whether or not it can be read."""

import re
from typing import NamedTuple

import numpy as np

# PyTables' indexes, netCDF's cell edges, and the coordinates of PDEBench and The Well.
_AUXILIARY = re.compile(
    r"(^|/)(_i_|grid/[txyz]$|[txyz]-coordinate$)|_(bnds|bounds)$|^(dimensions|boundary_conditions)/"
)


class DatasetInfo(NamedTuple):
    """One dataset, or one member of it."""

    shape: tuple[int, ...]
    type: str
    itemsize: int
    chunks: tuple[int, ...] | None = None
    filters: str = ""
    is_from_matlab: bool = False
    is_auxiliary: bool = False  # A coordinate or an index, and so not a sample.
    table: str = ""  # The pandas table of which it is one column.


def is_auxiliary_name(path: str) -> bool:
    """Return whether programs use this name for a coordinate or an index."""
    return bool(_AUXILIARY.search(path))


def type_name(dtype: np.dtype) -> str:
    """Return the name of a stored type, for people."""
    inner = dtype.metadata.get("vlen") if dtype.metadata else None
    if dtype.kind in "SUT" or inner is str or inner is bytes:
        return "text"
    if inner is not None:
        return f"lists of {np.dtype(inner).name}"
    return dtype.name + (" big-endian" if dtype.byteorder == ">" else "")
