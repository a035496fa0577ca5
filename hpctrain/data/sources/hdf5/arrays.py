"""Describes the array that a field's path leads to in an HDF5 file, and what it means.

Most are plain datasets. Other programs store an array as a group, or name its columns elsewhere.
"""

from collections.abc import Mapping
from contextlib import suppress

import h5py
import numpy as np
from h5py import h5a, h5d, h5f

from hpctrain.base.errors import InputError, near_choices
from hpctrain.data.sources.axes import COORDINATE_ATTRIBUTES, LINKING_ATTRIBUTES
from hpctrain.data.sources.conventions import ATTRIBUTES, numbers_in, text_in, texts_of
from hpctrain.data.sources.field_metadata import FieldMetadata
from hpctrain.data.sources.hdf5.attributes import attribute_names, read_attribute
from hpctrain.data.sources.hdf5.files import HDF5_ERRORS, Match, root_of
from hpctrain.data.sources.hdf5.pandas_tables import (
    blocks_of,
    columns_of,
    is_pandas_table,
    labels_in,
    own_values,
)
from hpctrain.data.sources.hdf5.sparse import sparse_axis, sparse_storage
from hpctrain.data.sources.hdf5.storage import constant_record, describe_storage
from hpctrain.data.sources.source import Found, Source
from hpctrain.data.sources.storage import Storage

LENGTHS_ATTRIBUTE = "hpctrain_lengths"  # names the dataset with the lengths of a field's rows

# Where `pack` names the columns of its fields. It gives a weight for each target.
_PACKED_NAMES = {"x": b"x_columns", "y": b"y_columns", "w": b"y_columns"}
_NOT_A_TIME = -(2**63)
_UNITS = ("units", "unit", "Units")
_NETCDF_MARKS = frozenset(["_Netcdf4Coordinates", "_Netcdf4Dimid"])
_WANTED = {
    *ATTRIBUTES,
    *COORDINATE_ATTRIBUTES,
    *LINKING_ATTRIBUTES,
    *_UNITS,
    "cell_methods",
    LENGTHS_ATTRIBUTE,
    "MATLAB_class",
    "MATLAB_empty",
    "PSEUDOATOM",
}


def describe(file: Source, root: h5f.FileID, match: Match) -> Found:
    """Describe the matched array. An InputError continues "the field PATH "."""
    node, path = match.dataset, match.path
    if not isinstance(node, h5py.Group):
        found = _dataset(file, node, path, match.member)
    elif is_pandas_table(node):
        return _table_column(file, node, path, match.member)
    elif sparse_axis(node) is not None:
        storage = sparse_storage(node, path, lambda n: _storage(file, node[n].id, f"{path}/{n}"))
        found = Found(storage, match.member)
    else:
        return Found(constant_record(node, path), match.member)
    return _with_notes_from_root(found, root, path.strip("/"))


def _storage(file: Source, dataset: h5d.DatasetID, path: str) -> Storage:
    return describe_storage(dataset, path, file.path, file.other_files)


def _dataset(file: Source, identifier: h5d.DatasetID, path: str, member: str) -> Found:
    storage = _storage(file, identifier, path)
    if not h5a.get_num_attrs(identifier):
        return Found(storage, member)
    names = attribute_names(identifier)
    attributes = {name: read_attribute(identifier, name) for name in names & _WANTED}
    _refuse_lookalikes(attributes)
    if path.endswith("/values") and storage.dtype.kind in "iub":
        _refuse_masked(h5py.Dataset(identifier).parent)
    if {"transposed", "value_type", "shape"} <= names:  # pandas' stand-in for an empty array
        storage = storage._replace(shape=(0, *storage.shape[1:]))
    meaning = FieldMetadata(
        units=next(filter(None, (text_in(attributes, n).strip() for n in _UNITS)), "")
    )
    if names & {"transposed", f"{member}_kind"} or path.endswith("/codes"):
        group = h5py.Dataset(identifier).parent
        meaning = _names_from_group(group, path.rpartition("/")[2], member) or meaning
    if meaning.categories:
        attributes["valid_min"] = 0  # The code -1 stands for no category.
    fill = _fill_value(identifier, storage.dtype) if storage.dtype.kind in "iuf" else None
    found = Found(storage, member, attributes, fill, bool(names & _NETCDF_MARKS), meaning)
    return found._replace(lengths=text_in(attributes, LENGTHS_ATTRIBUTE) or None)


