"""Reads a dataset's attributes as h5py does, without the objects that make a scan slow."""

from functools import lru_cache

import h5py
import numpy as np
from h5py import h5a, h5d, h5t


def attribute_names(dataset: h5d.DatasetID) -> set[str]:
    names: set[bytes] = set()
    h5a.iterate(dataset, names.add)
    return {name.decode(errors="replace") for name in names}


def read_attribute(dataset: h5d.DatasetID, name: str) -> object:
    """Return what `Dataset.attrs[name]` gives, by a shorter way for numbers and plain text."""
    attribute = h5a.open(dataset, name.encode())
    types, shape = _plain_types(attribute.get_type().encode()), attribute.shape
    if types is None or shape is None or 0 in shape:
        return h5py.Dataset(dataset).attrs[name]
    values = np.zeros(shape, types[0])
    attribute.read(values, mtype=types[1])
    return values if shape else values[()]


@lru_cache(maxsize=256)
def _plain_types(encoded: bytes) -> tuple[np.dtype, h5t.TypeID] | None:
    """Return numpy's and HDF5's type in memory for a stored type, if that is a plain one."""
    dtype = h5t.decode(encoded).dtype
    return (dtype, h5t.py_create(dtype)) if dtype.kind in "iufS" else None