def _fill_value(dataset: h5d.DatasetID, dtype: np.dtype) -> np.generic:
    value = np.zeros(1, dtype)
    dataset.get_create_plist().get_fill_value(value)
    fill: np.generic = value[0]
    return fill


def _table_column(file: Source, table: h5py.Group, path: str, name: str) -> Found:
    columns = columns_of(table)
    if name not in columns:
        lacks = f"has no column {name!r}" if name else "is a pandas table, so add ':column' to it"
        raise InputError(f"{lacks}. {near_choices(name, columns)}")
    block, place = columns[name]
    found = _dataset(file, table[block.dataset].id, f"{path}/{block.dataset}", block.member)
    stands_alone = block.member and not found.storage.dtype[block.member].shape
    meaning = FieldMetadata(categories=block.categories, units=block.time_unit)
    if block.is_time:
        found = found._replace(attributes={"valid_min": _NOT_A_TIME + 1})
    return found._replace(meaning=meaning, pick=None if stands_alone else place)


def _names_from_group(group: h5py.Group, dataset: str, member: str) -> FieldMetadata | None:
    """Return what pandas or AnnData say about one of the datasets that they keep in a group."""
    if text_in(group.attrs, "encoding-type") == "categorical":
        return FieldMetadata(categories=labels_in(own_values(group["categories"], group)[()]))
    if not is_pandas_table(group):
        return None
    with suppress(*HDF5_ERRORS):  # A block can be read without its names.
        for block in blocks_of(group):
            if (block.dataset, block.member) == (dataset, member):
                return FieldMetadata(columns=block.names, categories=block.categories)
    return None


def _with_notes_from_root(found: Found, file: h5f.FileID, path: str) -> Found:
    """Adds what `pack` or AnnData say about the fields that they write."""
    meaning = found.meaning
    if path in _PACKED_NAMES and h5a.exists(file, _PACKED_NAMES[path]):
        names = texts_of(root_of(file).attrs[_PACKED_NAMES[path]])
        if all(name.isdecimal() for name in names):  # Places in a table without a header.
            names = ()
        if found.storage.shape[1:] == (len(names),):
            meaning = meaning._replace(columns=names)
        elif len(names) > 1:
            meaning = meaning._replace(parts=names)
        is_marked = path == "y" and h5a.exists(file, b"written_by") and file.links.exists(b"w")
        return found._replace(meaning=meaning, has_missing_marks=is_marked)
    is_matrix = path in ("X", "raw/X") or path.startswith("layers/")
    if is_matrix and h5a.exists(file, b"encoding-type"):
        variables = root_of(file).get("raw/var" if path == "raw/X" else "var")
        if isinstance(variables, h5py.Group):
            listed = variables.get(text_in(variables.attrs, "_index") or "_index")
            if isinstance(listed, h5py.Group):  # of strings that may be missing
                listed = listed.get("values")
            if isinstance(listed, h5py.Dataset):
                names = labels_in(own_values(listed, root_of(file))[()])
                return found._replace(meaning=meaning._replace(columns=names))
    return found


def _refuse_masked(group: h5py.Group) -> None:
    """Refuse AnnData's integers or booleans if the mask beside them marks some as missing."""
    if text_in(group.attrs, "encoding-type").startswith("nullable") and group["mask"][()].any():
        raise InputError("has missing values, for which it holds 0. Write that column as floats.")


def _refuse_lookalikes(attributes: Mapping[str, object]) -> None:
    """Refuse datasets that read as numbers without an error, though those are not data."""
    if numbers_in(attributes, "MATLAB_empty").any():
        raise InputError("is an empty MATLAB array. Choose another field or leave this file out.")
    if text_in(attributes, "MATLAB_class") == "char":
        raise InputError("is MATLAB text (char), not numbers. Choose another field.")
    if text_in(attributes, "PSEUDOATOM") == "object":
        raise InputError(
            "holds pickled objects, which are never loaded. For text, write the table with "
            "format='table'."
        )
